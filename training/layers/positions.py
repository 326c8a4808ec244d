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


def rotation(positions: Tensor, head_width: int, base: float) -> Tensor:
    """[T] to what `rotate` takes, [T, 2, D / 2]: the cosines and the sines."""
    angles = _angles(positions, head_width, base)
    return torch.stack([angles.cos(), angles.sin()], 1)


def rotate(states: Tensor, rotation: Tensor) -> Tensor:
    """Rotary positions for [T, A, D], in fp32. Each feature is paired with the one half a head further on."""
    halves, (cos, sin) = states.unflatten(2, (2, -1)), rotation[:, None, :, None].unbind(2)
    signs = torch.arange(-1, 2, 2, device=states.device)[:, None]
    return torch.addcmul(halves * cos, halves.flip(2), sin * signs).flatten(2).to(states.dtype)
