"""One training process: it puts the engine, the loader and the callbacks together, and runs the loop."""

import os
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import torch.distributed as dist

from pipeline import events
from pipeline.config.schema import Config
from pipeline.run_folder import RunFolder, open_run
from pipeline.shards.manifest import Manifest
from training.callbacks.checkpointing import Checkpointing
from training.callbacks.metrics import MetricsLog
from training.callbacks.progress import ProgressReport
from training.callbacks.validation import Validation
from training.callbacks.weights_and_biases import WeightsAndBiases
from training.checkpoint import Checkpoint, Progress
from training.data.loader import Loader, validation_batches
from training.engine import Engine, join_processes
from training.layers.attention import choose_kernel
from training.layout import DTYPES, Layout
from training.loop import Callback, train
from training.models import build_model
from training.schedule import Horizon


def run_training(config: Config, layout: Layout, checkpoint: Checkpoint | None) -> None:
    """Called on every process of a joined group."""
    run = RunFolder.of(config)
    manifest = Manifest.of(run)
    rank = dist.get_rank()
    loader = Loader(manifest, run, config.train.batch_size, layout, rank)
    with ExitStack() as stack:
        engine = stack.enter_context(
            closing(start_engine(config, manifest.load_tokenizer(run).vocab_size, layout, checkpoint))
        )
        callbacks: list[Callback] = [
            Validation(engine, validation_batches(manifest, run, config.train.eval_examples, layout, rank))
        ]
        if rank == 0:
            _describe(engine)
            mirror = stack.enter_context(closing(WeightsAndBiases(config, run, engine.progress.step)))
            callbacks += [MetricsLog(engine, run.metrics, mirror), ProgressReport(engine)]
        # Last, so that a step's row is logged before its checkpoint exists.
        callbacks.append(Checkpointing(engine, run, manifest))
        train(engine, loader, callbacks)


def start_engine(config: Config, vocab_size: int, layout: Layout, checkpoint: Checkpoint | None) -> Engine:
    model = build_model(config, vocab_size)
    progress = checkpoint.marker.progress.model_copy(deep=True) if checkpoint else Progress(horizons=[])
    assert config.train.steps is not None, "the launcher turns epochs into steps"
    if not progress.horizons or progress.horizons[-1].steps != config.train.steps:
        progress.horizons.append(Horizon(progress.step, config.train.steps))
    if checkpoint:
        checkpoint.load_weights(model)
    engine = Engine(model, config, layout, progress)
    if checkpoint:
        with checkpoint.tensors() as read:
            engine.restore_optimizer(read)
    return engine


def _describe(engine: Engine) -> None:
    model, layout = engine.config.model, engine.layout
    parameters = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in engine.model.parameters())
    kernel = choose_kernel(engine.device, DTYPES[layout.precision], model.head_width, model.attention_dropout)
    events.notice(
        f"Training {parameters:,} parameters on {layout.processes} × {layout.device}: ZeRO {layout.zero}, "
        f"{layout.precision}, micro-batches of {layout.micro_batch_size}, attention by {kernel}."
    )


def main(root: str, rendezvous: str, layout_json: str, checkpoint: str = "") -> None:
    rank = int(os.environ["RANK"])
    events.end_with_launcher()
    # The launcher's request to stop unwinds the stack, which lets Weights & Biases write out its rows.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with events.reporting_failure(f"Training process {rank}"):
        layout = Layout.model_validate_json(layout_json)
        join_processes(layout.device, rendezvous, rank, layout.processes)
        # The launcher has checked the checkpoint's hashes.
        run_training(open_run(root)[0], layout, Checkpoint.open(Path(checkpoint), verify=False) if checkpoint else None)
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
