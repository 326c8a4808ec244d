"""The DeepSpeed engine, behind the few operations that the loop needs. They mean the same at every ZeRO stage."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils as zero
from torch import Tensor, nn

from pipeline.config.schema import TrainConfig
from pipeline.draws import derive_key
from training.checkpoint import Progress
from training.data.batch import Batch
from training.layers.state import Carried
from training.layout import DTYPES, Layout
from training.models.base import Model
from training.phase import Phase

_MOMENTS = ("exp_avg", "exp_avg_sq")
# From a step count this high, Adam's bias corrections are exactly 1.
_UNCORRECTED_STEP = 1e12
_STEPS_BEFORE_SCALE_GROWS = 1000


def join_processes(device: str, init_method: str, rank: int, processes: int) -> None:
    # Otherwise start-up compiles a shared-memory op, and fails where there is no compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if device == "cuda" else "gloo"
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, init_method, timedelta(minutes=30), processes, rank)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


class _Autocast(nn.Module):
    """Weights, gradients and their sums stay in fp32, so DeepSpeed sees an fp32 model at every precision.

    Its own mixed precision differs by stage: some reduce or accumulate in 16 bits, and some clip a scaled gradient.
    """

    def __init__(self, model: Model, layout: Layout) -> None:
        super().__init__()
        self.model, self.layout = model, layout

    def forward(self, batch: Batch, carried: Carried) -> dict[str, Tensor]:
        precision = self.layout.precision
        with torch.autocast(self.layout.device, DTYPES[precision], enabled=precision != "fp32"):
            return self.model(batch, carried)


class Engine:
    def __init__(self, model: Model, phase: Phase, layout: Layout, progress: Progress) -> None:
        config = phase.config
        self.model, self.phase, self.config, self.layout, self.progress = model, phase, config, layout, progress
        self.carried: dict[int, Carried] = defaultdict(Carried)  # by the micro-batch's index in the global batch
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if layout.device == "cuda" else torch.device("cpu")
        )
        model.to(self.device)
        self._parameters = dict(model.named_parameters())
        self._optimizer = _build_optimizer(list(self._parameters.values()), config.train)
        if layout.precision == "fp16":
            for parameter in self._parameters.values():
                parameter.register_hook(lambda gradient: gradient / self.progress.loss_scale)
        self._engine, *_ = deepspeed.initialize(
            model=_Autocast(model, layout), optimizer=self._optimizer, config=_deepspeed_config(config.train, layout)
        )
        self._create_optimizer_state()

    def train_step(self, batches: dict[int, Batch], lr: float) -> dict[str, float]:
        """One optimizer step, which advances `progress`. `batches` are keyed by their index in the global batch."""
        progress = self.progress
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        counts = self._sum_over_processes(self._count(batches.values()))
        tokens = counts.pop("tokens")
        # DeepSpeed averages gradients over the processes, where we want their sum.
        scale = self.layout.processes * (progress.loss_scale if self.layout.precision == "fp16" else 1)
        terms = dict.fromkeys(counts, torch.zeros((), device=self.device))
        self._engine.train()
        for done, (index, batch) in enumerate(batches.items(), 1):
            torch.manual_seed(derive_key(self.config.seed, "dropout", progress.step, index))
            totals = self._engine(batch.to(self.device), self.carried[index])
            losses = {name: total / counts[name].clamp(1) for name, total in totals.items()}
            self._engine.backward(sum(losses.values()) * scale, scale_wrt_gas=False)
            terms = {name: terms[name] + losses[name].detach() for name in terms}
            if done < len(batches):
                self._engine.step()  # Only counts the micro-batch.
        grad_norm = self._apply_gradients()
        self._advance(int(tokens), applied=math.isfinite(grad_norm))
        return _with_total(self._sum_over_processes(terms), counts) | {"grad_norm": grad_norm}

    @torch.no_grad()
    def evaluate(self, batches: list[tuple[Batch, bool]]) -> dict[str, float]:
        """Mean losses over the batches that count, on all processes."""
        self._engine.eval()
        sums: dict[str, Tensor] = {}
        carried = Carried()
        for batch, counts_in in batches:
            for name, total in self._engine(batch.to(self.device), carried).items():
                sums[name] = sums.get(name, 0) + total.double() * counts_in
        counted = self._count(batch for batch, counts_in in batches if counts_in)
        counts = self._sum_over_processes({name: counted[name] for name in sums})
        means = {name: total / counts[name].clamp(1) for name, total in self._sum_over_processes(sums).items()}
        return _with_total(means, counts)

    def gather_state(self) -> Iterator[tuple[str, Tensor]]:
        """Whole weights and optimizer state, one tensor at a time. All processes must iterate together."""
        yield from ((f"weight/{name}", buffer) for name, buffer in self.model.named_buffers())
        for name, parameter in self._parameters.items():
            sharded = self.layout.zero > 0
            yield f"weight/{name}", zero.safe_get_full_fp32_param(parameter) if sharded else parameter
            for key in _MOMENTS:
                moment = zero.safe_get_full_optimizer_state(parameter, key) if sharded else None
                yield f"{key}/{name}", self._optimizer.state[parameter][key] if moment is None else moment

    def restore_optimizer(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        for name, parameter in self._parameters.items():
            for key in _MOMENTS:
                value = readers[f"{key}/{name}"]().to(self.device)
                if self.layout.zero == 0:
                    self._optimizer.state[parameter][key].copy_(value)
                elif self.layout.zero < 3:
                    zero.safe_set_full_optimizer_state(parameter, value, key)
                else:
                    # Stage 3's own setter fails where the processes do not divide a tensor.
                    size = parameter.ds_tensor.numel()  # type: ignore[attr-defined]
                    padded = F.pad(value.flatten(), (0, size * self.layout.processes - value.numel()))
                    zero.safe_set_local_optimizer_state(parameter, padded.view(-1, size)[dist.get_rank()], key)

    def close(self) -> None:
        self._engine.destroy()

    def _create_optimizer_state(self) -> None:
        """Adam would make it during its first step, too late for a checkpoint to be restored into."""
        applied_steps = self.progress.step - self.progress.skipped_steps
        step = applied_steps if self.config.train.optimizer.bias_correction else _UNCORRECTED_STEP
        if self.layout.zero == 3:
            tensors = self._engine.optimizer.fp32_partitioned_groups_flat
        else:
            tensors = [tensor for group in self._optimizer.param_groups for tensor in group["params"]]
        for tensor in tensors:
            moments = {key: torch.zeros_like(tensor) for key in _MOMENTS}
            self._optimizer.state[tensor] = {"step": torch.tensor(float(step), device=tensor.device), **moments}
        if self.layout.zero in (1, 2):
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def _apply_gradients(self) -> float:
        """Clips and steps, unless the gradient is not finite. Returns its norm before clipping."""
        if self.layout.zero:
            self._engine.step()
            return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf
        # At stage 0 DeepSpeed neither reports the norm nor looks at it.
        norm = float(nn.utils.clip_grad_norm_(self._parameters.values(), self.config.train.clip or math.inf))
        if not math.isfinite(norm):
            self.model.zero_grad()  # Adam passes over a parameter that has no gradient.
        self._engine.step()
        return norm

    def _advance(self, tokens: int, applied: bool) -> None:
        progress = self.progress
        progress.step += 1
        progress.tokens += tokens
        progress.skipped_steps += not applied
        for carried in () if applied else self.carried.values():  # It would spoil the rest of its strand.
            carried.tensors = {name: tensor.nan_to_num(0, 0, 0) for name, tensor in carried.tensors.items()}
        progress.steps_since_skip = progress.steps_since_skip + 1 if applied else 0
        if self.layout.precision == "fp16" and progress.steps_since_skip % _STEPS_BEFORE_SCALE_GROWS == 0:
            progress.loss_scale = progress.loss_scale * 2 if applied else max(1.0, progress.loss_scale / 2)

    def _count(self, batches: Iterable[Batch]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for batch in batches:
            counts.update(self.model.counts(batch), tokens=len(batch.input_ids))
        return counts

    def _sum_over_processes(self, values: Mapping[str, Tensor | int]) -> dict[str, Tensor]:
        totals = torch.stack([torch.as_tensor(value, device=self.device) for value in values.values()])
        dist.all_reduce(totals)
        return dict(zip(values, totals, strict=True))


def _with_total(terms: dict[str, Tensor], counts: dict[str, Tensor]) -> dict[str, float]:
    """Leaves out a term that had nothing to predict."""
    values = {name: float(term) for name, term in terms.items() if counts[name]}
    return {"loss": sum(values.values(), 0.0), **values}


def _build_optimizer(parameters: list[nn.Parameter], train: TrainConfig) -> torch.optim.Optimizer:
    """torch's own: DeepSpeed's would be compiled at start-up."""
    settings = train.optimizer
    groups: list[dict[str, Any]] = [
        {
            "params": [parameter for parameter in parameters if parameter.ndim > 1],
            "weight_decay": settings.weight_decay,
        },
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, train.lr, settings.betas, settings.eps, fused=True)


def _deepspeed_config(train: TrainConfig, layout: Layout) -> dict[str, Any]:
    # The default buckets take 2 GB each, however small the model.
    bucket = 50_000_000 if layout.device == "cuda" else 2_000_000
    return {
        "train_batch_size": train.batch_size,
        "train_micro_batch_size_per_gpu": layout.micro_batch_size,
        "gradient_clipping": train.clip if layout.zero else 0.0,  # Left out, it would be 1.
        "zero_optimization": {
            "stage": layout.zero,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "overlap_comm": layout.device == "cuda",
        },
    }
