"""Many rows at once: picking, joining and slicing columns, and filled-in examples in that form."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import njit

from pipeline.ragged import Columns, Ragged, offsets_of
from pipeline.sampling.example import Example

# The fields of an example that are arrays: by token, by target, and by target that has a span's boundaries.
_BY_TOKEN = ("input_ids", "marks", "segment_ids", "levels")
_BY_TARGET = ("target_positions", "target_ids", "decoder_ids", "target_values")
_ARRAYS = (*_BY_TOKEN, *_BY_TARGET, "boundaries")
POSITIONS = ("target_positions", "boundaries")  # These count from the start of their row.
LABEL, EXTRA = "labels.", "extras."


def columns_of(examples: Sequence[Example]) -> Columns:
    """Returns the examples as columns, named after their fields, or LABEL or EXTRA and the key in those."""

    def ragged(parts: list[np.ndarray]) -> Ragged:
        return Ragged(np.concatenate(parts), offsets_of(list(map(len, parts))))

    first = examples[0]
    names = [name for name in _ARRAYS if getattr(first, name) is not None]
    return {
        **{name: ragged([getattr(one, name) for one in examples]) for name in names},
        **{name: np.array([getattr(one, name) for one in examples]) for name in ("is_reversed", "task")},
        **{LABEL + name: np.array([one.labels[name] for one in examples]) for name in first.labels},
        **{EXTRA + name: ragged([one.extras[name] for one in examples]) for name in first.extras},
    }


def divide(whole: Example, offsets: np.ndarray) -> Columns:
    """Returns the columns of examples that were filled in as one. `offsets` [examples + 1] index its tokens."""
    assert not whole.task, "a `fill` with a task must take one row at a time"
    assert whole.extras.keys() == whole.extra_offsets.keys(), "a `fill` for many rows must give its `extra_offsets`"
    bounds = dict.fromkeys(_BY_TOKEN, offsets) | dict.fromkeys(_BY_TARGET, whole.target_positions.searchsorted(offsets))
    if whole.boundaries is not None:
        bounds["boundaries"] = whole.boundaries[:, 0].searchsorted(offsets)
    columns = {name: Ragged(values, bounds[name]) for name in bounds if (values := getattr(whole, name)) is not None}
    columns |= {EXTRA + name: Ragged(values, whole.extra_offsets[name]) for name, values in whole.extras.items()}
    return {name: shift(column, -offsets) if name in POSITIONS else column for name, column in columns.items()}


def shift(column: Ragged, amounts: np.ndarray) -> Ragged:
    """Adds `amounts[i]` to all of row i, in int64."""
    spread = amounts[: len(column)].repeat(column.lengths)
    return Ragged((column.values.T + spread).T, column.offsets)


def join(parts: Sequence[Columns]) -> Columns:
    """Returns the rows of all the parts, one part after another."""

    def joined(columns: list[Any]) -> Ragged | np.ndarray:
        if not isinstance(columns[0], Ragged):
            return np.concatenate(columns)
        lengths = np.concatenate([column.lengths for column in columns])
        return Ragged(np.concatenate([column.values for column in columns]), offsets_of(lengths))

    return {name: joined([part[name] for part in parts]) for name in parts[0]}


def between(columns: Columns, start: int, end: int) -> Columns:
    """Returns the rows from `start` up to `end`, without copying their values."""

    def sliced(column: Ragged) -> Ragged:
        offsets = column.offsets[start : end + 1]
        return Ragged(column.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    return {name: sliced(one) if isinstance(one, Ragged) else one[start:end] for name, one in columns.items()}


def take(columns: Columns, rows: np.ndarray) -> Columns:
    """Returns a copy of the given rows, at a cost that does not depend on how many there are to take from."""

    def taken(column: Ragged) -> Ragged:
        values, shape = np.ascontiguousarray(column.values), column.values.shape[1:]
        as_bytes = values.reshape(-1).view(np.uint8)  # So that the kernel is not compiled for every type.
        copied, offsets = _copy_rows(as_bytes, values.itemsize * math.prod(shape), column.offsets, rows)
        return Ragged(copied.view(values.dtype).reshape(-1, *shape), offsets)

    return {name: taken(one) if isinstance(one, Ragged) else one[rows] for name, one in columns.items()}


@njit(cache=True, nogil=True)
def _copy_rows(source: np.ndarray, size: int, offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`size` is the bytes of one value."""
    new_offsets = np.zeros(len(rows) + 1, np.int64)
    for index, row in enumerate(rows):
        new_offsets[index + 1] = new_offsets[index] + offsets[row + 1] - offsets[row]
    copied = np.empty(new_offsets[-1] * size, np.uint8)
    for index, row in enumerate(rows):
        old, new = source[offsets[row] * size :], copied[new_offsets[index] * size : new_offsets[index + 1] * size]
        for byte in range(len(new)):
            new[byte] = old[byte]
    return copied, new_offsets
