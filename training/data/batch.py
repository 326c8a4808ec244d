"""Examples laid end to end, with no padding. T = tokens, M = targets, R = rows, N = sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pipeline.marks import SEQUENCE
from pipeline.ragged import offsets_of
from pipeline.shards.reader import Example


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor  # [T]
    segment_ids: Tensor  # [T]
    positions: Tensor  # [T] within the token's sequence
    row_offsets: Tensor  # [R + 1]
    sequence_offsets: Tensor  # [N + 1] int32. A packed row has several sequences.
    longest_row: int
    target_indices: Tensor  # [M] into T
    target_ids: Tensor  # [M]
    labels: dict[str, Tensor]  # [R] each

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        lengths = [len(example.tokens) for example in examples]
        row_offsets = offsets_of(lengths)

        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(example, name) for example in examples], dtype=np.int64)

        sequence_offsets = np.append(np.flatnonzero(joined("marks") & SEQUENCE), row_offsets[-1])
        positions = np.arange(row_offsets[-1]) - np.repeat(sequence_offsets[:-1], np.diff(sequence_offsets))
        targets = np.concatenate([e.target_positions + start for e, start in zip(examples, row_offsets, strict=False)])
        return cls(
            input_ids=torch.from_numpy(joined("input_ids")),
            segment_ids=torch.from_numpy(joined("segment_ids")),
            positions=torch.from_numpy(positions),
            row_offsets=torch.from_numpy(row_offsets),
            sequence_offsets=torch.from_numpy(sequence_offsets.astype(np.int32)),
            longest_row=max(lengths),
            target_indices=torch.from_numpy(targets),
            target_ids=torch.from_numpy(joined("tokens")[targets]),
            labels={name: torch.tensor([example.labels[name] for example in examples]) for name in examples[0].labels},
        )

    def to(self, device: torch.device) -> Self:
        if device.type == "cpu":
            return self

        def move(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {name: move(value) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, labels={name: move(value) for name, value in self.labels.items()}, **moved)
