"""A bounded sample of stored examples from all over a dataset, with a fresh draw of the same to hold it to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.audit.integrity import REBUILD
from pipeline.errors import DamagedError
from pipeline.ragged import Ragged, offsets_of
from pipeline.sampling.base import Sampler
from pipeline.sampling.layout import Rows
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import SPECIAL
from pipeline.shards.store import Store

MOST_PASSES = 16  # of single shards
MOST_TOKENS = 1_000_000

TargetReader = Callable[[Rows, dict[str, Any], int], np.ndarray]  # as `Audit.read_targets`


@dataclass(frozen=True)
class StoredPass:
    """One pass over one side of one shard."""

    place: str
    store: Store
    documents: np.ndarray  # rows of the store
    columns: dict[str, Any]
    shard: str  # its content's hash
    fresh_number: int  # of a pass that is not stored, and whose draws no other sampled pass uses


def sample_passes(manifest: Manifest, root: Path, dataset: Dataset) -> list[StoredPass]:
    """Returns a few stored passes, spread evenly over the examples, so that a shard's chance follows its size."""
    parts = manifest.dataset(dataset)
    ends = np.cumsum(rows := parts.rows)
    chosen = np.flatnonzero(np.diff(ends, prepend=0))
    if len(chosen) > MOST_PASSES:
        chosen = np.unique(np.searchsorted(ends, _spread(int(ends[-1]), MOST_PASSES), side="right"))
    by_shard: dict[int, list[int]] = {}
    for index, number in (divmod(one, rows.shape[1]) for one in chosen.tolist()):
        by_shard.setdefault(index, []).append(number)
    sampled = []
    for index, numbers in by_shard.items():
        shard, part = parts[index]
        store, passes = shard.open(root), part.file.read(root)
        documents = store.split(shard.held_out_below)[dataset.split]
        for number in numbers:
            place = f"{root / part.file.path}, pass {number}"
            sampled.append(
                StoredPass(place, store, documents, passes[number], shard.store.content, len(passes) + number)
            )
    return sampled


def _spread(size: int, count: int) -> np.ndarray:
    """One index from each of `count` equal stretches. A fixed stride could meet the same pass of every shard."""
    bounds = np.arange(count + 1) * size // count
    return bounds[:-1] + (np.arange(1, count + 1) * 0.618034 % 1 * np.diff(bounds)).astype(np.int64)


@dataclass(frozen=True)
class Sample:
    """A sample of stored examples, laid end to end. T = tokens, R = examples."""

    lengths: np.ndarray  # [R]
    tokens: np.ndarray  # [T]
    marks: np.ndarray  # [T]
    shown: np.ndarray  # [T] a target's input id, or -1
    fresh_shown: np.ndarray  # [T] the same in a fresh draw
    frequencies: np.ndarray  # [T] the token's share of its shard

    @classmethod
    def of(cls, passes: Sequence[StoredPass], sampler: Sampler, read_targets: TargetReader) -> Self:
        """Returns at most `MOST_TOKENS` of examples, from all over the passes."""
        share = min(1, MOST_TOKENS / sampler.seq_len / sum(len(one.columns["ranges"]) for one in passes))
        parts = [cls._of_pass(one, sampler, share, read_targets) for one in passes]
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @classmethod
    def _of_pass(cls, stored: StoredPass, sampler: Sampler, share: float, read_targets: TargetReader) -> Self:
        size = len(stored.columns["ranges"])
        chosen = _spread(size, max(1, round(share * size)))
        columns: dict[str, Any] = {name: _take(column, chosen) for name, column in stored.columns.items()}
        rows = sampler.lay_out(stored.store, columns["ranges"])
        mask_id, text = sampler.tokenizer.specials.mask, stored.store.tokens.values
        try:
            shown = read_targets(rows, columns, mask_id)
        except (ValueError, IndexError):
            raise DamagedError(f"{stored.place}: the targets do not fit their examples. {REBUILD}") from None
        fresh = read_targets(rows, sampler.corrupt(rows, stored.fresh_number, stored.shard), mask_id)
        frequencies = np.bincount(text, minlength=sampler.tokenizer.vocab_size) / len(text)
        return cls(np.diff(rows.offsets), rows.tokens, rows.marks, shown, fresh, frequencies[rows.tokens])

    @cached_property
    def rows(self) -> np.ndarray:
        """The index of each token's example, [T]."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @cached_property
    def positions(self) -> np.ndarray:
        """Each token's position in its example, [T]."""
        return np.arange(len(self.tokens)) - offsets_of(self.lengths)[self.rows]

    @cached_property
    def is_target(self) -> np.ndarray:
        return self.shown >= 0

    @cached_property
    def is_text(self) -> np.ndarray:
        return self.marks & SPECIAL == 0

    def per_row(self, flags: np.ndarray) -> np.ndarray:
        """Returns how many of the [T] flags are set in each example, [R]."""
        return np.bincount(self.rows[flags], minlength=len(self.lengths))

    def span_starts(self, is_target: np.ndarray) -> np.ndarray:
        """Returns whether a run of neighbouring targets starts at each token, [T]."""
        return is_target & (~np.roll(is_target, 1) | (self.positions == 0))


def _take(column: Ragged | np.ndarray, rows: np.ndarray) -> Ragged | np.ndarray:
    return column.take(rows) if isinstance(column, Ragged) else column[rows]


def set_bits(rows: Rows, bits: Ragged, values: Ragged) -> np.ndarray:
    """Returns the indices, among the rows' tokens, of the bits that are set. Each must have one of `values`."""
    found = np.flatnonzero(np.unpackbits(bits.values, bitorder="little"))
    owners = np.arange(len(values)).repeat(values.lengths)
    positions = found - 8 * bits.offsets[owners]
    if len(found) != len(owners) or ((positions < 0) | (positions >= np.diff(rows.offsets)[owners])).any():
        raise ValueError
    return rows.offsets[owners] + positions
