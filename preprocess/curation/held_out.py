"""Removing the training documents whose text is held out elsewhere, in the side files that mark duplicates.

The split by hash keeps equal texts on one side by itself. That leaves a validation corpus, the one document that a
small source is made to hold out, a translation pair that also occurs the other way round, and a text of which only
some copies are repaired. Their hashes are few, so every task holds them all, and looks up one shard's documents.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from pipeline.io.paths import files_under
from pipeline.io.storage import Marker, digest
from pipeline.shards.store import ALL_HASHES, IN_VALIDATION, REMOVALS, Store
from preprocess.beam.reduce import Counts
from preprocess.beam.shuffle import Partition, Shuffle, as_records
from preprocess.corpus.fields import named_fields
from preprocess.corpus.groups import Group
from preprocess.curation import dedup
from preprocess.curation.dedup import Removed, write_side_file
from preprocess.job import Counters, Job, Stage, count_dropped
from preprocess.stages.stored import StoredShard, load_markers, stored_groups

# Part of the side files' key: raise it with any change to what is removed.
_RULES_VERSION = 1
# Below this many documents, none is held out unless its hash says so.
FEWEST_TO_FORCE_A_SPLIT = 8


@dataclass(frozen=True)
class SplitShard:
    """A store shard, with what is removed from it and where its validation documents end."""

    group: Group
    stored: StoredShard
    removed: Removed
    held_out_below: int

    @property
    def kept(self) -> int:
        """The number of documents that are not removed."""
        return self.stored.file.rows[0] - sum(self.removed.documents.values())

    @property
    def lowest_hash(self) -> int:
        """The lowest text hash among the documents that are not removed."""
        lowest = self.removed.lowest_kept_hash
        return self.stored.lowest_hash if lowest is None else lowest

    @property
    def identity(self) -> str:
        """A digest of the shard's documents, removals and split."""
        files = self.stored.file, self.stored.bare_hashes, self.removed.file
        return digest([file and file.content for file in files], self.held_out_below)

    def open(self, root: Path) -> Store:
        return Store.open(root, self.stored.file, self.removed.file)

    def hashes(self, root: Path, store: Store) -> np.ndarray:
        """Returns the hashes for matching held-out text, which ignore surrounding whitespace: [forms, documents].

        A repaired document has two forms, as it is stored and as it was read.
        """
        bare = self.stored.bare_hashes
        return np.stack(list(bare.read(root)[0].values())) if bare else store.text_hash[None]


@dataclass(frozen=True)
class _Task:
    shard: SplitShard
    hashes: Path  # the scratch folder of the held-out ones
    marker: Path


class _Checked(Marker):
    removed: Removed


def held_out_stages(job: Job) -> list[Stage]:
    """Returns the stages that remove held-out text from training.

    They follow deduplication. A lone source that is split by hash needs none.
    """
    corpus = job.config.corpus
    has_other_splits = len(corpus) > 1 or any(source.parallel for source in corpus) or _repairs_in_part(job)
    if not (has_validation_corpus(job) or (valid_fraction(job) and has_other_splits)):
        return []
    return [
        Stage("Listing held-out text", _plan_listing, _list_hashes),
        Stage("Removing held-out text from training", _plan_removal, _remove),
    ]


def _repairs_in_part(job: Job) -> bool:
    """Whether one copy of a text may be repaired and another not, as its source differs or it has annotations."""
    config = job.config
    repaired = [source for source in config.corpus if (source.curate or config.curate).repair_unicode]
    return 0 < len(repaired) < len(config.corpus) or any(map(named_fields, repaired))


def has_validation_corpus(job: Job) -> bool:
    return any(group.held_out for group in job.groups)


def valid_fraction(job: Job) -> float:
    """Returns the share of the training sources' documents that is held out. GloVe holds out cells instead."""
    if has_validation_corpus(job) or not job.config.objective.HOLDS_OUT_TEXT:
        return 0
    return job.config.data.valid_fraction


def split_shards(job: Job) -> list[SplitShard]:
    """Returns every store shard in order, once these stages have run."""
    shards = _deduplicated(job)
    _, checked = _tasks(job, shards)
    markers = load_markers(_Checked, [task.marker for task in checked])
    found = {task.shard.identity: marker.removed for task, marker in zip(checked, markers, strict=True)}
    return [replace(shard, removed=found.get(shard.identity, shard.removed)) for shard in shards]


