"""DeepSpeed, set up so that every ZeRO stage means the same and the host seldom waits for the device.

With `ParallelConfig.has_bf16_weights`, the model computes with bf16 copies of its trained weights, and those and their
gradients are what the collectives send. The master weights and the sum over micro-batches stay fp32.
"""

from collections.abc import Callable, Iterable
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero
from torch import Tensor, nn

from training.data.batch import Batch
from training.distributed import deepspeed_internals as internals
from training.distributed.devices import DTYPES
from training.distributed.parallel_config import ParallelConfig
from training.layers.block import Block
from training.layers.cross_entropy import Score
from training.layers.state import RecurrentState
from training.models.base import Model
from training.models.filling import Source, source_of

_MOST_TO_SUM_IN_FP32 = 2**18  # A CPU adds squares one after another, and is off by 0.1% after 20 million.


class _Units(nn.Module):
    """The model as DeepSpeed sees it: each block is one unit to gather, and all other weights together are another.

    ZeRO 3 hooks every module that it sees, and a compiled region cannot call a hooked one. A model with no blocks has
    no regions, and is shown as it is.
    """

    def __init__(self, model: Model, parallelism: ParallelConfig) -> None:
        super().__init__()
        self._model, self._parallelism = [model], parallelism  # In a list, it is no submodule.
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        self.units = nn.ModuleList(blocks or [model])
        for block in blocks:
            zero.set_z3_leaf_module(block, True)
        in_units = set(self.parameters())
        for name, parameter in model.named_parameters():
            if parameter not in in_units:
                self.register_parameter(name.replace(".", "/"), parameter)

    def forward(self, batch: Batch, carried: RecurrentState, **options: bool) -> dict[str, Score] | Tensor:
        precision = self._parallelism.precision
        with torch.autocast(self._parallelism.device, DTYPES[precision], enabled=precision != "fp32"):
            return self._model[0](batch, carried, **options)


def place_without_values(model: Model, parallelism: ParallelConfig, device: torch.device) -> dict[str, Source]:
    """Moves a model to its device but for its weights' values, and returns the sources of those by name."""
    sources = {name: source_of(parameter) for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        dtype = torch.bfloat16 if parallelism.has_bf16_weights and parameter.requires_grad else parameter.dtype
        room = () if parallelism.zero == 3 else parameter.shape  # Stage 3 makes room for this process's share.
        parameter.data = torch.empty(room, dtype=dtype, device=device).expand(parameter.shape)
    model.to(device)
    return sources


def start_deepspeed(
    model: Model, optimizer: torch.optim.Optimizer, settings: dict[str, Any], parallelism: ParallelConfig
) -> Any:
    """Initialises DeepSpeed and returns its engine. `model` has been through `place_without_values`."""
    with internals.patched_engine():
        engine, *_ = deepspeed.initialize(model=_Units(model, parallelism), optimizer=optimizer, config=settings)
    # Alone at stage 0, DeepSpeed would copy every gradient there and back for an all-reduce with nobody.
    internals.set_gradient_all_reduce(engine, bool(parallelism.zero) or parallelism.processes > 1)
    if (
        parallelism.zero in (1, 2)
        and parallelism.device == "cuda"
        and not internals.is_offloaded(engine, parallelism.zero)
    ):
        internals.await_reduction_on_device(engine)
    return engine


def read_norm_through(engine: Any, parallelism: ParallelConfig, read: Callable[[Tensor], float]) -> None:
    """Has ZeRO take the gradient's norm from `read`, which is given this process's part of its square.

    DeepSpeed's own copies each gradient to fp64, and waits for the device twice for each group of weights.
    """

    def measure(deepspeeds_square: Callable[[], Tensor]) -> float:
        if internals.is_offloaded(engine, parallelism.zero):  # It has measured on the way.
            return read(deepspeeds_square() / parallelism.processes)
        return read(squared_norm(internals.local_gradients(engine)))

    internals.replace_gradient_norm(engine, parallelism.zero, measure)


def squared_norm(gradients: Iterable[Tensor]) -> Tensor:
    """Returns the squared L2 norm of all the gradients together, in fp64."""
    parts = [
        part
        for gradient in gradients
        for part in (gradient.flatten().split(_MOST_TO_SUM_IN_FP32) if gradient.is_cpu else [gradient])
    ]
    return nn.utils.get_total_norm(parts).double().square()
