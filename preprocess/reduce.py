"""Summing counts by key over a whole corpus, through files, with no task holding more than its share.

Each task of one stage `add`s its records, sorted by key. A partition is a range of keys, so the next stage `reduce`s
one by reading a slice of every such file, and their number can wait until the records have been counted.
Keys must be hashes that spread evenly over 64 bits, or the partitions will be uneven.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numba import njit

from pipeline.storage import staged

_ALL_KEYS = 2**64


@dataclass(frozen=True)
class Counts:
    keys: np.ndarray  # uint64, ascending and distinct
    counts: np.ndarray  # integers, or floats for weights

    @classmethod
    def of(cls, keys: np.ndarray) -> Self:
        """How often each key occurs."""
        keys = np.sort(keys)
        starts = _run_starts(keys)
        return cls(keys[starts], np.diff(starts, append=len(keys)))

    @classmethod
    def summed(cls, keys: np.ndarray, counts: np.ndarray) -> Self:
        # Stable, so that floats add up in one order. It also makes use of runs that are sorted already.
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        starts = _run_starts(keys)
        return cls(keys[starts], np.add.reduceat(counts[order], starts, dtype=np.result_type(counts, np.int64)))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        """The count of each key; 0 for one that is absent."""
        return _look_up(self.keys, self.counts, *self._buckets, keys)

    @cached_property
    def _buckets(self) -> tuple[np.ndarray, np.uint64]:
        """Where the keys with each value of the top bits start, and the shift that leaves those bits."""
        bits = len(self).bit_length() + 1
        shift = np.uint64(64 - bits)
        starts = np.searchsorted(self.keys, np.arange(1 << bits, dtype=np.uint64) << shift)
        return np.append(starts, len(self)).astype(np.min_scalar_type(max(len(self), 2**31))), shift


def _run_starts(keys: np.ndarray) -> np.ndarray:
    is_new = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_new[1:])
    return np.flatnonzero(is_new)


@njit(cache=True)
def _look_up(keys: np.ndarray, counts: np.ndarray, starts: np.ndarray, shift: int, wanted: np.ndarray) -> np.ndarray:
    found = np.zeros(len(wanted), counts.dtype)
    for i in range(len(wanted)):
        bucket = np.int64(wanted[i] >> shift)
        for row in range(starts[bucket], starts[bucket + 1]):
            if keys[row] == wanted[i]:
                found[i] = counts[row]
                break
    return found


@dataclass(frozen=True)
class Partition:
    index: int
    count: int

    def rows(self, keys: np.ndarray) -> slice:
        start, end = (_ALL_KEYS * index // self.count for index in (self.index, self.index + 1))
        bounds = np.searchsorted(keys, np.array([start, end % _ALL_KEYS], np.uint64))
        return slice(bounds[0], bounds[1] if end < _ALL_KEYS else None)


@dataclass(frozen=True)
class Reduction:
    folder: Path  # Temporary, and for these inputs alone.
    partition_size: int = 4_000_000  # Records that one task reads. It needs about 50 bytes for each.

    def add(self, name: str, records: Counts) -> None:
        """A task that runs twice gives the same name, and so counts once."""
        counts = records.counts
        if counts.dtype.kind in "iu" and counts.min(initial=0) >= 0 and counts.max(initial=0) < 2**32:
            counts = counts.astype(np.min_scalar_type(counts.max(initial=0)))
        _save(self.folder / "added", name, Counts(records.keys, counts))

    def partitions(self) -> list[Partition]:
        """Once every task has added its records."""
        records = sum(len(_load(self.folder / "added", name)) for name in self._names())
        count = -(-records // self.partition_size)
        return [Partition(index, count) for index in range(count)]

    def reduce(self, partition: Partition, at_least: float | None = None) -> None:
        keys, counts = [], []
        for name in self._names():
            records = _load(self.folder / "added", name)
            rows = partition.rows(records.keys)
            # Copied, so that one file is open at a time.
            keys.append(np.array(records.keys[rows]))
            counts.append(np.array(records.counts[rows]))
        totals = Counts.summed(np.concatenate(keys), np.concatenate(counts))
        if at_least is not None:
            kept = np.flatnonzero(totals.counts >= at_least)
            totals = Counts(totals.keys[kept], totals.counts[kept])
        _save(self.folder / "reduced", str(partition.index), totals)

    def totals(self, partition: Partition) -> Counts:
        records = _load(self.folder / "reduced", str(partition.index))
        return Counts(np.array(records.keys), np.array(records.counts))

    def all_totals(self) -> Counts:
        """For a result that `at_least` has made small enough for one machine."""
        parts = [self.totals(partition) for partition in self.partitions()]
        parts = parts or [Counts.of(np.zeros(0, np.uint64))]
        return Counts(np.concatenate([part.keys for part in parts]), np.concatenate([part.counts for part in parts]))

    def _names(self) -> list[str]:
        return sorted(path.stem for path in (self.folder / "added").glob("*.keys"))


def _save(folder: Path, name: str, records: Counts) -> None:
    for suffix, column in (("counts", records.counts), ("keys", records.keys)):
        with staged(folder / f"{name}.{suffix}") as temporary, temporary.open("wb") as file:
            np.save(file, column, allow_pickle=False)


def _load(folder: Path, name: str) -> Counts:
    return Counts(*(np.load(folder / f"{name}.{suffix}", mmap_mode="r") for suffix in ("keys", "counts")))
