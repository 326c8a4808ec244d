"""Filling in the examples of fine-tuning, which pipeline/tasks/examples.py cuts."""

import math
from dataclasses import replace

import numpy as np

from pipeline.config.objectives import BaseObjective, FragmentObjective, NextTokenObjective, UnifiedObjective
from pipeline.config.recurrent import BidirectionalObjective
from pipeline.config.schema import Config
from pipeline.ragged import Columns
from pipeline.rng import derive_key, permutation
from pipeline.samplers.base import Filler, Plan
from pipeline.samplers.example import Example
from pipeline.samplers.layout import Rows
from pipeline.samplers.unified import levels_of
from pipeline.shards.dataset import Dataset
from pipeline.shards.marks import MASKED, SEQUENCE
from pipeline.tokenizer.base import Tokenizer

_CLOZE_RATE = 0.7  # UniLM's, for the target of a fine-tuning


class TaskFiller(Filler[BaseObjective]):
    def __init__(self, config: Config, tokenizer: Tokenizer, dataset: Dataset) -> None:
        super().__init__(config, tokenizer, dataset)
        self._tasks = config.tasks

    def corrupt(self, rows: Rows, pass_number: int, shard: str, first_row: int = 0) -> Columns:
        return {"draw": np.array([self.key("cloze", pass_number, shard)])}

    def fill(self, row: Rows, plan: Plan) -> Example:
        tokens, mask_id, answers = row.tokens, self.tokenizer.specials.mask, plan["answers"]
        positions = plan["positions"].astype(np.int64)
        example = Example(tokens, tokens, row.marks, row.segments, positions, answers.astype(np.int64))
        example = replace(example, target_values=answers, task=int(plan["task"]))
        if isinstance(self.objective, BidirectionalObjective):
            example = replace(example, extras=self.spellings(row))
        is_causal = isinstance(self.objective, NextTokenObjective)
        if self._tasks[example.task].task != "seq2seq":
            if is_causal:  # The last token of each sequence becomes GPT's `extract`.
                tokens[np.flatnonzero(row.marks & SEQUENCE) - 1] = mask_id
            return example
        inputs = tokens.copy()
        if isinstance(self.objective, UnifiedObjective):
            order = permutation(derive_key(int(plan.get("draw", 0)), *plan["ranges"][:, 0].tolist()), len(positions))
            positions = np.sort(positions[order[: math.ceil(_CLOZE_RATE * len(positions))]])
            inputs[positions] = mask_id
            example = replace(example, levels=levels_of(row.segments))
        elif isinstance(self.objective, FragmentObjective):
            # The target is a sequence of its own, which only gives the decoder its positions.
            inputs[positions] = mask_id
            row.marks[positions[0] - 1 :] |= MASKED
            example = replace(example, decoder_ids=tokens[positions - 1])
        targets = tokens[positions + is_causal]
        return replace(example, input_ids=inputs, target_positions=positions, target_ids=targets, target_values=None)

    @property
    def repeats_corruption(self) -> bool:
        return not isinstance(self.objective, UnifiedObjective)
