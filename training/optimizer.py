"""The optimizer. It is torch's own: DeepSpeed's would be compiled at start-up."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pipeline.config.schema import TrainConfig

MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "adamax": ("exp_avg", "exp_inf")}


class _Skipping(torch.optim.Optimizer):
    """Under ZeRO the gradient's norm is known only inside the engine's step, so the choice to skip falls here."""

    skips: Callable[[], bool]

    def step(self, closure: Any = None) -> Any:
        return None if self.skips() else super().step(closure)


class _AdamW(_Skipping, torch.optim.AdamW):
    pass


class _Adamax(_Skipping, torch.optim.Adamax):
    pass


def build_optimizer(
    depths: dict[nn.Parameter, int], train: TrainConfig, skips: Callable[[], bool]
) -> torch.optim.Optimizer:
    """`depths` count layers from the top. Each group has its `depth`, where that matters."""
    settings, by_depth = train.optimizer, train.layer_decay < 1 or train.unfreeze_over
    members: dict[tuple[int, bool], list[nn.Parameter]] = defaultdict(list)
    for parameter, depth in depths.items():
        members[depth if by_depth else 0, parameter.ndim <= 1].append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "depth": depth, "weight_decay": 0.0 if is_vector else settings.weight_decay}
        for (depth, is_vector), parameters in sorted(members.items())
    ]
    arguments = groups, train.lr, settings.betas, settings.eps
    optimizer = _AdamW(*arguments, fused=True) if settings.kind == "adamw" else _Adamax(*arguments)
    optimizer.skips = skips
    return optimizer
