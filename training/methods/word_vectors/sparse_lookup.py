"""Reading many rows of a large table, and negative sampling. P = predictions, K = negatives, D = width, V = rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from training.methods.word_vectors import cpu_kernels
from training.torch_internals import is_in_dispatch_mode

_CHUNK_VALUES = {"cpu": 2**18, "cuda": 2**27}  # On a CPU, gathered rows should stay in the cache.


def bag_sums(table: Tensor, ids: Tensor, sizes: Tensor, weights: Tensor | None = None) -> Tensor:
    """Returns the sums [P, D] of the rows `ids`, times their `weights`, in consecutive bags of `sizes` [P]."""
    return _BagSums.apply(table, ids, sizes, weights)


def bag_means(table: Tensor, ids: Tensor, sizes: Tensor) -> Tensor:
    """Returns the means [P, D] of the bags. It weighs the rows, as dividing would take a pass over the sums."""
    shares = sizes.to(table.dtype).reciprocal()
    return bag_sums(table, ids, sizes, shares.repeat_interleave(sizes, output_size=len(ids)))


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """Looks up the rows `ids` of a table, with the fast gradient of `bag_sums`."""
    return bag_sums(table, ids, torch.ones_like(ids))


def contrast(states: Tensor, outputs: Tensor, targets: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the summed negative-sampling loss and its gradient for `states` [P, D]. Neither has a gradient.

    `outputs` is [V, D], `targets` [P] and `negatives` [P, K]. An id of -1 adds nothing, and a target of -1 no negative.
    """
    loss, pulls, _, _ = _contrast(states, outputs, targets, negatives)
    return loss, pulls


def sampling_loss(states: Tensor, outputs: Tensor, targets: Tensor, negatives: Tensor) -> Tensor:
    """Returns the loss of `contrast`, differentiable in `states` and `outputs`. It never holds [P, K, D]."""
    return _SamplingLoss.apply(states, outputs, targets, negatives)


def _suits_cpu_kernels(values: Tensor) -> bool:
    """They compute in fp32, and are hidden from a dispatch mode, such as those that count a step's FLOPs and bytes."""
    is_fp32 = values.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return values.is_cpu and is_fp32 and not is_in_dispatch_mode()


def _sums(table: Tensor, ids: Tensor, sizes: Tensor, weights: Tensor | None) -> Tensor:
    return F.embedding_bag(ids, table.detach(), sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=weights)


def _table_gradient(gradient: Tensor, ids: Tensor, sizes: Tensor, weights: Tensor | None, num_rows: int) -> Tensor:
    """It is itself a sum of bags, one for each row of the table."""
    if _suits_cpu_kernels(gradient):
        weights = gradient.new_ones(len(ids)) if weights is None else weights
        return cpu_kernels.table_gradient(gradient, ids, sizes, weights, num_rows)
    order = ids.int().argsort(stable=True)
    bags = torch.repeat_interleave(sizes, output_size=len(ids))[order]
    uses = ids.new_zeros(num_rows).scatter_add_(0, ids, torch.ones_like(ids))  # bincount would wait for a GPU.
    return _sums(gradient.contiguous(), bags, uses, None if weights is None else weights[order])


@torch.no_grad()
def _contrast(
    states: Tensor, outputs: Tensor, targets: Tensor, negatives: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Also returns the rows of `outputs` that were scored and the loss's slope for each score, [P, 1 + K] each."""
    ids = torch.cat([targets[:, None], negatives], 1)
    if _suits_cpu_kernels(states):
        logits, slopes, pulls = cpu_kernels.contrast(states, outputs, ids)
        return F.softplus(logits).sum(), pulls, ids.clamp_(min=0), slopes
    counts_in, ids = (ids >= 0) & (targets >= 0)[:, None], ids.clamp(min=0)
    most = min(states.numel(), _CHUNK_VALUES.get(states.device.type, 2**27))
    size = max(1, -(-most // (ids.shape[1] * states.shape[1])))
    chunks = zip(states[:, None].split(size), ids.split(size), strict=True)
    logits = torch.cat([own @ F.embedding(rows, outputs).mT for own, rows in chunks])[:, 0].float()
    logits[:, 0].neg_()
    loss, slopes = (F.softplus(logits) * counts_in).sum(), logits.sigmoid_().mul_(counts_in)
    slopes[:, 0].neg_()
    return loss, _sums(outputs, ids.flatten(), torch.full_like(targets, ids.shape[1]), slopes.flatten()), ids, slopes


class _BagSums(torch.autograd.Function):
    """torch's own gradient of the table takes over five times as long on a CPU."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, sizes: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(ids, sizes, weights)
        ctx.num_rows = len(table)
        return _sums(table, ids, sizes, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ids, sizes, weights = ctx.saved_tensors
        return _table_gradient(gradient, ids, sizes, weights, ctx.num_rows), None, None, None


class _SamplingLoss(torch.autograd.Function):
    """The forward pass makes the gradient of the states too, while it has the outputs' rows at hand."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, outputs: Tensor, targets: Tensor, negatives: Tensor) -> Tensor:
        states = states.contiguous()
        loss, pulls, ids, slopes = _contrast(states, outputs, targets, negatives)
        ctx.save_for_backward(states, pulls, ids, slopes)
        ctx.num_rows = len(outputs)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None, None]:
        states, pulls, ids, slopes = ctx.saved_tensors
        sizes, weights = ids.new_full((len(ids),), ids.shape[1]), slopes.flatten() * scale
        of_outputs = _table_gradient(states, ids.flatten(), sizes, weights, ctx.num_rows)
        return pulls * scale, of_outputs, None, None
