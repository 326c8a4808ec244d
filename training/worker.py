"""One training process: it puts the engine, the loader and the callbacks together, and runs the loop."""

import gc
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch.distributed as dist

from pipeline import events
from pipeline.config.objectives import UnifiedObjective
from pipeline.config.schema import Config
from pipeline.run_folder import RunFolder, open_run
from pipeline.shards.manifest import Manifest
from training.callbacks.checkpointing import Checkpointing
from training.callbacks.metrics import MetricsLog
from training.callbacks.progress import ProgressReport
from training.callbacks.validation import Validation
from training.callbacks.weights_and_biases import WeightsAndBiases
from training.carried import regroup_rows
from training.checkpoint import Checkpoint, Progress, step_folder
from training.data.loader import Loader, count_tokens, validation_batches
from training.engine import Engine, join_processes
from training.layers.attention import choose_kernel
from training.layers.block import PlainBlock
from training.layout import DTYPES, Layout
from training.loop import Callback, train
from training.models import build_model
from training.models.transformer import block_type
from training.phase import Phase, phases_of
from training.schedule import Horizon


def run_training(config: Config, layouts: Sequence[Layout], checkpoint: Checkpoint | None) -> None:
    """Called on every process of a joined group, with a layout for each phase."""
    run = RunFolder.of(config)
    progress = checkpoint.marker.progress.model_copy(deep=True) if checkpoint else Progress(horizons=[])
    assert config.train.steps is not None, "the launcher turns epochs into steps"
    if not progress.horizons or progress.horizons[-1].steps != config.train.steps:
        progress.horizons.append(Horizon(progress.step, config.train.steps))
    with ExitStack() as stack:
        is_first = dist.get_rank() == 0
        mirror = stack.enter_context(closing(WeightsAndBiases(config, run, progress.step))) if is_first else None
        for phase, layout in zip(phases_of(config, progress.horizons), layouts, strict=True):
            if progress.step in phase.steps:
                # Each phase has an engine of its own, which starts from the checkpoint that ends the one before.
                with closing(start_engine(config, phase, layout, progress, checkpoint)) as engine:
                    _train_phase(config, engine, mirror)
                dist.barrier()
                checkpoint = Checkpoint.open(step_folder(run, progress.step), verify=False)
            elif is_first and not phase.steps:
                events.notice(f"Phase {phase.index + 1} is left out: its share of so few steps is none.")


def _train_phase(config: Config, engine: Engine, mirror: Callback | None) -> None:
    run = RunFolder.of(config)
    manifest, settings = Manifest.of(run), engine.config.train
    place = engine.layout, dist.get_rank(), engine.phase.index
    callbacks: list[Callback] = [Validation(engine, validation_batches(manifest, run, settings.eval_examples, *place))]
    if mirror:
        _describe(engine)
        callbacks += [MetricsLog(engine, run.metrics, mirror), ProgressReport(engine)]
    # Last, so that a step's row is logged before its checkpoint exists.
    callbacks.append(Checkpointing(engine, config, manifest))
    train(engine, Loader(manifest, run, settings.batch_size, *place), callbacks)


def start_engine(
    config: Config, phase: Phase, layout: Layout, progress: Progress, checkpoint: Checkpoint | None
) -> Engine:
    run = RunFolder.of(config)
    manifest = Manifest.of(run)
    vocab_size = manifest.load_tokenizer(run).vocab_size
    model = build_model(phase.config, vocab_size)
    if checkpoint:
        checkpoint.load_weights(model)
    else:
        model.fit_to_corpus(lambda: count_tokens(manifest, run, vocab_size))
    engine = Engine(model, phase, layout, progress)
    if checkpoint:
        with checkpoint.tensors() as readers:
            engine.restore_optimizer(readers)
            if progress.phase == phase.index:
                share = phase.config.train.batch_size // layout.processes
                rows = range(dist.get_rank() * share, (dist.get_rank() + 1) * share)
                engine.carried.update(regroup_rows(readers, rows, layout.micro_batch_size, engine.device))
    progress.phase = phase.index
    return engine


def _describe(engine: Engine) -> None:
    model, layout, phase = engine.config.model, engine.layout, engine.phase
    parameters = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in engine.model.parameters())
    kernel = choose_kernel(engine.device, DTYPES[layout.precision], model.head_width, model.attention_dropout)
    if block_type(model, 0) is not PlainBlock or isinstance(engine.config.objective, UnifiedObjective):
        kernel = "sdpa"
    part = f"Phase {phase.index + 1}, to step {phase.steps.stop:,}. " if phase.is_one_of_several else ""
    events.notice(
        f"{part}Training {parameters:,} parameters on {layout.processes} × {layout.device}: ZeRO {layout.zero}, "
        f"{layout.precision}, micro-batches of {layout.micro_batch_size}, attention by {kernel}."
    )


def main(root: str, rendezvous: str, layouts_json: str, checkpoint: str = "") -> None:
    rank = int(os.environ["RANK"])
    events.end_with_launcher()
    gc.freeze()  # DeepSpeed collects often, and would walk all that torch imported each time.
    # The launcher's request to stop unwinds the stack, which lets Weights & Biases write out its rows.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with events.reporting_failure(f"Training process {rank}"):
        layouts = [Layout(**layout) for layout in json.loads(layouts_json)]
        join_processes(layouts[0].device, rendezvous, rank, layouts[0].processes)
        # The launcher has checked the checkpoint's hashes.
        run_training(
            open_run(root)[0], layouts, Checkpoint.open(Path(checkpoint), verify=False) if checkpoint else None
        )
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
