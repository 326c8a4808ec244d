"""Products over tokens, in few enough shapes that a CPU can keep their kernels. n = rows."""

import torch
from torch import Tensor, nn

_SIGNIFICANT_BITS = 5  # 16 sizes in each doubling, and 2% more rows on average, which FLOP counts include.


def with_usual_rows(states: Tensor) -> Tensor:
    """[n, H], followed by a few rows of zeros where that saves time.

    In bf16, oneDNN compiles a kernel for each shape and keeps 1,024. A batch without padding has its own number of
    tokens, so every step would compile them all again.
    """
    if not states.is_cpu or states.dtype != torch.bfloat16 or torch.compiler.is_compiling():
        return states
    missing = -len(states) % 2 ** max(0, len(states).bit_length() - _SIGNIFICANT_BITS)
    return torch.cat([states, states.new_zeros(missing, *states.shape[1:])]) if missing else states


class TokenLinear(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        if not (states.is_cpu and torch.is_autocast_enabled("cpu") and states.ndim == 2):
            return super().forward(states)
        padded = with_usual_rows(states.to(torch.get_autocast_dtype("cpu")))
        return super().forward(padded)[: len(states)]
