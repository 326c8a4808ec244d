"""The store's documents in one numbering, divided into blocks of shards, each one task's work."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.io.storage import digest
from preprocess.beam.record_file import KeyRange
from preprocess.beam.shuffle import ALL_KEYS
from preprocess.job import Job, once_per_job
from preprocess.sequences import Mapped, long_digest
from preprocess.stages.stored import StoredShard, StoreIndex, store_index

# Part of the side files' key: raise it with any change to what is removed.
_RULES_VERSION = 1
_MOST_SHARDS, _MOST_DOCUMENTS = 16, 16_000


@dataclass(frozen=True)
class Exchange:
    """What the tasks of one deduplication share in order to send each other records. Its size is fixed."""

    scratch: Path
    documents: int  # in the whole store

    def address(self, places: np.ndarray) -> np.ndarray:
        """The keys under which records reach the blocks of these places. They are spread over all 64 bits."""
        return places.astype(np.uint64) * np.uint64(self._spacing)

    def addresses(self, first: int, end: int) -> KeyRange:
        """The keys of the places from `first` up to `end`."""
        return KeyRange(first * self._spacing, end * self._spacing - 1)

    @property
    def _spacing(self) -> int:
        return (ALL_KEYS - 1) // self.documents


@dataclass(frozen=True)
class Block:
    """A run of store shards that one deduplication task handles.

    A document's *place* counts through the shards. Its *rank* counts through the corpus, and of copies, the lowest
    stays.
    """

    index: int
    shards: list[StoredShard]
    rank_runs: list[tuple[int, int]]  # the first rank and the length of each run of its documents
    first: int  # its first place
    end: int  # the place after its last
    marker: Path
    exchange: Exchange

    @property
    def places(self) -> np.ndarray:
        return np.arange(self.first, self.end)

    @property
    def ranks(self) -> np.ndarray:
        return np.concatenate([first + np.arange(length) for first, length in self.rank_runs])


@dataclass(frozen=True)
class Division:
    """The store's blocks and the paths of their markers, each made when it is asked for."""

    blocks: Sequence[Block]
    markers: Sequence[Path]
    exchange: Exchange


@once_per_job
def divide_store(job: Job) -> Division:
    """Divides the store's shards into blocks, once all are tokenised."""
    store, root = store_index(job), job.run.shards
    shards, sizes, runs = store.shards, store.summary["documents"], _rank_runs(store)
    settings = _RULES_VERSION, job.config.curate.dedup, job.config.curate.near_threshold
    key = long_digest(settings, Mapped(bytes.decode, store.summary["content"]), runs)
    bounds, documents = array("q", [0]), 0
    for index, size in enumerate(sizes, 1):
        documents += size
        if documents >= _MOST_DOCUMENTS or index - bounds[-1] == _MOST_SHARDS or index == len(sizes):
            bounds.append(index)
            documents = 0
    starts = np.append(0, np.cumsum(sizes))
    exchange = Exchange(job.run.scratch / f"dedup-{key}", int(starts[-1]))

    def marker(index: int) -> Path:
        return root / job.shard_file("removed", f"{digest(key, index)}.json")

    def block(index: int) -> Block:
        first, end = bounds[index], bounds[index + 1]
        ranks = [run for own in runs[first:end] for run in own]
        return Block(
            index, list(shards[first:end]), ranks, int(starts[first]), int(starts[end]), marker(index), exchange
        )

    indices = range(len(bounds) - 1)
    return Division(Mapped(block, indices), Mapped(marker, indices), exchange)


def _rank_runs(store: StoreIndex) -> Sequence[list[tuple[int, int]]]:
    """The runs of ranks of each shard's documents."""
    firsts, counts = _first_ranks(store), store.stored_by_piece
    pieces = np.cumsum([0, *(len(group.pieces) for group in store.groups)])
    starts, lengths, ends = array("q"), array("q"), array("q", [0])
    pending: list[tuple[int, int]] = []
    for group, place, documents in zip(*(store.summary[name] for name in ("group", "place", "documents")), strict=True):
        if not place:
            own = slice(pieces[group], pieces[group + 1])
            pending = list(zip(firsts[own].tolist(), counts[own].tolist(), strict=True))[::-1]
        for first, length in _take(pending, int(documents)):
            starts.append(first)
            lengths.append(length)
        ends.append(len(starts))
    return Mapped(
        lambda shard: [(starts[run], lengths[run]) for run in range(ends[shard], ends[shard + 1])], range(len(ends) - 1)
    )


def _first_ranks(store: StoreIndex) -> np.ndarray:
    """A validation corpus ranks first, so that its copies leave training. Then: source, file name, place in file."""
    keys = [
        (not group.held_out, source, piece.file.name, piece.start)
        for group, source in zip(store.groups, store.sources, strict=True)
        for piece in group.pieces
    ]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    counts, firsts = store.stored_by_piece[order], np.empty(len(keys), np.int64)
    firsts[order] = np.cumsum(counts) - counts
    return firsts


def _take(pending: list[tuple[int, int]], documents: int) -> list[tuple[int, int]]:
    """Runs from the end of `pending`, the last perhaps in part."""
    taken = []
    while documents:
        first, length = pending.pop()
        if length > documents:
            pending.append((first + documents, length - documents))
        taken.append((first, min(length, documents)))
        documents -= taken[-1][1]
    return taken
