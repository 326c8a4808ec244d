"""What all masked methods share: how many targets an example has, and which way they are chosen."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar, TypeVar

import numpy as np
from numba import njit

from pipeline.config.objectives import MaskedObjective
from pipeline.ragged import Columns, Ragged, offsets_of
from pipeline.rng import open_stream, uniform
from pipeline.sampling import masking
from pipeline.sampling.base import Plan, Sampler, for_many_rows
from pipeline.sampling.example import Example
from pipeline.sampling.layout import CLS_BEFORE, SEP_AFTER, Rows
from pipeline.sampling.targets import pack_chosen, pack_picked, positions_of
from pipeline.shards.marks import IN_ENTITY, IN_PHRASE, SPECIAL

Settings = TypeVar("Settings", bound=MaskedObjective)

# How the mask rate times an example's length becomes a whole number. BERT alone counts the special tokens.
NEAREST, NEAREST_WITH_SPECIALS, UP, AT_RANDOM = range(4)
# Tokens further into a span get no boundary loss.
BOUNDARY_REACH = 15

_UNIT_MARKS = {"basic": 0, "phrase": IN_PHRASE, "entity": IN_ENTITY}
_BY_BUDGET = {"word": masking.choose_words, "ngram": masking.choose_ngrams}


class MaskedSampler(Sampler[Settings]):
    """The base of the samplers for masked language modelling. It masks the sequences that a subclass cuts."""

    FIRST_RANGE = CLS_BEFORE
    EVERY_RANGE = SEP_AFTER
    ROUNDING: ClassVar[int] = NEAREST
    DRAWS_SPECIALS: ClassVar[bool] = True  # Whether a random replacement may be a special token.

    @for_many_rows
    def corrupt(self, rows: Rows, pass_number: int, shard: str, first_row: int = 0) -> Columns:
        """Returns `target_bits`, a bit for each token, and `replacements`, the input id of each target in order."""
        bits, replacements = self._draw_targets(rows, self.key("corrupt", pass_number, shard), rows.numbers(first_row))
        return {"target_bits": bits, "replacements": replacements}

    def _draw_targets(self, rows: Rows, key: int, numbers: np.ndarray) -> tuple[Ragged, Ragged]:
        objective, unit = self.objective, self.objective.masking
        # A token of the shard is a draw by corpus frequency.
        pool = rows.store.tokens.values if unit == "span" else self._vocabulary
        shared = rows.tokens, rows.marks, rows.offsets, self.tokenizer.specials.mask, pool, key, numbers
        if not objective.masks:
            shown = np.full(len(rows.tokens), -1, np.int32)
        elif unit in _UNIT_MARKS:
            shown = masking.choose_units(*shared, objective.mask_rate, _UNIT_MARKS[unit])
        else:
            cap = objective.max_predictions or self.seq_len
            budgets = _budgets(rows.marks, rows.offsets, objective.mask_rate, self.ROUNDING, cap, key + 1, numbers)
            if unit == "token":
                positions, inputs = masking.pick_tokens(*shared, budgets)
                return pack_picked(Ragged(positions, offsets_of(budgets)), inputs, rows.offsets)
            if unit == "span":
                weights = masking.span_length_weights(objective.span_stop or 0.2, objective.span_words or 10)
                shown = masking.choose_spans(*shared, budgets, weights)
            else:
                shown = _BY_BUDGET[unit](*shared, budgets)
        return pack_chosen(shown, rows.offsets, rows.tokens.dtype)

    @cached_property
    def _vocabulary(self) -> np.ndarray:
        ids = np.arange(self.tokenizer.vocab_size, dtype=np.uint32)
        return ids if self.DRAWS_SPECIALS else np.delete(ids, self.tokenizer.specials.ids)

    @for_many_rows
    def fill(self, row: Rows, plan: Plan) -> Example:
        targets = positions_of(plan["target_bits"], row.offsets)
        input_ids = row.tokens.copy()
        input_ids[targets] = plan["replacements"]
        example = Example(row.tokens, input_ids, row.marks, row.segments, targets, row.tokens[targets])
        return replace(example, boundaries=_boundaries(example)) if self.objective.span_boundary else example

    @property
    def repeats_corruption(self) -> bool:
        return self.objective.static_masks


def _boundaries(example: Example) -> np.ndarray:
    """For the targets of spans that have text on both sides."""
    spans, targets = example.spans, example.target_positions
    start, end = spans.repeat(spans[:, 1] - spans[:, 0], axis=0).T
    enclosed = (example.marks[start - 1] | example.marks[end]) & SPECIAL == 0
    return np.column_stack([targets, start - 1, end])[enclosed & (targets - start < BOUNDARY_REACH)]


@njit(cache=True, nogil=True)
def _budgets(
    marks: np.ndarray, offsets: np.ndarray, rate: float, rounding: int, cap: int, key: int, numbers: np.ndarray
) -> np.ndarray:
    budgets = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(budgets)):
        text, row_marks = 0, marks[offsets[row] : offsets[row + 1]]
        for position in range(len(row_marks)):  # By index, which compiles to vector instructions.
            text += row_marks[position] & SPECIAL == 0
        if rounding == AT_RANDOM:
            wanted = np.floor(rate * text + uniform(open_stream(key, numbers[row])))
        elif rounding == UP:
            wanted = np.ceil(rate * text - 1e-9)
        else:
            wanted = max(1.0, np.rint(rate * (text if rounding == NEAREST else offsets[row + 1] - offsets[row])))
        budgets[row] = min(int(wanted), cap, text)
    return budgets
