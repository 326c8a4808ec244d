"""The real model's forward and backward pass on real batches, with weights that have a shape and no values.

What depends on the batch alone is really computed, so the model may branch on that as it always does. Of a stack of
like blocks only two run, and the second counts for all but the first.
"""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from pipeline.config.schema import Config
from pipeline.run.folder import RunFolder
from pipeline.shards.manifest import Manifest
from training.data.batch import Batch
from training.data.loader import Loader, count_tokens
from training.distributed.devices import DTYPES, has_bf16_weights, micro_batch_within
from training.distributed.parallel_config import ParallelConfig
from training.layers.block import Block
from training.layers.regions import standing_in_for_compiler
from training.layers.state import RecurrentState
from training.models.build import build_model, with_task_heads
from training.models.coupled_model import CoupledModel
from training.planning.gpu_path import as_on_a_gpu
from training.planning.meter import Meter
from training.planning.weights import empty_weights, weigh

_STEPS_TO_LOOK_AT = 32
_BY_TOKEN = ("tokens", "flops", "attention_flops", "attention_bytes", "traffic")


@dataclass(frozen=True)
class Pass:
    """The cost to one process of a forward and backward pass over one micro-batch."""

    tokens: float
    flops: float
    attention_flops: float  # Those among them that a GPU's attention kernels do.
    attention_bytes: float  # What goes into and comes out of those, which sequence parallelism exchanges.
    traffic: float  # Bytes that all but the matmuls read and write.
    operations: float
    peak: int  # Most bytes alive at once, without the gradients that are complete.
    carried: int  # Bytes that are kept for the next step.
    caches_gradients: bool = False  # All of a step's micro-batches but one then run forward twice.

    def times(self, factor: float) -> Self:
        """Returns the cost for `factor` times as many tokens."""
        sizes: dict[str, Any] = {name: getattr(self, name) * factor for name in _BY_TOKEN}
        return replace(self, peak=round(self.peak * factor), carried=round(self.carried * factor), **sizes)


