"""Dropout that is cheap on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 2**16
_draw_from = getattr(torch.ops.aten.random, "from")  # `random_`, which the compiler cannot trace, out of place


def dropout(states: Tensor, rate: float, training: bool) -> Tensor:
    if not (training and rate and states.device.type == "cpu"):
        return F.dropout(states, rate, training)
    # torch spends a whole serial draw on each element. One 64-bit draw serves four, with the rate rounded to 1/65,536.
    draws = _draw_from(torch.empty((states.numel() + 3) // 4, dtype=torch.int64), -(2**63), None)
    dropped_levels = min(round(rate * _LEVELS), _LEVELS - 1)
    # Booleans, and products of two types, would take slower paths.
    kept = draws.view(torch.int16)[: states.numel()].view(states.shape).ge_(dropped_levels - _LEVELS // 2)
    return (states * kept.to(states.dtype)).mul_(_LEVELS / (_LEVELS - dropped_levels))
