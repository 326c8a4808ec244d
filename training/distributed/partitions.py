"""Parameters that ZeRO may have divided among the processes. DeepSpeed is imported only for those that it has."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from training.layers.block import Block
from training.optim.muon import DealtMatrices, Piece


def shape_of(weight: Tensor) -> torch.Size:
    """Under stage 3 its own shape is that of an empty vector."""
    return getattr(weight, "ds_shape", weight.shape)


@torch.no_grad()
def assign(weight: Tensor, value: Tensor) -> None:
    """If `weight` is partitioned, all processes must call this together."""
    if not shape_of(weight).numel():  # It has a row for each item of the corpus, and so is built empty.
        weight.data = value.new_empty(value.shape, device=weight.device)
    if not hasattr(weight, "ds_id"):
        weight.copy_(value)
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
        weight.copy_(value)


@contextmanager
def partitioning_blocks(deepspeed_config: dict[str, Any]) -> Iterator[None]:
    """Each linear layer of a block is partitioned as soon as it is made, so no process ever holds the model whole.

    DeepSpeed's own context would draw the weights on the GPU, and so make another model than the other stages do.
    """
    import deepspeed

    offload = deepspeed_config["zero_optimization"].get("offload_param", {})

    def partition(parent: nn.Module, _: str, layer: nn.Module) -> None:
        if isinstance(parent, Block) and isinstance(layer, nn.Linear):
            deepspeed.zero.Init(
                layer,
                config_dict_or_path=deepspeed_config,
                dtype=torch.float32,
                remote_device=offload.get("device"),
                pin_memory=offload.get("pin_memory", False),
            )

    with nn.modules.module.register_module_module_registration_hook(partition):
        yield


def flat_groups(zero_optimizer: Any, stage: int) -> list[tuple[Tensor, list[nn.Parameter]]]:
    """Each flat tensor that the optimizer sees, with the parameters that it and its likes on other processes hold."""
    if stage == 3:
        return list(zip(zero_optimizer.fp32_partitioned_groups_flat, zero_optimizer.fp16_groups, strict=True))
    return list(zip(zero_optimizer.single_partition_of_fp32_groups, zero_optimizer.bit16_groups, strict=True))


def dealt_matrices(parameters: list[Any], stage: int, device: torch.device) -> DealtMatrices:
    """For one of `flat_groups`."""
    pieces, flat_start = [], 0
    for index, parameter in enumerate(parameters):
        if stage == 3:  # Each process has an equal share of each, of which the last may be padding.
            share = parameter.partition_numel()
            start = share * torch.distributed.get_rank()
            pieces.append(Piece(index, start, flat_start, min(share, parameter.ds_numel - start)))
            flat_start += share
        elif mapping := parameter._hp_mapping:
            in_matrix, in_flat = mapping.lp_fragment_address, mapping.hp_fragment_address
            pieces.append(Piece(index, in_matrix.start, in_flat.start, in_matrix.numel))
    return DealtMatrices(list(map(shape_of, parameters)), [piece for piece in pieces if piece.size > 0], device)
