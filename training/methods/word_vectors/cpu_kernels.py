"""Negative sampling and a table's gradient on a CPU. P = predictions, K = negatives, D = width, V = rows.

Both wait for rows that lie all over a large table, so they prefetch them, and do all their work on a row in one visit.
Each result is summed by one thread, in order, so no bit depends on the number of threads.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from torch import Tensor

_LEAST_VALUES_FOR_A_THREAD = 2**20
_CACHE_LINE, _MOST_BYTES_TO_PREFETCH = 64, 1024  # The processor follows a longer row by itself.
_ROWS_AHEAD = 12
_BLOCK = 16  # Rows that go to one thread together, so that threads seldom write to the same cache line.

# Sums may be vectorised, but NaN and infinity keep their meaning, which the check of a step needs.
_kernel = njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")


def contrast(states: Tensor, outputs: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scores `states` [P, D] against the rows `ids` [P, 1 + K] of `outputs`, as `sparse_lookup.contrast` describes.

    It returns the logits of the wrong answers and the loss's slopes, [P, 1 + K] each, and the gradient of `states`.
    """
    results = states.new_empty(ids.shape), states.new_empty(ids.shape), states.new_empty(states.shape)
    _in_threads(_contrast, ids.numel() * states.shape[1], states, outputs, ids, *results)
    return results


def table_gradient(gradient: Tensor, ids: Tensor, sizes: Tensor, weights: Tensor, num_rows: int) -> Tensor:
    """Returns the gradient [V, D] of a table from the `gradient` [P, D] of its `bag_sums`, which has checked `ids`."""
    table = gradient.new_empty(num_rows, gradient.shape[1])
    _in_threads(_scatter, (len(ids) + num_rows) * gradient.shape[1], gradient, ids, sizes, weights, table)
    return table


def _in_threads(kernel: Callable[..., None], values: int, *tensors: Tensor) -> None:
    """Runs each part of a kernel that goes through so many `values`, in no more threads than torch has."""
    arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
    parts = min(torch.get_num_threads(), 1 + values // _LEAST_VALUES_FOR_A_THREAD)
    with ThreadPoolExecutor(parts, "kernel") as threads:
        others = [threads.submit(kernel, *arrays, part, parts) for part in range(1, parts)]
        kernel(*arrays, 0, parts)
    for other in others:
        other.result()


@intrinsic
def _prefetch_line(typing_context: Any, address: Any) -> Any:
    """LLVM's hint to bring an address into the cache, which is harmless at any address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, flag = builder.inttoptr(arguments[0], context.get_value_type(types.voidptr)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        to_read, into_every_level, as_data = flag(0), flag(3), flag(1)
        hint = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(hint, [pointer, to_read, into_every_level, as_data])
        return context.get_dummy_value()

    return types.void(types.int64), generate


@njit(inline="always")
def _prefetch(start: int, size: int) -> None:
    for address in range(start & -_CACHE_LINE, start + min(size, _MOST_BYTES_TO_PREFETCH), _CACHE_LINE):
        _prefetch_line(address)


@_kernel
def _contrast(
    states: np.ndarray,
    outputs: np.ndarray,
    ids: np.ndarray,
    logits: np.ndarray,
    slopes: np.ndarray,
    pulls: np.ndarray,
    part: int,
    parts: int,
) -> None:
    """A part is a run of the predictions."""
    start, size, width, one = np.int64(outputs.ctypes.data), outputs.strides[0], states.shape[1], np.float32(1)
    ahead = max(1, _ROWS_AHEAD // ids.shape[1])
    for own in range(np.uint64(len(ids) * part // parts), np.uint64(len(ids) * (part + 1) // parts)):
        later = min(np.int64(own) + ahead, len(ids) - 1)
        for i in range(width):
            pulls[own, i] = 0
        for column in range(ids.shape[1]):
            _prefetch(start + ids[later, column] * size, size)
            if ids[own, column] < 0 or ids[own, 0] < 0:
                logits[own, column] = -np.inf  # Its loss and its slope are then 0.
                continue
            if ids[own, column] >= len(outputs):
                raise IndexError("A word is beyond the table of outputs.")
            word, product = np.uint64(ids[own, column]), np.float32(0)
            for i in range(width):
                product += states[own, i] * outputs[word, i]
            logits[own, column] = product if column else -product
        for column in range(ids.shape[1]):  # In loops of their own, these stages need not wait for each other.
            slopes[own, column] = (one if column else -one) / (one + np.exp(-logits[own, column]))
        for column in range(ids.shape[1]):
            word, slope = np.uint64(ids[own, column]), slopes[own, column]
            if slope != 0:
                for i in range(width):
                    pulls[own, i] += slope * outputs[word, i]


@_kernel
def _scatter(
    gradient: np.ndarray,
    ids: np.ndarray,
    sizes: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    part: int,
    parts: int,
) -> None:
    """The blocks of the table's rows are dealt out to the parts, so that each has some of the frequent words."""
    start, size, width = np.int64(table.ctypes.data), table.strides[0], table.shape[1]
    is_own = np.zeros(-(-len(table) // _BLOCK), np.int8)
    for number in range(part, len(is_own), parts):
        is_own[number], block = 1, table[number * _BLOCK : (number + 1) * _BLOCK].ravel()
        for i in range(len(block)):
            block[i] = 0
    rows, bags = np.zeros(len(ids) + _ROWS_AHEAD, np.uint32), np.empty(len(ids), np.uint32)
    factors, place, count = np.empty(len(ids), np.float32), 0, 0
    for bag in range(len(sizes)):
        for _ in range(sizes[bag]):
            # Overwritten unless it is this part's, which saves a branch.
            rows[count], bags[count], factors[count] = ids[place], bag, weights[place]
            count += is_own[ids[place] // _BLOCK]
            place += 1
    for index in range(count):
        _prefetch(start + np.int64(rows[index + _ROWS_AHEAD]) * size, size)
        row, source, factor = rows[index], bags[index], factors[index]
        for i in range(width):
            table[row, i] += factor * gradient[source, i]