class Tracer:
    """A phase's model without values, which tells what a micro-batch costs under any layout of its devices."""

    def __init__(
        self,
        config: Config,
        layout: ParallelConfig,
        manifest: Manifest,
        run: RunFolder,
        phase: int,
        vocab_size: int,
        growth: float = 1,
    ) -> None:
        """`config` is the phase's. The whole corpus has `growth` times the documents of `manifest`.

        A micro-batch that is larger than that of `layout` is not traced, but scaled.
        """
        self.config, self.layout = config, layout
        self._manifest, self._run, self._phase = manifest, run, phase
        self._passes: dict[tuple[int, bool], Pass] = {}
        with empty_weights():
            body = build_model(config, vocab_size)
            self._model = model = with_task_heads(config, body).train()
            by_document = [parameter for parameter in model.parameters() if not parameter.numel()]
            model.attach_data(manifest, run)  # It gives those their rows.
            for table in by_document:
                table.data = table.new_empty(round(len(table) * growth), *table.shape[1:])
        body.fit_to_corpus(lambda: count_tokens(manifest, run, vocab_size))
        in_bf16 = has_bf16_weights(config, layout.precision, zero=1)
        self.weights = replace(weigh(model, config), grows=bool(by_document), have_bf16_copies=in_bf16)
        for parameter in model.parameters():
            # At stage 0 autocast makes the copies. They do not grow with the micro-batch, so `costs.memory` adds them.
            if in_bf16:
                parameter.data = parameter.data.bfloat16()
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
        self._repeats = _repeats(model)

    def cost(self, layout: ParallelConfig, is_rough: bool = False) -> Pass:
        """Returns what one of the layout's micro-batches costs a process.

        A rough cost is scaled down from the largest trace. It takes no new one, and its peak may be too low.
        """
        rows, most = layout.micro_batch_size / layout.sequence_parallel, self.layout.micro_batch_size
        traced = most if is_rough or rows >= most else micro_batch_within(int(rows), self.config, layout.processes)
        if (key := (traced, layout.activation_checkpointing)) not in self._passes:
            self._passes[key] = self._trace(*key)
        one, factor = self._passes[key], rows / traced
        if is_rough or factor >= 1:
            return one.times(factor)
        fixed = min(one.peak, 2 * self.weights.largest)  # The loss's chunk and its gradient for the embeddings.
        return replace(one.times(factor), peak=round(fixed + factor * (one.peak - fixed)))

    def _trace(self, rows: int, recomputes: bool) -> Pass:
        size = self.config.train.batch_size
        alone = {"processes": size // rows, "micro_batch_size": rows, "sequence_parallel": 1}  # A step's first rows.
        loader = Loader(self._manifest, self._run, size, self.layout.model_copy(update=alone), 0, self._phase)
        batches = [loader.micro_batches(step)[0] for step in range(_STEPS_TO_LOOK_AT)]
        largest = {batch.task: batch for batch in sorted(batches, key=lambda batch: len(batch.input_ids))}
        with torch.random.fork_rng([]):
            passes = {task: self._take_pass(batch, recomputes) for task, batch in largest.items()}
        scaled = [passes[one.task].times(len(one.input_ids) / passes[one.task].tokens) for one in batches]
        means: dict[str, Any] = {name: fmean(getattr(one, name) for one in scaled) for name in _BY_TOKEN}
        return replace(max(passes.values(), key=lambda one: one.peak), **means)

    def _take_pass(self, batch: Batch, recomputes: bool) -> Pass:
        config, layout, model = self.config, self.layout, self._model
        autocast = partial(torch.autocast, "cpu", DTYPES["bf16"], enabled=layout.precision != "fp32")
        batch, carried, weight = replace(batch, continues=True), RecurrentState(), next(model.parameters())
        with self._counted_by(Meter(weight), recomputes), torch.no_grad(), autocast():
            for _ in range(-(-config.model.memory // (config.data.seq_len // 2))):
                model(batch, carried)  # Fills the memory.
        with self._counted_by(meter := Meter(weight), recomputes), meter:
            with autocast():
                loss = torch.stack([score.loss.float() for score in model(batch, carried).values()]).sum()
            loss.backward()
        held = sum(tensor.nbytes for tensor in carried.tensors.values())
        if self._repeats:  # Only the blocks that ran remember anything.
            held = held * len(self._repeats) // sum(map(bool, self._repeats.values()))
        counts = meter.flops, meter.attention_flops, meter.attention_bytes, meter.traffic, meter.operations
        return Pass(len(batch.input_ids), *counts, meter.peak, held, isinstance(model, CoupledModel))

    def _counted_by(self, meter: Meter, recomputes: bool) -> ExitStack:
        context = ExitStack()
        for block, times in self._repeats.items():
            block.recomputes = recomputes and times > 0
            block.forward = partial(_run_block, meter, block, times)  # type: ignore[method-assign]
        if self.layout.device == "cuda":  # Only a GPU from Ampere on trains in bf16.
            context.enter_context(as_on_a_gpu(meter, has_fused_kernels=self.layout.precision == "bf16"))
        if self.layout.compiled:
            context.enter_context(standing_in_for_compiler(meter.run_region))
            context.enter_context(set_checkpoint_early_stop(False))  # A region runs whole.
        return context


def _repeats(model: nn.Module) -> dict[Block, int]:
    """How many blocks each stands for. The first of a kind also makes the masks, and the last may drop tokens."""
    repeats: dict[Block, int] = {}
    stacks = ([child for child in module.children() if isinstance(child, Block)] for module in model.modules())
    for *blocks, last in filter(None, stacks):
        kinds = defaultdict(list)
        for block in blocks:
            kinds[type(block), block.reach].append(block)
        for first, *others in kinds.values():
            repeats |= {first: 1} | dict.fromkeys(others, 0) | dict.fromkeys(others[:1], len(others))
        repeats[last] = 1
    return repeats


def _run_block(meter: Meter, block: Block, times: int, *inputs: Any) -> Any:
    """A block's results are the next one's first arguments, so one that does not run hands those on."""
    if not times:
        given = tuple(one for one in inputs if isinstance(one, Tensor))
        return given if given[1:] else given[0]
    if meter.is_in_backward:  # It is being recomputed.
        return type(block).forward(block, *inputs)
    with meter.repeated(times):
        results = type(block).forward(block, *inputs)
    if (states := results if isinstance(results, Tensor) else results[0]).requires_grad:
        states.register_hook(lambda _: meter.repeat_backward(times))
    return results
