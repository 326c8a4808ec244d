"""A `CoupledModel`'s loss over all micro-batches and processes, by gradient caching (Gao et al., 2021).

All vectors are computed first. The loss's gradient for them is small enough to keep, and each micro-batch then runs
again to take its part of that gradient back to the weights. So only one micro-batch's activations are ever held.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from training.data.batch import Batch
from training.distributed.processes import side_group
from training.distributed.reduction import weighted_loss
from training.layers.cross_entropy import Score
from training.models.coupled_model import CoupledModel


def cached_losses(
    model: CoupledModel, batches: dict[int, Batch], encode: Callable[[int], Tensor], counts: dict[str, int]
) -> Iterator[tuple[Tensor, dict[str, Score]]]:
    """Yields for each micro-batch a scalar whose gradient is its part of the global loss's, and its scores.

    `encode` gives a micro-batch's vectors by its index, and draws the same dropout each time. All processes call this.
    """
    first, *others = batches
    with torch.no_grad():
        later = list(map(encode, others))
    kept = encode(first)  # It runs last, so that its activations can stay and it need not run again.
    vectors, tags, parts = _gather([kept.detach(), *later], list(map(model.tags, batches.values())))
    gradient, scores = torch.zeros_like(vectors.requires_grad_()), []
    for own in parts:
        scores.append(model.compare(vectors, tags, own))
        gradient += torch.autograd.grad(weighted_loss(scores[-1], counts), vectors)[0]
    dist.all_reduce(gradient)
    for index, own, found in zip(batches, parts, scores, strict=True):
        yield ((kept if index == first else encode(index)) * gradient[own]).sum(), found


def compare_across_processes(
    model: CoupledModel, vectors: Sequence[Tensor], tags: Sequence[Tensor]
) -> list[dict[str, Score]]:
    """Returns the scores of each of this process's batches, among the vectors of all processes' batches."""
    all_vectors, all_tags, parts = _gather(vectors, tags)
    return [model.compare(all_vectors, all_tags, own) for own in parts]


def _gather(vectors: Sequence[Tensor], tags: Sequence[Tensor]) -> tuple[Tensor, Tensor, list[slice]]:
    """All processes' vectors and tags, and where each of this process's batches lies among them.

    The tags go through the host, so that the shapes are known without waiting for the device.
    """
    by_process: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_process, torch.cat(list(tags)).numpy(), side_group("counts"))
    bounds = list(accumulate(map(len, tags), initial=sum(map(len, by_process[: dist.get_rank()]))))
    gathered = vectors[0].new_zeros(sum(map(len, by_process)), vectors[0].shape[1])
    gathered[bounds[0] : bounds[-1]] = torch.cat(list(vectors))
    dist.all_reduce(gathered)
    return gathered, torch.from_numpy(np.concatenate(by_process)), [slice(*both) for both in pairwise(bounds)]
