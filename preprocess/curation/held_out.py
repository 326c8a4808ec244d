"""Removing the training documents whose text is held out elsewhere, in the side files that mark duplicates.

The split by hash keeps equal texts on one side by itself. That leaves a validation corpus, the one document that a
small source is made to hold out, a translation pair that also occurs the other way round, and a text of which only
some copies are repaired. Each worker copies their hashes to its own disk once, and its tasks look up one shard's
documents there.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from pipeline.io.storage import digest
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.store import ALL_HASHES, IN_VALIDATION, REMOVALS, Store
from preprocess.beam.shuffle import Shuffle, as_records
from preprocess.corpus.fields import named_fields
from preprocess.curation import dedup
from preprocess.curation.dedup import Removed, write_side_file
from preprocess.job import Counters, Job, Stage, count_dropped, once_per_job
from preprocess.sequences import Mapped, selected, spooled
from preprocess.stages.markers import TaskMarker, load_markers, unfinished
from preprocess.stages.stored import StoredShard, store_index

# Part of the side files' key: raise it with any change to what is removed.
_RULES_VERSION = 1
# Below this many documents, none is held out unless its hash says so.
FEWEST_TO_FORCE_A_SPLIT = 8
_HASHES_AT_ONCE = 4_000_000
# The lowest hashes are the ones held out. An odd factor spreads them over the shuffle's keys, and keeps them distinct.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class SplitShard:
    """A store shard, with what is removed from it and where its validation documents end."""

    source: int  # an index into `Config.sources`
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

    def keys(self, root: Path, store: Store) -> np.ndarray:
        """Returns the keys for matching held-out text, which ignore surrounding whitespace: [forms, documents].

        A repaired document has two forms, as it is stored and as it was read.
        """
        bare = self.stored.bare_hashes
        forms = bare.read(root)[0].values() if bare else [store.text_hash]
        return np.stack([np.asarray(hashes) for hashes in forms]) * _SPREAD


@dataclass(frozen=True)
class _Plan:
    listed: Sequence[SplitShard]  # whose validation text another may train on
    checked: np.ndarray  # the indices of those others
    markers: Sequence[Path]  # of the checked ones
    held_out: Shuffle  # the keys of the listed ones' validation documents


class _Checked(TaskMarker):
    removed: Removed

    def files(self) -> list[ArrowFile | None]:
        return [self.removed.file]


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
        Stage("Removing held-out text from training", _plan_removal, _remove, _shuffles),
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


@once_per_job
def split_shards(job: Job) -> Sequence[SplitShard]:
    """Returns every store shard in order, once these stages have run."""
    shards, plan = _deduplicated(job), _plan(job)
    found = spooled(Removed, (marker.removed for marker in load_markers(_Checked, plan.markers)))
    rows = np.full(len(shards), -1)
    rows[plan.checked] = np.arange(len(found))

    def shard(index: int) -> SplitShard:
        return shards[index] if rows[index] < 0 else replace(shards[index], removed=found[rows[index]])

    return Mapped(shard, range(len(shards)))


@once_per_job
def _deduplicated(job: Job) -> Sequence[SplitShard]:
    store, removed, limits = store_index(job), _removals(job), _limits(job)
    stored, sources = store.shards, store.summary["source"]
    return Mapped(lambda at: SplitShard(int(sources[at]), stored[at], removed[at], limits[at]), range(len(stored)))


_removals = once_per_job(dedup.removals)


@once_per_job
def _limits(job: Job) -> list[int]:
    """Each shard's `held_out_below`."""
    store, usual = store_index(job), int(valid_fraction(job) * ALL_HASHES)
    if not usual:
        return [ALL_HASHES if held_out else 0 for held_out in store.summary["held_out"].tolist()]
    sources = store.summary["source"].tolist()
    kept: Counter[int] = Counter()
    lowest: dict[int, int] = {}
    for source, stored, removed in zip(sources, store.shards, _removals(job), strict=True):
        shard = SplitShard(source, stored, removed, usual)
        kept[source] += shard.kept
        lowest[source] = min(lowest.get(source, ALL_HASHES), shard.lowest_hash)
    # Each source is to have a validation loss.
    forced = {source: max(usual, lowest[source] + 1) for source in kept if kept[source] >= FEWEST_TO_FORCE_A_SPLIT}
    return [forced.get(source, usual) for source in sources]


