"""From the tokens' states to a text embedding, as sentence-transformers computes it.

T = tokens, N = sequences, H = width, D = the embedding's dimensions.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config.embedding import EmbeddingConfig, Pooling
from training.data.batch import Batch


def text_embeddings(states: Tensor, batch: Batch, settings: EmbeddingConfig, skipped: Tensor | int = 0) -> Tensor:
    """Returns each sequence's embedding [N, D] in fp32: pooled, normalised and cut to `settings.dimensions`.

    `states` [T, H] are the last layer's. `skipped`, one number or [N], is how many tokens at the start of a sequence
    are left out, as `TextFramer.skipped` gives it. The result is differentiable, and nothing waits for the device.
    """
    states = states.float()
    owners = batch.sequence_of(torch.arange(len(states), device=states.device))
    is_kept = batch.positions >= (skipped[owners] if isinstance(skipped, Tensor) else skipped)
    vectors = torch.cat([_pooled(way, states, batch, owners, is_kept) for way in settings.pooling], 1)
    return (F.normalize(vectors) if settings.normalize else vectors)[:, : settings.dimensions]


def _pooled(way: Pooling, states: Tensor, batch: Batch, owners: Tensor, is_kept: Tensor) -> Tensor:
    """[N, H]. A sequence with no kept token gets zeros, or under `cls` its first state."""
    starts, ends = batch.sequence_offsets[:-1].long(), batch.sequence_offsets[1:].long()
    if way == "last":
        return states[ends - 1] * is_kept[ends - 1, None]
    if way == "cls":
        skipped = torch.zeros_like(starts).index_add(0, owners, (~is_kept).long())
        return states[starts + skipped % (ends - starts)]
    shape = len(starts), states.shape[1]
    if way == "max":
        kept, places = states.masked_fill(~is_kept[:, None], -math.inf), owners[:, None].expand_as(states)
        highest = states.new_full(shape, -math.inf).scatter_reduce(0, places, kept, "amax")
        return highest.masked_fill(highest.isneginf(), 0)
    weights = (is_kept * (batch.positions + 1) if way == "weighted_mean" else is_kept).float()[:, None]
    totals = states.new_zeros(len(starts), 1).index_add(0, owners, weights).clamp(min=1)
    return states.new_zeros(shape).index_add(0, owners, states * weights) / (totals.sqrt() if way == "sqrt" else totals)
