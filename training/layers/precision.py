"""The precision of activations under autocast."""

import torch
from torch import Tensor


def matmul_dtype(values: Tensor) -> torch.dtype:
    """The precision in which a matmul takes `values`."""
    device = "cuda" if values.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else values.dtype


def as_residual_stream(states: Tensor) -> Tensor:
    """In bf16 where the matmuls are. fp16 has too small a range for a sum over all layers, which then stays fp32."""
    return states.bfloat16() if matmul_dtype(states) == torch.bfloat16 else widened(states)


def widened(values: Tensor) -> Tensor:
    """In at least fp32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