def _deduplicated(job: Job) -> list[SplitShard]:
    stored = [(group, shard) for group, stored in stored_groups(job) for shard in stored.shards]
    usual = int(valid_fraction(job) * ALL_HASHES)
    shards = [
        SplitShard(group, shard, removed, ALL_HASHES if group.held_out else usual)
        for (group, shard), removed in zip(stored, dedup.removals(job, len(stored)), strict=True)
    ]
    if not usual:
        return shards
    by_source = defaultdict(list)
    for shard in shards:
        by_source[shard.group.source].append(shard)
    # Each source is to have a validation loss.
    forced = {
        source: max(usual, min(shard.lowest_hash for shard in own) + 1)
        for source, own in by_source.items()
        if sum(shard.kept for shard in own) >= FEWEST_TO_FORCE_A_SPLIT
    }
    return [replace(shard, held_out_below=forced.get(shard.group.source, usual)) for shard in shards]


def _tasks(job: Job, shards: list[SplitShard]) -> tuple[list[_Task], list[_Task]]:
    """For the shards whose validation text another may train on, and for those others."""
    least = min((shard.held_out_below for shard in shards), default=0)
    if valid_fraction(job) and _repairs_in_part(job):
        least = 0  # No shard can count on its copies having the same hash.
    listed = [
        shard
        for shard in shards
        if shard.lowest_hash < shard.held_out_below and (shard.held_out_below > least or shard.group.source.parallel)
    ]
    if not listed:
        return [], []
    key = digest(_RULES_VERSION, sorted(shard.identity for shard in listed))
    hashes, markers = job.run.scratch / f"held-out-{key}", job.run.shards / "removed"

    def task(shard: SplitShard) -> _Task:
        return _Task(shard, hashes, markers / f"{digest(key, shard.identity)}.json")

    return list(map(task, listed)), [task(shard) for shard in shards if not shard.group.held_out]


def _unfinished(job: Job, checked: list[_Task]) -> list[_Task]:
    present = files_under(job.run.shards / "removed")
    written = [task.marker for task in checked if task.marker.name in present]
    finished = {
        path
        for path, marker in zip(written, load_markers(_Checked, written), strict=True)
        if not marker.removed.file or marker.removed.file.is_among(present)
    }
    return [task for task in checked if task.marker not in finished]


def _plan_listing(job: Job) -> list[_Task]:
    listed, checked = _tasks(job, _deduplicated(job))
    return listed if _unfinished(job, checked) else []


def _list_hashes(job: Job, task: _Task) -> None:
    shard, store = task.shard, task.shard.open(job.run.shards)
    rows = store.split(shard.held_out_below)["valid"]
    hashes = shard.hashes(job.run.shards, store)[:, rows]
    Shuffle(task.hashes).add(shard.identity, as_records(key=np.unique(hashes)))


def _plan_removal(job: Job) -> list[_Task]:
    return _unfinished(job, _tasks(job, _deduplicated(job))[1])


@lru_cache(1)
def _held_out_hashes(folder: Path) -> Counts:
    return Counts.of(np.concatenate(Shuffle(folder).read(Partition(0, 1).keys))["key"])


def _remove(job: Job, task: _Task) -> Counters:
    shard, store = task.shard, task.shard.open(job.run.shards)
    rows = store.split(shard.held_out_below)["train"]
    matches = [_held_out_hashes(task.hashes)[form[rows]] for form in shard.hashes(job.run.shards, store)]
    copies, removed = rows[np.any(matches, axis=0)], shard.removed
    if len(copies):
        reasons = np.zeros(len(store), np.uint8) if store.removed is None else store.removed.copy()
        reasons[copies] = IN_VALIDATION
        removed = write_side_file(job, shard.stored.file, reasons, f"removed/{task.marker.stem}.arrow")
    _Checked(removed=removed).save(task.marker)
    return {"documents": len(rows), **count_dropped({REMOVALS[IN_VALIDATION - 1]: len(copies)})}