@once_per_job
def _plan(job: Job) -> _Plan:
    shards, limits, summary, root = _deduplicated(job), _limits(job), store_index(job).summary, job.run.shards
    least, sources = min(limits, default=0), job.config.sources
    if valid_fraction(job) and _repairs_in_part(job):
        least = 0  # No shard can count on its copies having the same hash.
    may_be_listed = (
        index
        for index, (source, limit) in enumerate(zip(summary["source"].tolist(), limits, strict=True))
        if limit > least or sources[source].parallel
    )
    listed = selected(shards, (index for index in may_be_listed if shards[index].lowest_hash < limits[index]))
    key = digest(_RULES_VERSION, sorted(shard.identity for shard in listed))
    checked = np.flatnonzero(~summary["held_out"] & bool(listed))

    def marker(index: int) -> Path:
        return root / job.shard_file("removed", f"{digest(key, shards[index].identity)}.json")

    return _Plan(listed, checked, Mapped(marker, checked), Shuffle(job.run.scratch / f"held-out-keys-{key}"))


def _unfinished(job: Job) -> Iterator[int]:
    return unfinished(_Checked, _plan(job).markers, job.run.shards / "removed")


def _shuffles(job: Job) -> list[Path]:
    return [] if next(_unfinished(job), None) is None else [_plan(job).held_out.folder]


def _plan_listing(job: Job) -> Sequence[tuple[SplitShard, Shuffle]]:
    plan = _plan(job)
    return Mapped(lambda shard: (shard, plan.held_out), plan.listed) if _shuffles(job) else []


def _list_hashes(job: Job, task: tuple[SplitShard, Shuffle]) -> None:
    shard, held_out = task
    store = shard.open(job.run.shards)
    keys = shard.keys(job.run.shards, store)[:, store.split(shard.held_out_below)["valid"]]
    held_out.add(shard.identity, as_records(key=np.unique(keys)))


def _plan_removal(job: Job) -> Sequence[tuple[SplitShard, Shuffle, Path]]:
    shards, plan = _deduplicated(job), _plan(job)
    if not (rows := selected(range(len(plan.checked)), _unfinished(job))):
        return []
    held_out = plan.held_out.merged()
    return Mapped(lambda row: (shards[plan.checked[row]], held_out, plan.markers[row]), rows)


@lru_cache(1)
def _sorted_keys(held_out: Shuffle) -> np.ndarray:
    """They are mapped from a file with no name, so that a worker's memory does not limit their number."""
    with tempfile.TemporaryFile(prefix="maskwright-") as file:
        for partition in held_out.partitions(_HASHES_AT_ONCE):
            file.write(np.unique(np.concatenate(held_out.read(partition.keys))["key"]).data)
        file.flush()
        return np.memmap(file, np.uint64, "r")


def _remove(job: Job, task: tuple[SplitShard, Shuffle, Path]) -> Counters:
    shard, held_out, marker = task
    store, removed = shard.open(job.run.shards), shard.removed
    rows = store.split(shard.held_out_below)["train"]
    keys, listed = shard.keys(job.run.shards, store)[:, rows], _sorted_keys(held_out)
    copies = rows[(listed[np.minimum(np.searchsorted(listed, keys), len(listed) - 1)] == keys).any(axis=0)]
    if len(copies):
        reasons = np.zeros(len(store), np.uint8) if store.removed is None else store.removed.copy()
        reasons[copies] = IN_VALIDATION
        removed = write_side_file(job, shard.stored.file, reasons, f"{marker.stem}.arrow")
    _Checked(removed=removed).save(marker)
    return {"documents": len(rows), **count_dropped({REMOVALS[IN_VALIDATION - 1]: len(copies)})}
