"""The stored form of an example's targets: a bit for each token, and a value for each chosen one."""

import numpy as np
from numba import njit

from pipeline.ragged import Ragged, offsets_of

_BITS_SET = np.bitwise_count(np.arange(256, dtype=np.uint8))


def pack_chosen(values: np.ndarray, offsets: np.ndarray, dtype: np.dtype) -> tuple[Ragged, Ragged]:
    """Returns each example's bits and its chosen values in order.

    `values` [tokens] is negative where a token is not chosen.
    """
    bits, bit_offsets, kept, kept_offsets = _pack(values, offsets)
    return Ragged(bits, bit_offsets), Ragged(kept.astype(dtype), kept_offsets)


def pack_picked(positions: Ragged, values: np.ndarray, offsets: np.ndarray) -> tuple[Ragged, Ragged]:
    """Returns the same as `pack_chosen`, given each example's chosen `positions` in any order, and their `values`.

    It is faster, as it does not visit the tokens that are not chosen.
    """
    bit_offsets = offsets_of((offsets[1:] - offsets[:-1] + 7) // 8)
    bits, in_order = _sort_picked(positions.values, positions.offsets, values, bit_offsets)
    return Ragged(bits, bit_offsets), Ragged(in_order, positions.offsets)


def positions_of(bits: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
    """Returns the positions of the chosen tokens in one example, or with `offsets` in several that lie end to end."""
    return _unpack(bits, np.array([0, 8 * len(bits)]) if offsets is None else offsets)


@njit(cache=True, nogil=True)
def _unpack(bits: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each row's bits start at a new byte."""
    positions, count, first_byte = np.empty(offsets[-1] + 1, np.int64), 0, 0
    for row in range(len(offsets) - 1):
        length, row_bits = offsets[row + 1] - offsets[row], bits[first_byte:]
        for position in range(length):
            positions[count] = offsets[row] + position  # Overwritten unless it is chosen, which saves a branch.
            count += row_bits[position >> 3] >> (position & 7) & 1
        first_byte += (length + 7) // 8
    return positions[:count].copy()


@njit(cache=True, nogil=True)
def _sort_picked(
    positions: np.ndarray, offsets: np.ndarray, values: np.ndarray, bit_offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A value's place in order is the number of bits that are set before its own."""
    bits, in_order = np.zeros(bit_offsets[-1], np.uint8), np.empty_like(values)
    set_before, count = np.empty(len(bits), np.uint32), 0
    for row in range(len(offsets) - 1):
        picks, first_byte = range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])), bit_offsets[row]
        for pick in picks:
            bits[np.uint64(first_byte + (positions[pick] >> 3))] |= 1 << (positions[pick] & 7)
        for byte in range(np.uint64(first_byte), np.uint64(bit_offsets[row + 1])):
            set_before[byte] = count
            count += _BITS_SET[bits[byte]]
        for pick in picks:
            own, lower = np.uint64(first_byte + (positions[pick] >> 3)), (1 << (positions[pick] & 7)) - 1
            in_order[set_before[own] + _BITS_SET[bits[own] & lower]] = values[pick]
    return bits, in_order


@njit(cache=True, nogil=True)
def _pack(values: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    bits = np.zeros(len(values) // 8 + len(offsets), np.uint8)
    kept = np.empty(len(values) + 1, values.dtype)
    bit_offsets, kept_offsets = np.zeros(len(offsets), np.int64), np.zeros(len(offsets), np.int64)
    end = np.uint64(0)  # An unsigned index is not tested for its sign.
    for row in range(len(offsets) - 1):
        row_values, row_bits = values[offsets[row] : offsets[row + 1]], bits[bit_offsets[row] :]
        for byte in range(len(row_values) // 8):
            packed = 0
            for bit in range(8):
                packed |= (row_values[8 * byte + bit] >= 0) << bit
            row_bits[byte] = packed
        for position in range(len(row_values) // 8 * 8, len(row_values)):
            row_bits[position >> 3] |= (row_values[position] >= 0) << (position & 7)
        for position in range(len(row_values)):
            kept[end] = value = row_values[position]  # Overwritten unless it is chosen, which saves a branch.
            end += np.uint64(value >= 0)
        kept_offsets[row + 1], bit_offsets[row + 1] = end, bit_offsets[row] + (len(row_values) + 7) // 8
    return bits[: bit_offsets[-1]], bit_offsets, kept[:end], kept_offsets
