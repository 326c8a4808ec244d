"""Sequences of shards whose records are read only when they are asked for, and whose numbers come as arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, overload

import numpy as np

from pipeline.shards.manifest.records import ExampleSet, Shard
from pipeline.shards.manifest.table import ShardTable

Selection = slice | np.ndarray  # A mask or some indices.


@dataclass(frozen=True, eq=False)
class _Selected:
    table: ShardTable
    numbers: np.ndarray  # [shards]: their rows in the table

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def sources(self) -> np.ndarray:
        """[shards]: indices into `Config.sources`."""
        return self.table.columns["source"][self.numbers]

    @property
    def contents(self) -> np.ndarray:
        """[shards]: the hash of each store's content, as a string of bytes."""
        hashes = self.table.columns["content"][self.numbers]
        return hashes.view(f"S{hashes.shape[1]}").ravel()

    @property
    def held_out_below(self) -> np.ndarray:
        """[shards]: as in the records, but one less in a validation corpus, so that it fits 64 bits."""
        return self.table.columns["held_out_below"][self.numbers]


class ShardList(_Selected, Sequence[Shard]):
    """Some of a run's shards. Each look at one reads its record anew."""

    @overload
    def __getitem__(self, index: int) -> Shard: ...
    @overload
    def __getitem__(self, index: Selection) -> Self: ...
    def __getitem__(self, index: int | Selection) -> Shard | Self:
        if isinstance(index, Selection):
            return replace(self, numbers=self.numbers[index])
        return next(self.table.read(self.numbers[[index]]))

    def __iter__(self) -> Iterator[Shard]:
        return self.table.read(self.numbers)


@dataclass(frozen=True, eq=False)
class DatasetShards(_Selected, Sequence[tuple[Shard, ExampleSet]]):
    """Some of the shards of one dataset, each with its examples."""

    name: str

    @overload
    def __getitem__(self, index: int) -> tuple[Shard, ExampleSet]: ...
    @overload
    def __getitem__(self, index: Selection) -> Self: ...
    def __getitem__(self, index: int | Selection) -> tuple[Shard, ExampleSet] | Self:
        if isinstance(index, Selection):
            return replace(self, numbers=self.numbers[index])
        return next(iter(self[np.array([index])]))

    def __iter__(self) -> Iterator[tuple[Shard, ExampleSet]]:
        return ((shard, shard.examples[self.name]) for shard in self.table.read(self.numbers))

    @property
    def rows(self) -> np.ndarray:
        """[shards, stored passes]: the numbers of examples."""
        return self.table.columns[f"{self.name}/rows"][self.numbers] if self else np.zeros((0, 1), np.int64)

    @property
    def tokens(self) -> np.ndarray:
        """[shards]: the tokens of the documents that the examples are made from."""
        return self.table.columns[f"{self.name}/tokens"][self.numbers] if self else np.zeros(0, np.int64)
