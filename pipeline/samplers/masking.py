"""BERT's corruption: a fixed count of uniform targets, each masked (80%), replaced at random (10%) or kept."""

import numpy as np
from numba import njit

from pipeline.draws import below, open_stream, uniform
from pipeline.marks import SPECIAL
from pipeline.ragged import Columns, Ragged
from pipeline.samplers.layout import Rows
from pipeline.tokenizer.base import Tokenizer


def mask_tokens(
    rows: Rows, tokenizer: Tokenizer, rate: float, cap: int | None, count_specials: bool, key: int, first_row: int
) -> Columns:
    """`target_bits` has a bit for each token; `replacements` has the input id of each target, in order."""
    bits, bit_offsets, replacements, replacement_offsets = _mask(
        rows.tokens,
        rows.marks,
        rows.offsets,
        tokenizer.specials.mask,
        tokenizer.vocab_size,
        rate,
        cap or len(rows.tokens),
        count_specials,
        key,
        first_row,
    )
    return {"target_bits": Ragged(bits, bit_offsets), "replacements": Ragged(replacements, replacement_offsets)}


@njit(cache=True, nogil=True)
def _mask(
    tokens: np.ndarray,
    marks: np.ndarray,
    offsets: np.ndarray,
    mask_id: int,
    vocab_size: int,
    rate: float,
    cap: int,
    count_specials: bool,
    key: int,
    first_row: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    num_rows = len(offsets) - 1
    bits = np.zeros(len(tokens) // 8 + num_rows, np.uint8)
    replacements = np.empty(int(rate * len(tokens)) + num_rows + 1, tokens.dtype)
    bit_offsets = np.zeros(num_rows + 1, np.int64)
    replacement_offsets = np.zeros(num_rows + 1, np.int64)
    for row in range(num_rows):
        stream = open_stream(key, first_row + row)
        row_tokens, row_marks = tokens[offsets[row] : offsets[row + 1]], marks[offsets[row] : offsets[row + 1]]
        length = len(row_tokens)
        candidates = np.empty(length, np.int32)
        num_candidates = 0
        for position in range(length):
            candidates[num_candidates] = position
            num_candidates += not row_marks[position] & SPECIAL
        wanted = int(np.rint(rate * (length if count_specials else num_candidates)))
        num_targets = min(cap, max(1, wanted), num_candidates)

        # The first steps of a Fisher-Yates shuffle; `chosen` then holds each target's input id.
        chosen = np.full(length, -1, np.int32)
        for i in range(num_targets):
            j = i + below(stream, num_candidates - i)
            position, candidates[j] = candidates[j], candidates[i]
            bits[bit_offsets[row] + (position >> 3)] |= 1 << (position & 7)
            fate = uniform(stream)
            chosen[position] = (
                mask_id if fate < 0.8 else row_tokens[position] if fate < 0.9 else below(stream, vocab_size)
            )

        end = replacement_offsets[row]
        for position in range(length):
            replacements[end] = chosen[position]  # Overwritten unless it is a target, which saves a branch.
            end += chosen[position] >= 0
        replacement_offsets[row + 1] = end
        bit_offsets[row + 1] = bit_offsets[row] + (length + 7) // 8
    return bits[: bit_offsets[-1]], bit_offsets, replacements[: replacement_offsets[-1]], replacement_offsets
