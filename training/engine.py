"""The DeepSpeed engine, behind the few operations that the loop needs. They mean the same at every ZeRO stage."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as zero
from torch import Tensor, nn

from pipeline.rng import derive_key
from training.data.batch import Batch
from training.distributed.deepspeed_config import deepspeed_config
from training.distributed.parallel_config import Layout
from training.distributed.partitions import dealt_matrices, flat_groups, shape_of
from training.distributed.processes import side_group
from training.distributed.zero import own_share, read_norm_through, squared_norm, start_deepspeed
from training.layers.block import Block
from training.layers.cross_entropy import Score
from training.layers.dropout import FusedDropout
from training.layers.regions import compiling
from training.layers.state import RecurrentState
from training.models.base import Model
from training.optim.optimizer import MOMENTS, build_optimizer, initial_moments
from training.optim.schedule import layer_share, mean_share, staged_share
from training.phase import Phase
from training.progress import Progress

# From a step count this high, Adam's bias corrections are exactly 1.
_UNCORRECTED_STEP = 1e12
_STEPS_BEFORE_SCALE_GROWS = 1000

_Sums = dict[str, Tensor]  # For each loss term, [2]: the loss and the hits.


class Engine:
    def __init__(self, model: Model, phase: Phase, layout: Layout, progress: Progress) -> None:
        config = phase.config
        self.model, self.phase, self.config, self.layout, self.progress = model, phase, config, layout, progress
        self.carried: dict[int, RecurrentState] = defaultdict(
            RecurrentState
        )  # by the micro-batch's index in the global batch
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if layout.device == "cuda" else torch.device("cpu")
        )
        model.to(self.device)
        self._parameters = {name: one for name, one in model.named_parameters() if one.requires_grad}
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        for block in blocks:
            block.recomputes = config.train.activation_checkpointing
        dropouts = [module for module in model.modules() if isinstance(module, FusedDropout)]
        for number, dropout in enumerate(dropouts):
            dropout.number, dropout.is_hashed = number, progress.dropout == "hashed"
        self._needs_token_keys = any(dropout.rate and dropout.is_hashed for dropout in dropouts)
        hidden = {layer.weight for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)}
        depths = model.depths()
        self._deepest = max(depths.values())
        trained = {parameter: depths[name] for name, parameter in self._parameters.items()}
        self._optimizer = build_optimizer(trained, hidden, config, self._is_outlier)
        self._optimizer.muon_dtype = torch.bfloat16 if layout.precision == "bf16" else torch.float32
        self._rules = {one: group["rule"] for group in self._optimizer.param_groups for one in group["params"]}
        self._norm_limit = self._norm = math.inf
        self._sums: _Sums = {}  # of the step under way: this process's, and after `_read_step` everyone's
        if layout.precision == "fp16":
            for parameter in self._parameters.values():
                parameter.register_hook(lambda gradient: gradient / self.progress.loss_scale)
        self._engine = start_deepspeed(model, self._optimizer, deepspeed_config(config.train, layout), layout)
        if layout.zero:
            read_norm_through(self._engine.optimizer, layout, self._read_step)
        self._create_optimizer_state()

    @property
    def num_parameters(self) -> int:
        return sum(shape_of(parameter).numel() for parameter in self._parameters.values())

    def train_step(self, batches: dict[int, Batch], lr: float, norm_limit: float) -> dict[str, float]:
        """One optimizer step, which advances `progress`. `batches` are keyed by their index in the global batch.

        No weight moves unless the gradient's norm is finite and at most `norm_limit`.
        """
        progress, self._norm_limit = self.progress, norm_limit
        self._set_rates(lr, next(iter(batches.values())).epoch)
        counts = self._count_everywhere(batches.values())
        tokens = counts.pop("tokens")
        # DeepSpeed averages gradients over the processes, where we want their sum.
        scale = self.layout.processes * (progress.loss_scale if self.layout.precision == "fp16" else 1)
        self._sums, typical_rows = {}, self.layout.micro_batch_size * self.config.data.seq_len
        step_key = derive_key(self.config.seed, "token keys", progress.step)
        self.model.train()
        for done, (index, batch) in enumerate(batches.items(), 1):
            torch.manual_seed(derive_key(self.config.seed, "dropout", progress.step, index))
            if self._needs_token_keys:
                batch = batch.with_token_keys(step_key, first_row=index * self.layout.micro_batch_size)
            with compiling(typical_rows) if self.layout.compiled else nullcontext():
                scores = self._engine(batch.to(self.device), self.carried[index])
                loss = sum(score.loss / max(1, counts[name]) for name, score in scores.items())
                self._engine.backward(loss * scale, scale_wrt_gas=False)
            _add(self._sums, scores)
            if done < len(batches):
                self._engine.step()  # Only counts the micro-batch.
        self._apply_gradients()
        self.model.after_step(lambda sums: self._sum_over_processes({"": sums})[""])
        self._advance(tokens, self._norm)
        return _means(self._sums, counts) | {"grad_norm": self._norm}

    @torch.no_grad()
    def score(self, batch: Batch, carried: RecurrentState) -> dict[str, Score]:
        """Without dropout, and uncompiled. All processes must call it equally often."""
        self.model.eval()
        return self._engine(batch.to(self.device), carried)

    def evaluate(self, batches: list[tuple[Batch, bool]]) -> dict[str, float]:
        """Means over the batches that count, on all processes."""
        sums: _Sums = {}
        carried = RecurrentState()
        for batch, counts_in in batches:
            _add(sums, self.score(batch, carried), counts_in)
        counts = self._count_everywhere((batch for batch, counts_in in batches if counts_in), sums)
        return _means(self._sum_over_processes(sums), counts)

    def gather_state(self) -> Iterator[tuple[str, Tensor]]:
        """Whole weights and optimizer state, one tensor at a time. All processes must iterate together."""
        yield from ((f"weight/{name}", buffer) for name, buffer in self.model.named_buffers())
        for name, frozen in (item for item in self.model.named_parameters() if item[0] not in self._parameters):
            with deepspeed.zero.GatheredParameters([frozen]):
                yield f"weight/{name}", frozen
        for name, parameter in self._parameters.items():
            sharded = self.layout.zero > 0
            yield f"weight/{name}", zero.safe_get_full_fp32_param(parameter) if sharded else parameter
            for key in MOMENTS[self._rules[parameter]]:
                moment = zero.safe_get_full_optimizer_state(parameter, key) if sharded else None
                yield f"{key}/{name}", self._optimizer.state[parameter][key] if moment is None else moment

    def restore_optimizer(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        for name, parameter in self._parameters.items():
            for key in MOMENTS[self._rules[parameter]]:
                value = readers[f"{key}/{name}"]().to(self.device)
                if self.layout.zero == 0:
                    self._optimizer.state[parameter][key].copy_(value)
                elif self.layout.zero < 3:
                    zero.safe_set_full_optimizer_state(parameter, value, key)
                else:
                    zero.safe_set_local_optimizer_state(parameter, own_share(value, self.layout.processes), key)

    def close(self) -> None:
        self._engine.destroy()

    def _set_rates(self, lr: float, epoch: int) -> None:
        train, place = self.config.train, (self.progress.horizons, self.progress.step + 1)
        for group in self._optimizer.param_groups:
            depths = group["depth"], self._deepest
            share = layer_share(train, *place, *depths) * staged_share(self.config, epoch, *depths)
            group["lr"] = lr * share * group["factor"]
            group["mean_share"] = mean_share(train, *place)

    def _create_optimizer_state(self) -> None:
        """Adam would make it during its first step, too late for a checkpoint to be restored into."""
        applied_steps = self.progress.step - self.progress.skipped_steps
        step = applied_steps if self.config.train.optimizer.bias_correction else _UNCORRECTED_STEP
        stage = self.layout.zero
        for tensor, held in flat_groups(self._engine.optimizer, stage) if stage else [(x, [x]) for x in self._rules]:
            moments = initial_moments(self.config.train.optimizer, rule := self._rules[held[0]], tensor)
            # Only fused AdamW counts on the device. The others would wait for it to read the count.
            count = torch.tensor(float(step), device=tensor.device if rule == "adamw" else "cpu")
            self._optimizer.state[tensor] = {"step": count, **moments}
            if stage and rule == "muon":
                self._optimizer.dealt[tensor] = dealt_matrices(held, stage, self.device)
        if self.layout.zero in (1, 2):
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def _apply_gradients(self) -> None:
        """Clips, and steps if the gradient is sound."""
        if not self.layout.zero:  # At stage 0 DeepSpeed neither measures the gradient nor clips it.
            parameters, clip = self._parameters.values(), self.config.train.clip or math.inf
            for idle in (parameter for parameter in parameters if parameter.grad is None):
                idle.grad = torch.zeros_like(idle)  # As on every other layout.
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            if clip < self._read_step(squared_norm(gradients) / self.layout.processes) < math.inf:
                torch._foreach_mul_(gradients, clip / (self._norm + 1e-6))
        self._engine.step()
        if self.layout.zero == 3 and self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # It gathers on a stream that does not wait for the new weights.

    def _read_step(self, squared_norm_share: Tensor) -> float:
        """Brings the step's loss sums and its gradient's norm to the host, and returns the norm before clipping.

        This is the step's one wait for the device. It comes before the optimizer, whose kernels then keep the device
        busy while the host logs and starts on the next step.
        """
        totals = torch.cat([*self._sums.values(), squared_norm_share.to(self.device).view(1)])
        dist.all_reduce(totals)
        totals = totals.cpu()
        self._sums = dict(zip(self._sums, totals[:-1].view(-1, 2), strict=True))
        self._norm = math.sqrt(totals[-1]) if totals[-1].isfinite() else math.inf
        return self._norm

    def _is_outlier(self) -> bool:
        return is_skipped(self._norm, self._norm_limit)

    def _advance(self, tokens: int, grad_norm: float) -> None:
        progress, is_finite = self.progress, math.isfinite(grad_norm)
        progress.step += 1
        progress.tokens += tokens
        progress.skipped_steps += is_skipped(grad_norm, self._norm_limit)
        if not is_finite:
            for carried in self.carried.values():  # It would spoil the rest of its strand.
                carried.tensors = {name: tensor.nan_to_num(0, 0, 0) for name, tensor in carried.tensors.items()}
        progress.steps_since_overflow = progress.steps_since_overflow + 1 if is_finite else 0
        if self.layout.precision == "fp16" and progress.steps_since_overflow % _STEPS_BEFORE_SCALE_GROWS == 0:
            progress.loss_scale = progress.loss_scale * 2 if is_finite else max(1.0, progress.loss_scale / 2)

    def _count_everywhere(self, batches: Iterable[Batch], names: Iterable[str] = ()) -> dict[str, int]:
        """Of the terms `names`, or of all and the tokens. On the CPU, so that nothing waits for the device."""
        counts: Counter[str] = Counter()
        for batch in batches:
            counts.update(self.model.counts(batch), tokens=len(batch.input_ids))
        names = list(names or counts)
        totals = torch.tensor([counts[name] for name in names])
        dist.all_reduce(totals, group=side_group("counts"))
        return dict(zip(names, totals.tolist(), strict=True))

    def _sum_over_processes(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        totals = torch.stack(list(values.values())).to(self.device)
        dist.all_reduce(totals)
        return dict(zip(values, totals, strict=True))


def is_skipped(grad_norm: float, limit: float) -> bool:
    return not math.isfinite(grad_norm) or grad_norm > limit


def _add(sums: _Sums, scores: dict[str, Score], weight: int = 1) -> None:
    for name, score in scores.items():
        sums[name] = sums.get(name, 0) + weight * torch.stack([score.loss.detach().double(), score.hits.sum().double()])


def _means(sums: _Sums, counts: dict[str, int]) -> dict[str, float]:
    """Leaves out a term that had nothing to predict."""
    means = {name: (total / counts[name]).tolist() for name, total in sums.items() if counts[name]}
    losses = {name: loss for name, (loss, _) in means.items()}
    accuracies = {f"{name.removesuffix('loss')}accuracy": accuracy for name, (_, accuracy) in means.items()}
    accuracies = {name: accuracy for name, accuracy in accuracies.items() if not math.isnan(accuracy)}
    return {"loss": sum(losses.values(), 0.0), **losses, **accuracies}
