"""The optimizer. It is torch's own: DeepSpeed's would be compiled at start-up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pipeline.config.schema import TrainConfig


class _SkippingAdamW(torch.optim.AdamW):
    """Under ZeRO the gradient's norm is known only inside the engine's step, so the choice to skip falls here."""

    skips: Callable[[], bool]

    def step(self, closure: Any = None) -> Any:
        return None if self.skips() else super().step(closure)


def build_optimizer(parameters: list[nn.Parameter], train: TrainConfig, skips: Callable[[], bool]) -> torch.optim.AdamW:
    settings = train.optimizer
    groups: list[dict[str, Any]] = [
        {"params": [matrix for matrix in parameters if matrix.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [vector for vector in parameters if vector.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = _SkippingAdamW(groups, train.lr, settings.betas, settings.eps, fused=True)
    optimizer.skips = skips
    return optimizer
