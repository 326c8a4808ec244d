"""Showing the user what curation dropped, and what was kept out of training."""

from collections.abc import Iterator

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
from preprocess.stages.stored import stored_groups

_FILES_FOR_A_REASON = 8

_Dropped = tuple[str, str, str]  # the reason, and the document's id and text


def report_dropped(job: Job) -> None:
    """Writes a sample of each reason's documents into the run's logs, from a few places all over the corpus."""
    shards, sample = split_shards(job), DroppedSample()
    for dropped in (*_filtered(job), *_removed(job, shards)):
        sample.add(*dropped)
    path = job.run.published().logs / "dropped-documents.jsonl"
    if not sample:
        remove(path)
        return
    with staged(path) as temporary:
        temporary.write_bytes(sample.as_jsonl())
    if copies := sum(shard.removed.documents.get(REMOVALS[IN_VALIDATION - 1], 0) for shard in shards):
        events.notice(f"Left out of training: {copies:,} documents whose text is held out for validation.")
    events.notice(f"Up to {MOST_OF_A_REASON} dropped documents for each reason are in {path}.")


def _filtered(job: Job) -> Iterator[_Dropped]:
    groups = [stored for _, stored in stored_groups(job)]
    for reason in (NOT_SELECTED, *FILTERS):
        files = [group.dropped_sample for group in groups if group.dropped_sample and reason in group.dropped]
        for file in spread_over(files, _FILES_FOR_A_REASON):
            entries = map(orjson.loads, file.checked(job.run.shards).read_bytes().splitlines())
            yield from ((reason, entry["id"], entry["text"]) for entry in entries if entry["reason"] == reason)


def _removed(job: Job, shards: list[SplitShard]) -> Iterator[_Dropped]:
    """The store has these, so their text is what their tokens decode to."""
    tokenizer = current_tokenizer(job.run.tokenizer)
    for code, reason in enumerate(REMOVALS, 1):
        for shard in spread_over([one for one in shards if reason in one.removed.documents], _FILES_FOR_A_REASON):
            store = shard.open(job.run.shards)
            for row in spread_over(np.flatnonzero(store.removed == code).tolist(), MOST_OF_A_REASON):
                yield reason, store.document_id(row), tokenizer.decode(store.tokens[row][:EXCERPT_SIZE].tolist())
