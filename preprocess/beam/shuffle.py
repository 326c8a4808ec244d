"""Moving records from many tasks to many others, through files, with no task holding more than its share.

A task of one stage `add`s a file of records, sorted by key. A partition is a range of keys, so a task of the next stage
reads a slice of every such file, and the number of partitions can wait until the records have been counted.

That takes a read for every file and partition, so many files are first merged, level by level, as in a merge sort. A
*run* is a sorted sequence of records: an added file is one, and a merged run has a file for each of its equal ranges of
keys. Only neighbouring runs are merged, so records with equal keys stay in the order of their files' names.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from pipeline.io.fan_out import fan_out
from pipeline.io.paths import walk_files
from pipeline.io.storage import digest
from preprocess.beam.record_file import KeyRange, RecordFile, write_records

ALL_KEYS = 2**64
MOST_UNMERGED_FILES = 1024
FAN_IN = 128  # The most runs that are merged into one.
MERGED_FILE_SIZE = 2**25  # on average


@dataclass(frozen=True)
class Partition:
    """One of `count` equal ranges of the 64-bit keys."""

    index: int
    count: int

    @property
    def keys(self) -> KeyRange:
        return KeyRange(ALL_KEYS * self.index // self.count, ALL_KEYS * (self.index + 1) // self.count - 1)


def partitions_with(keys: KeyRange, count: int) -> range:
    """Returns the indices of those among `count` partitions that have any of these keys."""
    first, last = (((key + 1) * count - 1) // ALL_KEYS for key in keys)
    return range(first, last + 1) if count else range(0)


def as_records(**columns: np.ndarray) -> np.ndarray:
    """Joins columns into a structured array. One of them is `key`, of uint64."""
    records = np.empty(len(columns["key"]), [(name, one.dtype, one.shape[1:]) for name, one in columns.items()])
    for name, column in columns.items():
        records[name] = column
    return records


def count_levels(files: int) -> int:
    """Returns how often so many files are merged: not at all if they are few, and else until one run is left."""
    if files <= MOST_UNMERGED_FILES:
        return 0
    levels = 1
    while FAN_IN**levels < files:
        levels += 1
    return levels


@dataclass(frozen=True)
class Level:
    """All of a shuffle's records, merged into `runs` runs of `parts` files each."""

    name: str  # of its folder
    runs: int
    parts: int

    def name_of(self, run: int, part: int) -> str:
        return f"{run}-{part}"

    def names_with(self, keys: KeyRange, runs: Iterable[int]) -> list[str]:
        """The files of these runs that may hold the keys, in order."""
        parts = partitions_with(keys, self.parts)
        return [self.name_of(run, part) for run in runs for part in parts]


@dataclass(frozen=True)
class Shuffle:
    """A folder of record files, each sorted by key, that can be read by ranges of keys."""

    folder: Path  # Temporary, and for these inputs alone.
    level: Level | None = None  # The files that this object stands for. Unset for those that were added.

    def add(self, name: str, records: np.ndarray) -> None:
        """Writes one task's records. A task that runs twice gives the same name, and so counts once."""
        write_records(self.path(name), records.dtype, [records], len(records))

    def path(self, name: str) -> Path:
        return self._files / fan_out(name)

    @property
    def _files(self) -> Path:
        return self.folder / (self.level.name if self.level else "unmerged")

    def sizes(self) -> dict[str, int]:
        """The size of each finished file, by name."""
        found = ((path.rpartition("/")[2], size) for path, size in walk_files(self._files))
        return {name: size for name, size in found if not name.startswith(".")}

    def names(self) -> list[str]:
        """The names of the finished files, in order."""
        return sorted(self.sizes())

    def levels(self) -> list[Level]:
        """The levels into which the added files are to be merged, once every task has added its own."""
        sizes = self.sizes()
        runs, total, levels = len(sizes), sum(sizes.values()), []
        # A later job takes over the merged files only if it would make the same ones.
        key = digest(sorted(sizes.items()), FAN_IN, MERGED_FILE_SIZE)
        for number in range(count_levels(runs)):
            runs = -(-runs // FAN_IN)
            levels.append(Level(f"merged-{key}-{number + 1}", runs, -(-total // (runs * MERGED_FILE_SIZE))))
        return levels

    def merged(self) -> Self:
        """The same records, in the last level that is complete. A planner calls it, and gives its tasks the result."""
        for level in reversed(self.levels()):
            if len((merged := replace(self, level=level)).sizes()) == level.runs * level.parts:
                return merged
        return self

    def partitions(self, size: int) -> list[Partition]:
        """Key ranges of about `size` records each, once every task has added its own."""
        count = -(-self.count() // size)
        return [Partition(index, count) for index in range(count)]

    def count(self) -> int:
        """The number of records in all files."""
        return sum(RecordFile.open(self.path(name)).count for name in self.names())

    def names_with(self, keys: KeyRange) -> list[str]:
        """The files that may hold these keys, in order. Merged ones are found without a listing."""
        return self.level.names_with(keys, range(self.level.runs)) if self.level else self.names()

    def read(self, keys: KeyRange, names: list[str] | None = None) -> list[np.ndarray]:
        """Reads the records with these keys from each file that may hold some, or from those that `names` lists."""
        names = self.names_with(keys) if names is None else names
        return [RecordFile.open(self.path(name)).read(keys) for name in names]
