"""Who sees whom. T = tokens, R = rows, S = longest row, K = keys: earlier ones and then a row's own."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from training.data.batch import Batch


class Grid:
    """Moves values between rows laid end to end and rows padded to one length."""

    def __init__(self, offsets: Tensor, longest: int, total: int) -> None:
        self._offsets, self._total = offsets, total
        self.shape = len(offsets) - 1, max(1, longest)
        self.is_full = self.shape[0] * self.shape[1] == total

    @classmethod
    def of_tokens(cls, batch: Batch) -> "Grid":
        return cls(batch.row_offsets, batch.longest_row, len(batch.input_ids))

    @classmethod
    def of_targets(cls, batch: Batch) -> "Grid":
        return cls(batch.target_offsets, batch.most_targets, len(batch.target_indices))

    @cached_property
    def _slots(self) -> Tensor:
        """[T] places in the padded [R * S] grid."""
        (rows, longest), offsets, total = self.shape, self._offsets, self._total
        shift = torch.arange(rows, device=offsets.device) * longest - offsets[:-1]
        return torch.arange(total, device=offsets.device) + shift.repeat_interleave(offsets.diff(), output_size=total)

    def pad(self, values: Tensor) -> Tensor:
        """[T, ...] to [R, S, ...], with zeros after each row."""
        if not self.is_full:
            grid = values.new_zeros(self.shape[0] * self.shape[1], *values.shape[1:])
            values = grid.index_copy_(0, self._slots, values)
        return values.unflatten(0, self.shape)

    def unpad(self, grid: Tensor) -> Tensor:
        values = grid.flatten(0, 1)
        return values if self.is_full else values.index_select(0, self._slots)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """[R, Q, K] booleans to the [R, 1, Q, K] that is added to the scores."""
    return torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]


class Visibility:
    """A token sees its own sequence, as far as `causal` and the batch's levels allow, and `past` earlier keys.

    What the kernels need of that is worked out once, for all layers.
    """

    def __init__(self, batch: Batch, causal: bool = False, past: int = 0) -> None:
        self.batch, self.causal, self.past = batch, causal, past
        self.grid = Grid.of_tokens(batch)
        self._packed = len(batch.sequence_offsets) > len(batch.row_offsets)
        self._masks: dict[tuple[int | None, torch.dtype], Tensor] = {}

    @property
    def is_plain(self) -> bool:
        """Whether the sequences' bounds and `causal` say all."""
        return self.batch.levels is None and not self.past

    @cached_property
    def ahead(self) -> Tensor:
        """[S, K]: how far each key lies ahead of each query."""
        places = torch.arange(-self.past, self.grid.shape[1], device=self.batch.input_ids.device)
        return places - places[self.past :, None]

    def mask(self, reach: int | None, dtype: torch.dtype) -> Tensor | None:
        """Additive, and broadcast to [R, A, S, K]; None if nothing is hidden but what `causal` hides."""
        reach = reach if reach is not None and reach < self.past + self.grid.shape[1] - 1 else None
        # Padding comes last, so a causal query never sees it.
        if reach is None and self.is_plain and not self._packed and (self.grid.is_full or self.causal):
            return None
        if (reach, dtype) not in self._masks:
            self._masks[reach, dtype] = additive(self.visible(reach), dtype)
        return self._masks[reach, dtype]

    def visible(self, reach: int | None) -> Tensor:
        """Broadcast to [R, S, K]. With `reach`, a token sees only that many tokens to each side."""
        batch = self.batch
        indices = torch.arange(len(batch.input_ids), device=batch.input_ids.device)
        sequence = self.grid.pad(torch.bucketize(indices, batch.sequence_offsets, right=True))  # Padding is 0.
        visible = sequence[:, None, :] > 0
        if self._packed or reach is not None or batch.levels is not None:
            # Padding sees padding, so no row of the softmax is empty.
            visible = sequence[:, None, :] == sequence[:, :, None]
        if batch.levels is not None:
            levels = self.grid.pad(batch.levels)
            visible = visible & (levels[:, None, :] <= levels[:, :, None])
        visible = F.pad(visible, (self.past, 0), value=True)
        if self.causal:
            visible = visible & (self.ahead <= 0)
        return visible if reach is None else visible & (self.ahead.abs() <= reach)
