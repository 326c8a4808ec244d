"""Summing counts by key over a whole corpus. Keys must be hashes that spread evenly over 64 bits."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numba import njit

from preprocess.beam.shuffle import Level, Partition, Shuffle, as_records, partitions_with


@dataclass(frozen=True)
class Counts:
    """A sparse table of counts by 64-bit key, held as two sorted arrays."""

    keys: np.ndarray  # uint64, ascending and distinct
    counts: np.ndarray  # integers, or floats for weights

    @classmethod
    def of(cls, keys: np.ndarray) -> Self:
        """Counts how often each key occurs."""
        keys = np.sort(keys)
        starts = _run_starts(keys)
        return cls(keys[starts], np.diff(starts, append=len(keys)))

    @classmethod
    def summed(cls, keys: np.ndarray, counts: np.ndarray) -> Self:
        """Adds up the counts of equal keys."""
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
class Reduction:
    """A sum by key over all tasks, through files: one stage adds counts, the next reduces each partition."""

    folder: Path  # Temporary, and for these inputs alone.
    partition_size: int = 4_000_000  # Records that one task reads. It needs about 50 bytes for each.
    level: Level | None = None  # of the added records, once they are `merged`

    @property
    def added(self) -> Shuffle:
        """The tasks' counts."""
        return Shuffle(self.folder / "added", self.level)

    @property
    def reduced(self) -> Shuffle:
        """The partitions' totals."""
        return Shuffle(self.folder / "reduced")

    def merged(self) -> Self:
        """The same reduction, reading merged files if there are any. A planner gives it to the tasks that reduce."""
        return replace(self, level=self.added.merged().level)

    def add(self, name: str, records: Counts) -> None:
        """Writes one task's counts. A task that runs twice gives the same `name`, and so counts once."""
        counts = records.counts
        if counts.dtype.kind in "iu" and counts.min(initial=0) >= 0 and counts.max(initial=0) < 2**32:
            counts = counts.astype(np.min_scalar_type(counts.max(initial=0)))
        self.added.add(name, as_records(key=records.keys, count=counts))

    def partitions(self) -> list[Partition]:
        """The key ranges to reduce, one to a task, once every task has added its records."""
        return self.added.partitions(self.partition_size)

    def reduce(self, partition: Partition, at_least: float | None = None) -> None:
        """Sums one partition's counts by key, and stores the totals that are `at_least` so large."""
        totals = Counts.summed(*_columns(self.added.read(partition.keys)))
        records = as_records(key=totals.keys, count=totals.counts)
        kept = records if at_least is None else records[totals.counts >= at_least]
        self.reduced.add(str(partition.index), kept)

    def totals(self, partition: Partition) -> Counts:
        """The totals of one of `partitions`, once it has been reduced."""
        return Counts(*_columns(self.reduced.read(partition.keys, [str(partition.index)])))

    def count_reduced(self) -> int:
        """The number of partitions that have been reduced. It takes a listing of them all."""
        return len(self.reduced.sizes())

    def totals_within(self, wanted: Partition, reduced: int) -> Counts:
        """The totals in any range of keys, which need not be one of `partitions`. `reduced` is `count_reduced()`."""
        names = list(map(str, partitions_with(wanted.keys, reduced)))
        parts = self.reduced.read(wanted.keys, names)
        return Counts(*_columns(parts)) if parts else Counts.of(np.zeros(0, np.uint64))


def all_totals(reduced: Shuffle) -> Counts:
    """Returns every total in a reduction's `reduced` files, if `at_least` has made them few enough for one machine."""
    parts = reduced.read(Partition(0, 1).keys)
    return Counts.summed(*_columns(parts)) if parts else Counts.of(np.zeros(0, np.uint64))


def _columns(parts: list[np.ndarray]) -> list[np.ndarray]:
    return [np.concatenate([part[name] for part in parts]) for name in ("key", "count")]
