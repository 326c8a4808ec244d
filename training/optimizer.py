"""The optimizers. They are torch's own: DeepSpeed's would be compiled at start-up."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adagrad import adagrad

from pipeline.config.schema import Config, OptimizerConfig

AVERAGE = "average"
MOMENTS = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "adamax": ("exp_avg", "exp_inf"),
    "adagrad": ("sum",),
    "asgd": (AVERAGE,),
}
_INITIAL_SUM = 0.0025


class _Stepping(torch.optim.Optimizer):
    """Under ZeRO the gradient's norm is known only inside the engine's step, so the choice to skip falls here.

    A group that `takes_sgd` gets plain SGD. With a `mean_share`, its new weights enter their mean by that much.
    """

    skips: Callable[[], bool]

    def step(self, closure: Any = None) -> Any:
        if self.skips():
            return
        groups = self.param_groups
        for group in (group for group in groups if group["takes_sgd"]):
            self._descend(group)
        self.param_groups = [group for group in groups if not group["takes_sgd"]]
        super().step(closure)
        self.param_groups = groups

    @torch.no_grad()
    def _descend(self, group: dict[str, Any]) -> None:
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(weight.grad, alpha=-group["lr"])
            if AVERAGE in self.state[weight]:
                self.state[weight][AVERAGE].lerp_(weight, group["mean_share"])


class _AdamW(_Stepping, torch.optim.AdamW):
    pass


class _Adamax(_Stepping, torch.optim.Adamax):
    pass


class _FunctionalAdagrad(torch.optim.Optimizer):
    """ZeRO 3 would swap a `torch.optim.Adagrad` for a new one, which has lost our groups, rates and state."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            sums, steps = ([self.state[weight][key] for weight in weights] for key in ("sum", "step"))
            settings = {key: group[key] for key in ("lr", "weight_decay", "eps")}
            adagrad(weights, [weight.grad for weight in weights], sums, steps, lr_decay=0, maximize=False, **settings)


class _Adagrad(_Stepping, _FunctionalAdagrad):
    pass


class _AveragedSgd(_Stepping, torch.optim.SGD):
    pass


def initial_moments(settings: OptimizerConfig, weight: Tensor) -> dict[str, Tensor]:
    if settings.kind == "asgd":
        return {AVERAGE: weight.detach().clone()}
    start = settings.initial_sum or _INITIAL_SUM if settings.kind == "adagrad" else 0
    return {key: torch.full_like(weight, start) for key in MOMENTS[settings.kind]}


def build_optimizer(
    depths: dict[nn.Parameter, int], config: Config, skips: Callable[[], bool]
) -> torch.optim.Optimizer:
    """`depths` count layers from the top. Each group has its `depth`, where that matters."""
    train, finetune, settings = config.train, config.finetune, config.train.optimizer
    by_depth = train.layer_decay < 1 or train.unfreeze_over or finetune.unfreeze_epochs or finetune.sgd_rates
    members: dict[tuple[int, bool], list[nn.Parameter]] = defaultdict(list)
    for parameter, depth in depths.items():
        members[depth if by_depth else 0, parameter.ndim <= 1].append(parameter)
    groups: list[dict[str, Any]] = [
        {
            "params": parameters,
            "depth": depth,
            "weight_decay": 0.0 if is_vector else settings.weight_decay,
            "takes_sgd": settings.kind == "asgd" or bool(depth and finetune.sgd_rates),
        }
        for (depth, is_vector), parameters in sorted(members.items())
    ]
    builders: dict[str, Callable[[], _Stepping]] = {
        "adamw": lambda: _AdamW(groups, train.lr, settings.betas, settings.eps, fused=True),
        "adamax": lambda: _Adamax(groups, train.lr, settings.betas, settings.eps),
        "adagrad": lambda: _Adagrad(groups, {"lr": train.lr, "eps": settings.eps}),
        "asgd": lambda: _AveragedSgd(groups, train.lr),
    }
    optimizer = builders[settings.kind]()
    optimizer.skips = skips
    return optimizer
