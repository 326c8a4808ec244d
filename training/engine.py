"""The training and evaluation steps on DeepSpeed's engine. They mean the same at every ZeRO stage."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeline.errors import DamagedError
from pipeline.rng import derive_key
from training.checkpoints.parts import PartReader
from training.data.batch import Batch
from training.distributed.deepspeed_config import deepspeed_config
from training.distributed.deepspeed_internals import drop_secondary_copies, forget_zero_group, shape_of
from training.distributed.gradient_cache import cached_losses, compare_across_processes
from training.distributed.parallel_config import ParallelConfig
from training.distributed.reduction import (
    Sums,
    add_scores,
    global_counts,
    mean_metrics,
    sum_over_processes,
    weighted_loss,
    with_z_loss,
)
from training.distributed.sharded_state import ShardedState
from training.distributed.zero import place_without_values, read_norm_through, squared_norm, start_deepspeed
from training.layers.block import Block
from training.layers.cross_entropy import Score
from training.layers.dropout import FusedDropout
from training.layers.regions import compiling
from training.layers.state import RecurrentState
from training.models.base import Model
from training.models.coupled_model import CoupledModel
from training.optim.optimizer import build_optimizer
from training.optim.schedule import layer_share, mean_share, staged_share
from training.phase import Phase
from training.progress import Progress
from training.torch_internals import scale_in_place

_STEPS_BEFORE_SCALE_GROWS = 1000


class Engine:
    """A model with its optimizer under DeepSpeed, for one phase of a run."""

    def __init__(
        self,
        model: Model,
        phase: Phase,
        parallelism: ParallelConfig,
        progress: Progress,
        saved: PartReader | None = None,
    ) -> None:
        """`model` may be without values. The optimizer's state is read from `saved`, if that is given."""
        config = phase.config
        self.model, self.phase, self.config = model, phase, config
        self.parallelism, self.progress = parallelism, progress
        # By the micro-batch's index in the global batch.
        self.carried: dict[int, RecurrentState] = defaultdict(RecurrentState)
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if parallelism.device == "cuda" else torch.device("cpu")
        )
        sources = place_without_values(model, parallelism, self.device)
        self._parameters = {name: one for name, one in model.named_parameters() if one.requires_grad}
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        for block in blocks:
            block.recomputes = parallelism.activation_checkpointing
        dropouts = [module for module in model.modules() if isinstance(module, FusedDropout)]
        for number, dropout in enumerate(dropouts):
            dropout.number, dropout.is_hashed = number, progress.dropout == "hashed"
        self._needs_token_keys = any(dropout.rate and dropout.is_hashed for dropout in dropouts)
        hidden = {layer.weight for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)}
        depths = model.depths()
        self._deepest = max(depths.values())
        trained = {parameter: depths[name] for name, parameter in self._parameters.items()}
        self._optimizer = build_optimizer(trained, hidden, config, self._is_outlier)
        self._optimizer.muon_dtype = torch.bfloat16 if parallelism.precision == "bf16" else torch.float32
        self.state = ShardedState(model, self._optimizer, parallelism, self.device)
        self._norm_limit = self._norm = math.inf
        self._part = dist.get_rank() % parallelism.sequence_parallel
        self._sums: Sums = {}  # of the step under way: this process's, and after `_read_step` everyone's
        if parallelism.precision == "fp16":
            for parameter in self._parameters.values():
                parameter.register_hook(lambda gradient: gradient / self.progress.loss_scale)
        self._engine = start_deepspeed(model, self._optimizer, deepspeed_config(config.train, parallelism), parallelism)
        if parallelism.zero:
            read_norm_through(self._engine, parallelism, self._read_step)
        applied_steps = progress.step - progress.skipped_steps
        try:
            self.state.fill_weights(self._engine, sources)
            self.state.create_optimizer_state(self._engine, config.train.optimizer, applied_steps)
            if saved:
                self.state.restore_optimizer(saved)
        except DamagedError:
            self.close()
            raise
        drop_secondary_copies(model)

    @property
    def num_parameters(self) -> int:
        """The number of trainable parameters in the whole model."""
        return sum(shape_of(parameter).numel() for parameter in self._parameters.values())

    def train_step(self, batches: dict[int, Batch], lr: float, norm_limit: float) -> dict[str, float]:
        """Takes one optimizer step with gradient accumulation, advances `progress` and returns the step's metrics.

        `batches` are the micro-batches, keyed by their index in the global batch.

        No weight moves unless the gradient's norm is finite and at most `norm_limit`.
        """
        progress, self._norm_limit = self.progress, norm_limit
        self._set_rates(lr, next(iter(batches.values())).epoch)
        batches = {index: self.own_part(batch) for index, batch in batches.items()}
        counts = global_counts(self.model, batches.values())
        tokens = counts.pop("tokens")
        # DeepSpeed averages gradients over the processes, where we want their sum.
        scale = self.parallelism.processes * (progress.loss_scale if self.parallelism.precision == "fp16" else 1)
        self._sums, most_tokens = {}, self.parallelism.micro_batch_size * self.config.data.seq_len
        typical_rows = -(-most_tokens // self.parallelism.sequence_parallel)
        self.model.train()
        with compiling(typical_rows) if self.parallelism.compiled else nullcontext():
            for done, (loss, scores) in enumerate(self._losses(batches, counts), 1):
                self._engine.backward(loss * scale, scale_wrt_gas=False)
                add_scores(self._sums, with_z_loss(scores, counts))
                if done < len(batches):
                    self._engine.step()  # Only counts the micro-batch.
        self._apply_gradients()
        self.model.after_step(lambda sums: sum_over_processes({"": sums}, self.device)[""])
        self._advance(tokens, self._norm)
        return mean_metrics(self._sums, counts) | {"grad_norm": self._norm}

    @torch.no_grad()
    def score(self, batch: Batch, carried: RecurrentState) -> dict[str, Score]:
        """Runs a forward pass without dropout or compilation. All processes must call it equally often.

        The scores are those of this process's `own_part`.
        """
        self.model.eval()
        return self._engine(self.own_part(batch).to(self.device), carried)

    def own_part(self, batch: Batch) -> Batch:
        """Returns what this process computes of a micro-batch, which without sequence parallelism is all of it."""
        count = self.parallelism.sequence_parallel
        return batch if count == 1 or batch.part else batch.split(self._part, count)

    def evaluate(self, batches: list[tuple[Batch, bool]]) -> dict[str, float]:
        """Returns the mean losses and accuracies over all processes, of the batches that are paired with True."""
        sums: Sums = {}
        batches, carried = [(self.own_part(batch), counts_in) for batch, counts_in in batches], RecurrentState()
        if isinstance(self.model, CoupledModel):
            for scores in self._score_together(self.model, batches):
                add_scores(sums, scores)
        else:
            for batch, counts_in in batches:
                add_scores(sums, self.score(batch, carried), counts_in)
        counts = global_counts(self.model, (batch for batch, counts_in in batches if counts_in), sums)
        return mean_metrics(sum_over_processes(sums, self.device), counts)

    def close(self) -> None:
        """Releases DeepSpeed's hooks and buffers."""
        self._engine.destroy()
        forget_zero_group()

    def _losses(self, batches: dict[int, Batch], counts: dict[str, int]) -> Iterator[tuple[Tensor, dict[str, Score]]]:
        """For each micro-batch in turn, what its backward pass starts from, and its scores."""
        forward = partial(self._forward, batches)
        if isinstance(self.model, CoupledModel):
            return cached_losses(self.model, batches, partial(forward, encodes_only=True), counts)
        return ((weighted_loss(scores, counts), scores) for scores in map(forward, batches))

    def _forward(self, batches: dict[int, Batch], index: int, **options: bool) -> Any:
        """A micro-batch's forward pass in training. Its dropout is the same however often it runs in a step."""
        batch, seed, step = batches[index], self.config.seed, self.progress.step
        # Whole masks are drawn for a process's own tokens, so the parts of a micro-batch must not draw alike.
        apart = self._part if self.progress.dropout == "drawn" else 0
        torch.manual_seed(derive_key(seed, "dropout", step, index) ^ apart)
        if self._needs_token_keys:
            first_row = index * self.parallelism.micro_batch_size
            batch = batch.with_token_keys(derive_key(seed, "token keys", step), first_row)
        return self._engine(batch.to(self.device), self.carried[index], **options)

    @torch.no_grad()
    def _score_together(self, model: CoupledModel, batches: list[tuple[Batch, bool]]) -> list[dict[str, Score]]:
        """The batches that do not count still run, for ZeRO 3, but nothing is compared with them."""
        model.eval()
        vectors, tags = [], []
        for batch, counts_in in batches:
            kept = slice(None if counts_in else 0)
            vectors.append(self._engine(batch.to(self.device), RecurrentState(), encodes_only=True)[kept])
            tags.append(model.tags(batch)[kept])
        return compare_across_processes(model, vectors, tags)

    def _set_rates(self, lr: float, epoch: int) -> None:
        train, place = self.config.train, (self.progress.horizons, self.progress.step + 1)
        for group in self._optimizer.param_groups:
            depths = group["depth"], self._deepest
            share = layer_share(train, *place, *depths) * staged_share(self.config, epoch, *depths)
            group["lr"] = lr * share * group["factor"]
            group["mean_share"] = mean_share(train, *place)

    def _apply_gradients(self) -> None:
        """Clips, and steps if the gradient is sound."""
        if not self.parallelism.zero:  # At stage 0 DeepSpeed neither measures the gradient nor clips it.
            parameters, clip = self._parameters.values(), self.config.train.clip or math.inf
            for idle in (parameter for parameter in parameters if parameter.grad is None):
                idle.grad = torch.zeros_like(idle)  # As at every other stage.
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            if clip < self._read_step(squared_norm(gradients) / self.parallelism.processes) < math.inf:
                scale_in_place(gradients, clip / (self._norm + 1e-6))
        self._engine.step()
        if self.parallelism.zero == 3 and self.device.type == "cuda":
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
        if self.parallelism.precision == "fp16" and progress.steps_since_overflow % _STEPS_BEFORE_SCALE_GROWS == 0:
            progress.loss_scale = progress.loss_scale * 2 if is_finite else max(1.0, progress.loss_scale / 2)


def is_skipped(grad_norm: float, limit: float) -> bool:
    """Returns whether a step with this gradient norm leaves the weights as they are."""
    return not math.isfinite(grad_norm) or grad_norm > limit
