"""Positions that are computed and not learned."""

import torch
from torch import Tensor


def _angles(positions: Tensor, width: int, base: float) -> Tensor:
    """[T] to [T, width / 2]."""
    exponents = torch.arange(0, width, 2, dtype=torch.float32, device=positions.device) / width
    return positions[:, None] * (1.0 / base**exponents)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[T] to [T, width]: all the sines, then all the cosines."""
    angles = _angles(positions, width, 10_000.0)
    return torch.cat([angles.sin(), angles.cos()], -1)


class Rotation:
    """Rotary positions, pairing each feature with the one half a head further on."""

    def __init__(self, positions: Tensor, head_width: int, base: float) -> None:
        angles = _angles(positions, head_width, base)[:, None]  # [T, 1, D / 2]
        cos, sin = angles.cos(), angles.sin()
        self._cos, self._sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def __call__(self, states: Tensor) -> Tensor:
        """[T, A, D], rotated in fp32."""
        swapped = states.roll(states.shape[-1] // 2, -1)
        return torch.addcmul(states * self._cos, swapped, self._sin).to(states.dtype)
