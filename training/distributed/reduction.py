"""Losses and accuracies, summed over micro-batches and processes and then divided by their global counts."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from training.data.batch import Batch
from training.distributed.processes import side_group
from training.layers.cross_entropy import Score
from training.models.base import Model

Sums = dict[str, Tensor]  # For each loss term, [2]: the loss and the hits.


def weighted_loss(scores: dict[str, Score], counts: dict[str, int]) -> Tensor:
    """Returns one micro-batch's share of the step's loss, given each term's global count."""
    first, *others = (score.loss / max(1, counts[name]) for name, score in scores.items())
    return sum(others, first)


def add_scores(sums: Sums, scores: dict[str, Score], weight: int = 1) -> None:
    """Adds one micro-batch's losses and hits to `sums`, in fp64."""
    for name, score in scores.items():
        sums[name] = sums.get(name, 0) + weight * torch.stack([score.loss.detach().double(), score.hits.sum().double()])


def with_z_loss(scores: dict[str, Score], counts: dict[str, int]) -> dict[str, Score]:
    """Returns the scores with any z-loss as a term of its own, and adds that term's count to `counts`."""
    for name, score in scores.items():
        if score.z_loss is not None:
            counts["z_loss"] = counts[name]
            return scores | {"z_loss": Score(score.z_loss, score.z_loss.new_full((1,), torch.nan))}
    return scores


def global_counts(model: Model, batches: Iterable[Batch], names: Iterable[str] = ()) -> dict[str, int]:
    """Returns how many predictions all processes make for the loss terms `names`, or for every term and the tokens.

    It works on the CPU, so that nothing waits for the device.
    """
    counts: Counter[str] = Counter()
    for batch in batches:
        counts.update(model.counts(batch), tokens=batch.num_own_tokens)
    names = list(names or counts)
    totals = torch.tensor([counts[name] for name in names])
    dist.all_reduce(totals, group=side_group("counts"))
    return dict(zip(names, totals.tolist(), strict=True))


def sum_over_processes(values: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Sums named tensors of one shape over all processes, in a single all-reduce."""
    totals = torch.stack(list(values.values())).to(device)
    dist.all_reduce(totals)
    return dict(zip(values, totals, strict=True))


def mean_metrics(sums: Sums, counts: dict[str, int]) -> dict[str, float]:
    """Returns the total loss, and each term's mean loss and accuracy. A term with nothing to predict is left out."""
    means = {name: (total / counts[name]).tolist() for name, total in sums.items() if counts[name]}
    losses = {name: loss for name, (loss, _) in means.items()}
    accuracies = {f"{name.removesuffix('loss')}accuracy": accuracy for name, (_, accuracy) in means.items()}
    accuracies = {name: accuracy for name, accuracy in accuracies.items() if not math.isnan(accuracy)}
    return {"loss": sum(losses.values(), 0.0), **losses, **accuracies}
