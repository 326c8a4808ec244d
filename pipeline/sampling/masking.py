"""Ways to choose the targets of masked examples.

Each takes examples laid end to end. All but `pick_tokens` return for every token its input id if it is a target, or
else -1. A target is masked (80%), replaced by a token drawn from `pool` (10%), or kept. An example draws by its entry
in `numbers`. The busiest loops have unsigned indices, which numba need not test for their sign.
"""

import numpy as np
from numba import njit

from pipeline.rng import below, draw_next, open_stream, uniform, weighted
from pipeline.shards.marks import SPECIAL, WORD


@njit(cache=True, inline="always")
def disguise(stream: np.ndarray, fate: float, token: int, mask_id: int, pool: np.ndarray) -> int:
    """Returns a target's input id by the 80/10/10 split, where `fate` is a uniform draw."""
    if fate >= 0.9:
        return int(np.int64(pool[below(stream, len(pool))]))
    return mask_id + (fate >= 0.8) * (int(np.int64(token)) - mask_id)  # As a product, which saves a branch.


@njit(cache=True)
def _find(marks: np.ndarray, start: int, end: int, required: int) -> np.ndarray:
    """The text's tokens in `marks[start:end]` that have the `required` marks."""
    found, count = np.empty(end - start, np.int64), np.uint64(0)
    for position in range(np.uint64(start), np.uint64(end)):
        found[count] = position  # Overwritten unless it counts, which saves a branch.
        count += np.uint64(marks[position] & (SPECIAL | required) == required)
    return found[:count]


@njit(cache=True, nogil=True)
def pick_tokens(
    tokens: np.ndarray,
    marks: np.ndarray,
    offsets: np.ndarray,
    mask_id: int,
    pool: np.ndarray,
    key: int,
    numbers: np.ndarray,
    budgets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Masks each example's budget of tokens, chosen uniformly. Returns their positions in it, and their input ids."""
    positions, shown = np.empty(budgets.sum(), np.uint32), np.empty(budgets.sum(), tokens.dtype)
    count = np.uint64(0)
    for row, budget in enumerate(budgets):
        stream, first = open_stream(key, numbers[row]), offsets[row]
        candidates = _find(marks, first, offsets[row + 1], 0)
        for done in range(budget):
            position = draw_next(stream, candidates, done)
            positions[count] = position - first
            shown[count] = disguise(stream, uniform(stream), tokens[np.uint64(position)], mask_id, pool)
            count += np.uint64(1)
    return positions, shown


@njit(cache=True, nogil=True)
def choose_words(
    tokens: np.ndarray,
    marks: np.ndarray,
    offsets: np.ndarray,
    mask_id: int,
    pool: np.ndarray,
    key: int,
    numbers: np.ndarray,
    budgets: np.ndarray,
) -> np.ndarray:
    """Masks whole words in random order, passing over any that would exceed the budget."""
    shown = np.full(len(tokens), -1, np.int32)
    for row, left in enumerate(budgets):
        stream = open_stream(key, numbers[row])
        words = _find(marks, offsets[row], offsets[row + 1], WORD)
        for done in range(len(words)):
            start = draw_next(stream, words, done)
            end = start + 1
            while end < offsets[row + 1] and not marks[end] & WORD:
                end += 1
            if end - start <= left:
                left -= end - start
                for position in range(start, end):
                    shown[position] = disguise(stream, uniform(stream), tokens[position], mask_id, pool)
            if not left:
                break
    return shown


def span_length_weights(stop: float, longest: int) -> np.ndarray:
    """Returns the cumulative weights of spans of 1 to `longest` words: geometric, renormalised and not clamped."""
    return np.cumsum((1 - stop) ** np.arange(longest))


@njit(cache=True, nogil=True)
def choose_spans(
    tokens: np.ndarray,
    marks: np.ndarray,
    offsets: np.ndarray,
    mask_id: int,
    pool: np.ndarray,
    key: int,
    numbers: np.ndarray,
    budgets: np.ndarray,
    length_weights: np.ndarray,
) -> np.ndarray:
    """Masks runs of words up to exactly the budget. Runs that touch are one span, whose tokens share a fate."""
    shown = np.full(len(tokens), -1, np.int32)
    for row, left in enumerate(budgets):
        stream = open_stream(key, numbers[row])
        first, end = offsets[row], offsets[row + 1]
        while left:
            words = 1 + weighted(stream, length_weights)
            position = first + below(stream, end - first)
            if shown[position] >= 0 or marks[position] & SPECIAL:
                continue
            while not marks[position] & WORD:
                position -= 1
            while left and position < end and not marks[position] & SPECIAL:
                words -= marks[position] & WORD != 0
                if words < 0:
                    break
                left -= shown[position] < 0
                shown[position] = 0
                position += 1
        fate = 0.0
        for position in range(first, end):
            if shown[position] >= 0:
                fate = fate if position > first and shown[position - 1] >= 0 else uniform(stream)
                shown[position] = disguise(stream, fate, tokens[position], mask_id, pool)
    return shown


@njit(cache=True, nogil=True)
def choose_ngrams(
    tokens: np.ndarray,
    marks: np.ndarray,
    offsets: np.ndarray,
    mask_id: int,
    pool: np.ndarray,
    key: int,
    numbers: np.ndarray,
    budgets: np.ndarray,
) -> np.ndarray:
    """Masks one token (80%) or two or three at a time. What exceeds the budget is dropped at random."""
    shown = np.full(len(tokens), -1, np.int32)
    for row, budget in enumerate(budgets):
        stream = open_stream(key, numbers[row])
        candidates = _find(marks, offsets[row], offsets[row + 1], 0)
        picked, count, done = np.empty(budget + 2, np.int64), 0, 0
        while count < budget:
            start = draw_next(stream, candidates, done)
            done += 1
            if shown[start] >= 0:
                continue
            for position in range(start, start + (1 if uniform(stream) < 0.8 else 2 + below(stream, 2))):
                if position == offsets[row + 1] or marks[position] & SPECIAL:
                    break
                if shown[position] < 0:
                    shown[position], picked[count] = 0, position
                    count += 1
        for done in range(count):
            position = draw_next(stream, picked[:count], done)
            kept = done < budget
            shown[position] = disguise(stream, uniform(stream), tokens[position], mask_id, pool) if kept else -1
    return shown


@njit(cache=True, nogil=True)
def choose_units(
    tokens: np.ndarray,
    marks: np.ndarray,
    offsets: np.ndarray,
    mask_id: int,
    pool: np.ndarray,
    key: int,
    numbers: np.ndarray,
    rate: float,
    inside: int,
) -> np.ndarray:
    """Masks each unit independently: a word, or the words that the mark `inside` joins, or with no mark a token."""
    shown = np.full(len(tokens), -1, np.int32)
    for row in range(len(offsets) - 1):
        stream = open_stream(key, numbers[row])
        selected = False
        for position in range(offsets[row], offsets[row + 1]):
            if marks[position] & SPECIAL:
                continue
            if not inside or marks[position] & (WORD | inside) == WORD:
                selected = uniform(stream) < rate
            if selected:
                shown[position] = disguise(stream, uniform(stream), tokens[position], mask_id, pool)
    return shown
