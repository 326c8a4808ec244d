"""One attention function, which takes a description of who sees whom and picks the kernel that can serve it.

T = tokens, A = heads, D = head width, R = rows, S = longest row.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from training.data.batch import Batch


class Visibility:
    """Tokens see their own sequence. What the kernels need of that is worked out once, for all layers."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.shape = len(batch.row_offsets) - 1, batch.longest_row
        self._masks: dict[tuple[int | None, torch.dtype], Tensor] = {}

    @cached_property
    def slots(self) -> Tensor | None:
        """[T] places in the padded [R * S] grid; None if every row is full."""
        (rows, longest), offsets, tokens = self.shape, self.batch.row_offsets, len(self.batch.input_ids)
        if rows * longest == tokens:
            return None
        shift = torch.arange(rows, device=offsets.device) * longest - offsets[:-1]
        return torch.arange(tokens, device=offsets.device) + shift.repeat_interleave(offsets.diff(), output_size=tokens)

    def pad(self, values: Tensor) -> Tensor:
        """[T, ...] to [R, S, ...], with zeros after each row."""
        if self.slots is not None:
            grid = values.new_zeros(self.shape[0] * self.shape[1], *values.shape[1:])
            values = grid.index_copy_(0, self.slots, values)
        return values.unflatten(0, self.shape)

    def unpad(self, grid: Tensor) -> Tensor:
        values = grid.flatten(0, 1)
        return values if self.slots is None else values.index_select(0, self.slots)

    def mask(self, reach: int | None, dtype: torch.dtype) -> Tensor | None:
        """Additive, and broadcast to [R, A, S, S]; None if nothing is hidden."""
        rows, longest = self.shape
        reach = reach if reach is not None and reach < longest - 1 else None
        packed = len(self.batch.sequence_offsets) - 1 > rows
        if reach is None and not packed and self.slots is None:
            return None
        if (reach, dtype) not in self._masks:
            sequence = self.pad((self.batch.positions == 0).cumsum(0))  # [R, S]; padding is sequence 0.
            visible = sequence[:, None, :] > 0
            if packed or reach is not None:
                # Padding sees padding, so no row of the softmax is empty.
                visible = sequence[:, None, :] == sequence[:, :, None]
            if reach is not None:
                visible = visible.tril(reach).triu(-reach)
            self._masks[reach, dtype] = torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]
        return self._masks[reach, dtype]


def choose_kernel(device: torch.device, dtype: torch.dtype, head_width: int, dropout: float) -> str:
    flash = device.type == "cuda" and dtype != torch.float32 and head_width % 8 == 0 and head_width <= 128
    return "varlen_flash" if flash and not dropout and torch.cuda.get_device_capability(device)[0] >= 8 else "sdpa"


def attend(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, reach: int | None, dropout: float
) -> Tensor:
    """All tensors are [T, A, D]. With `reach`, a token sees only that many tokens to each side."""
    if choose_kernel(query.device, query.dtype, query.shape[-1], dropout) == "varlen_flash":
        return attend_varlen(query, key, value, visibility, reach)
    query, key, value = (visibility.pad(part).transpose(1, 2) for part in (query, key, value))  # [R, A, S, D]
    mixed = F.scaled_dot_product_attention(query, key, value, visibility.mask(reach, query.dtype), dropout)
    return visibility.unpad(mixed.transpose(1, 2))


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, reach: int | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # Takes seconds, as it brings in the compiler.

    offsets, longest = visibility.batch.sequence_offsets, visibility.batch.longest_row
    window = (-1, -1) if reach is None else (reach, reach)
    mixed = varlen_attn(query, key, value, offsets, offsets, longest, longest, window_size=window)
    assert isinstance(mixed, Tensor)
    return mixed
