"""Positions that are computed and not learned."""

import torch
from torch import Tensor

from training.layers.precision import widened


def _angles(positions: Tensor, width: int, base: float) -> Tensor:
    """[T] to [T, width / 2]."""
    exponents = torch.arange(0, width, 2, dtype=torch.float32, device=positions.device) / width
    return positions[:, None] * (1.0 / base**exponents)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[T] to [T, width]: all the sines, then all the cosines."""
    angles = _angles(positions, width, 10_000.0)
    return torch.cat([angles.sin(), angles.cos()], -1)


def rotation(positions: Tensor, head_width: int, base: float) -> Tensor:
    """[T] to what `rotate` takes, [T, 2, D / 2]: the cosines and the sines."""
    angles = _angles(positions, head_width, base)
    return torch.stack([angles.cos(), angles.sin()], 1)


def rotate(states: Tensor, rotation: Tensor) -> Tensor:
    """Rotary positions for [T, A, D], in fp32. Each feature is paired with the one half a head further on."""
    (first, second), (cos, sin) = widened(states).chunk(2, -1), rotation[:, None].unbind(2)
    halves = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    return torch.cat([half.to(states.dtype) for half in halves], -1)
