"""Cross-entropy over a vocabulary, a chunk of rows at a time. M = targets, H = width, V = vocabulary.

The gradient is made during the forward pass, while a chunk's logits are at hand, so [M, V] is never held.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**26}


class Score(NamedTuple):
    loss: Tensor  # summed over the predictions
    hits: Tensor  # [M]: whether nothing was thought likelier than the answer; NaN where that means nothing
    guesses: Tensor | None = None  # the likeliest answers, where the batch asks for them


def vocabulary_loss(states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Score:
    """The score of `states` [M, H] against `targets` [M], with logits from `weight` [V, H] and `bias` [V]."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return Score(*_ChunkedLoss.apply(states, weight, bias, targets, dtype, torch.is_grad_enabled()))


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        gradients = [torch.zeros_like(x) for x in (states, weight, bias) if with_gradient and x is not None]
        total, hits = weight.new_zeros(()), torch.empty_like(targets, dtype=torch.bool)
        exact = weight.dtype
        states, weight, bias = states.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        # Equal chunks, as a short last one would stream the whole weight for a few rows.
        num_chunks = max(1, round(len(targets) / max(256, _CHUNK_LOGITS[states.device.type] // len(weight))))
        size = max(1, -(-len(targets) // num_chunks))
        for start in range(0, len(targets), size):
            chunk, wanted = states[start : start + size], targets[start : start + size, None]
            logits = F.linear(chunk, weight, bias).to(exact)
            margin = logits.amax(1) - logits.gather(1, wanted)[:, 0]
            hits[start : start + size] = margin == 0
            probabilities = torch.softmax(logits, 1, out=logits)
            # By way of the likeliest token, whose probability cannot underflow as the target's can.
            total += (margin - probabilities.amax(1).log()).sum()
            if with_gradient:
                error = probabilities.scatter_(1, wanted, probabilities.gather(1, wanted) - 1)
                if bias is not None:
                    gradients[2] += error.sum(0)
                error = error.to(dtype)
                gradients[0][start : start + size] = error @ weight
                if dtype == exact:
                    gradients[1].addmm_(error.T, chunk)
                else:
                    gradients[1] += error.T @ chunk
        ctx.gradients = gradients
        ctx.mark_non_differentiable(hits)
        return total, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Taken out of `ctx`: scaling in place spares a copy of [V, H], and must not happen twice.
        gradients = [gradient.mul_(scale) for gradient in ctx.__dict__.pop("gradients")]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
