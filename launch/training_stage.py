"""Deciding where a run's training stands, and taking it to its end and its export."""

import math
import shlex
from dataclasses import dataclass
from typing import Self

from launch.display import say
from launch.local import train_locally
from pipeline.config.changes import refuse_training_changes
from pipeline.config.schema import Config
from pipeline.errors import DamagedError, InputError
from pipeline.metrics import read_metrics
from pipeline.run_folder import RunFolder
from pipeline.shards.manifest import Manifest
from training.checkpoint import Checkpoint, latest_checkpoint
from training.export.architectures import architecture_of
from training.export.folder import export_model, holds_export
from training.layout import Layout, choose_layout, fastest_precision
from training.trained import load_trained


def with_steps(config: Config, manifest: Manifest) -> Config:
    """Turns `train.epochs` into steps."""
    if config.train.epochs is None:
        return config
    steps = math.ceil(config.train.epochs * manifest.totals("train")["examples"] / config.train.batch_size)
    return config.updated("train", steps=steps, epochs=None)


@dataclass(frozen=True)
class TrainingPlan:
    layout: Layout
    checkpoint: Checkpoint | None

    @classmethod
    def of(cls, config: Config, manifest: Manifest | None) -> Self:
        """Raises whatever can be known before any work."""
        run = RunFolder.of(config)
        checkpoint = latest_checkpoint(run)
        if checkpoint:
            if manifest is None or manifest.fingerprint != checkpoint.marker.data:
                raise DamagedError(f"{run.manifest} is missing, or not the one this run was trained on. Restore it.")
            refuse_training_changes(checkpoint.marker.config, with_steps(config, manifest))
        return cls(choose_layout(config, checkpoint.marker.layout if checkpoint else None), checkpoint)

    def carry_out(self, config: Config) -> None:
        run, layout = RunFolder.of(config), self.layout
        if self.checkpoint:
            earlier = self.checkpoint.marker
            if earlier.progress.step == config.train.steps:
                say(f"Training is done, at step {config.train.steps:,}. Raise train.steps to extend it.")
                return
            say(f"Resuming from step {earlier.progress.step:,} of {config.train.steps:,}.")
            changes = [
                f"{key} {old} → {new}"
                for (key, old), (_, new) in zip(earlier.layout, layout, strict=True)
                if old != new
            ]
            if changes:
                say(f"The layout has changed ({', '.join(changes)}), so the run goes on alike but not bit for bit.")
        elif read_metrics(run.metrics):
            say("Starting from step 0: the last attempt ended before its first checkpoint.")
        if layout.device == "cpu" and layout.precision not in ("fp32", fastest_precision("cpu")):
            say(f"This CPU emulates {layout.precision}, which is far slower than train.precision=auto.")
        train_locally(run, layout, self.checkpoint.folder if self.checkpoint else None)
        last = read_metrics(run.metrics)[-1]
        losses = ", ".join(f"{name} {last[name]:.3f}" for name in ("loss", "valid_loss") if last.get(name) is not None)
        say(f"Trained to step {last['step']:,}: {losses}.")


def can_export(config: Config) -> bool:
    try:
        architecture_of(config)
    except InputError as error:
        say(str(error))
        return False
    return True


def provide_export(config: Config) -> None:
    run = RunFolder.of(config)
    if not holds_export(run.export, config.train.steps or 0):
        export_model(load_trained(str(run.root)), run.export)
    say(f"Try: maskwright fill-mask {shlex.quote(str(run.root))} 'The capital of France is [MASK].'")
