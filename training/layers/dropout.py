"""Dropout that is cheap on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 2**16

# An operator of its own, as the compiler cannot trace `random_`.
_DRAW = "maskwright::random_bits"
torch.library.define(_DRAW, "(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
torch.library.impl(_DRAW, "cpu", lambda like: torch.empty_like(like).random_(-(2**63), None))
torch.library.register_fake(_DRAW, lambda like: torch.empty_like(like))


def dropout(states: Tensor, rate: float, training: bool) -> Tensor:
    if not (training and rate and states.device.type == "cpu"):
        return F.dropout(states, rate, training)
    # torch spends a whole serial draw on each element. One 64-bit draw serves four, with the rate rounded to 1/65,536.
    draws = torch.ops.maskwright.random_bits(torch.empty((states.numel() + 3) // 4, dtype=torch.int64))
    dropped_levels = min(round(rate * _LEVELS), _LEVELS - 1)
    # Booleans, and products of two types, would take slower paths.
    kept = draws.view(torch.int16)[: states.numel()].view(states.shape).ge_(dropped_levels - _LEVELS // 2)
    return (states * kept.to(states.dtype)).mul_(_LEVELS / (_LEVELS - dropped_levels))
