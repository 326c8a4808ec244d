"""Cross-entropy over a vocabulary, a chunk of rows at a time. M = targets, H = width, V = vocabulary.

The gradient is made during the forward pass, while a chunk's logits are at hand, so [M, V] is never held.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from training.layers.linear import with_usual_rows

_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**26}
_CACHED_LOGITS = 2**19  # So many stay in a core's cache through the passes of a softmax.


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


def _score_rows(
    logits: Tensor, wanted: Tensor, exact: torch.dtype, with_gradient: bool, by_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's loss and hit. With the gradient, `logits` [m, V] become that, and their sum is added to `by_bias`."""
    answers, tops, likeliest = logits.gather(1, wanted)[:, 0].to(exact), [], []
    size = _CACHED_LOGITS * torch.get_num_threads() // logits.shape[1] if logits.is_cpu else len(logits)
    for part, targets in zip(logits.split(max(1, size)), wanted.split(max(1, size)), strict=True):
        values = part.to(exact)
        tops.append(values.amax(1))
        likeliest.append(torch.softmax(values, 1, out=values).amax(1))
        if with_gradient:
            part.copy_(values.scatter_(1, targets, values.gather(1, targets) - 1))
        if by_bias is not None:
            by_bias += values.sum(0)
    margins = torch.cat(tops) - answers
    # By way of the likeliest token, whose probability cannot underflow as the target's can.
    return margins - torch.cat(likeliest).log(), margins == 0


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
        exact = weight.dtype
        total, hits = weight.new_zeros(()), torch.empty_like(targets, dtype=torch.bool)
        by_state, by_weight = torch.empty_like(states), None
        by_bias = torch.zeros_like(bias) if with_gradient and bias is not None else None
        states, weight, bias = states.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        # Equal chunks, as a short last one would stream the whole weight for a few rows.
        num_chunks = max(
            1, round(len(targets) / max(256, _CHUNK_LOGITS["cpu" if states.is_cpu else "cuda"] // len(weight)))
        )
        size = max(1, -(-len(targets) // num_chunks))
        for rows in (slice(start, start + size) for start in range(0, max(1, len(targets)), size)):
            chunk, wanted = with_usual_rows(states[rows]), targets[rows, None]
            logits = F.linear(chunk, weight, bias)
            losses, hits[rows] = _score_rows(logits[: len(wanted)], wanted, exact, with_gradient, by_bias)
            total += losses.sum()
            if with_gradient:
                by_state[rows] = (logits @ weight)[: len(wanted)]
                if by_weight is None:
                    by_weight = (logits.T @ chunk).to(exact)
                elif dtype == exact:
                    by_weight.addmm_(logits.T, chunk)
                else:
                    by_weight += logits.T @ chunk
        gradients = [one for one in (by_state, by_weight, by_bias) if one is not None]
        ctx.gradients = gradients
        ctx.mark_non_differentiable(hits)
        return total, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Taken out of `ctx`: scaling in place spares a copy of [V, H], and must not happen twice.
        gradients = [gradient.mul_(scale) for gradient in ctx.__dict__.pop("gradients")]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
