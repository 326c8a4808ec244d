"""Rotary positions, pairing each feature with the one half a head further on."""

import torch
from torch import Tensor


class Rotation:
    def __init__(self, positions: Tensor, head_width: int, base: float) -> None:
        exponents = torch.arange(0, head_width, 2, dtype=torch.float32, device=positions.device) / head_width
        angles = positions[:, None, None] * (1.0 / base**exponents)  # [T, 1, D / 2]
        cos, sin = angles.cos(), angles.sin()
        self._cos, self._sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def __call__(self, states: Tensor) -> Tensor:
        """[T, A, D], rotated in fp32."""
        swapped = states.roll(states.shape[-1] // 2, -1)
        return torch.addcmul(states * self._cos, swapped, self._sin).to(states.dtype)
