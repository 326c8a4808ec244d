"""Showing the user what curation dropped, and what was kept out of training."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import orjson

from pipeline.io.paths import remove
from pipeline.io.storage import staged
from pipeline.run import events
from pipeline.shards.store import IN_VALIDATION, REMOVALS
from pipeline.strided_sample import spread_over
from pipeline.tokenizer.folder import current_tokenizer
from preprocess.corpus.selection import NOT_SELECTED
from preprocess.curation.curator import FILTERS
from preprocess.curation.dropped_sample import EXCERPT_SIZE, MOST_OF_A_REASON, DroppedSample
from preprocess.curation.held_out import SplitShard, split_shards
from preprocess.job import Job
from preprocess.sequences import selected
from preprocess.stages.stored import store_index

_FILES_FOR_A_REASON = 8

_Dropped = tuple[str, str, str]  # the reason, and the document's id and text


def report_dropped(job: Job) -> None:
    """Writes a sample of each reason's documents into the run's logs, from a few places all over the corpus."""
    shards, sample = split_shards(job), DroppedSample()
    by_reason, copies = defaultdict[str, list[int]](list), 0
    for index, shard in enumerate(shards):
        copies += shard.removed.documents.get(REMOVALS[IN_VALIDATION - 1], 0)
        for reason in shard.removed.documents:
            by_reason[reason].append(index)
    for dropped in (*_filtered(job), *_removed(job, shards, by_reason)):
        sample.add(*dropped)
    path = job.run.published().logs / "dropped-documents.jsonl"
    if not sample:
        remove(path)
        return
    with staged(path) as temporary:
        temporary.write_bytes(sample.as_jsonl())
    if copies:
        events.notice(f"Left out of training: {copies:,} documents whose text is held out for validation.")
    events.notice(f"Up to {MOST_OF_A_REASON} dropped documents for each reason are in {path}.")


def _filtered(job: Job) -> Iterator[_Dropped]:
    groups, by_reason = store_index(job).markers, defaultdict[str, list[int]](list)
    for index, group in enumerate(groups):
        if group.dropped_sample:
            for reason in group.dropped:
                by_reason[reason].append(index)
    for reason in (NOT_SELECTED, *FILTERS):
        for index in spread_over(by_reason[reason], _FILES_FOR_A_REASON):
            file = groups[index].dropped_sample
            assert file
            entries = map(orjson.loads, file.checked(job.run.shards).read_bytes().splitlines())
            yield from ((reason, entry["id"], entry["text"]) for entry in entries if entry["reason"] == reason)


def _removed(job: Job, shards: Sequence[SplitShard], by_reason: dict[str, list[int]]) -> Iterator[_Dropped]:
    """The store has these, so their text is what their tokens decode to."""
    tokenizer = current_tokenizer(job.run.tokenizer)
    for code, reason in enumerate(REMOVALS, 1):
        for shard in selected(shards, spread_over(by_reason[reason], _FILES_FOR_A_REASON)):
            store = shard.open(job.run.shards)
            for row in spread_over(np.flatnonzero(store.removed == code).tolist(), MOST_OF_A_REASON):
                yield reason, store.document_id(row), tokenizer.decode(store.tokens[row][:EXCERPT_SIZE].tolist())
