"""Deciding where a run's training stands, and taking it to its end and its export."""

import math
from dataclasses import dataclass
from typing import Self

from launch.display import say
from launch.local import train_locally
from pipeline.config.changes import refuse_training_changes
from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.metrics import read_metrics
from pipeline.run_folder import RunFolder
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from training.checkpoint import Checkpoint, latest_checkpoint
from training.export.architectures import architecture_of
from training.export.folder import export_model, holds_export
from training.layout import Layout, choose_layout, fastest_precision
from training.trained import load_trained


@dataclass(frozen=True)
class TrainingPlan:
    layouts: list[Layout]  # one for each phase
    checkpoint: Checkpoint | None

    @classmethod
    def of(cls, config: Config) -> Self:
        run = RunFolder.of(config)
        checkpoint = latest_checkpoint(run)
        if checkpoint is None and run.export.exists():
            raise InputError(
                f"{run.root} holds a trained model's export, but no checkpoint to continue from. "
                f"Choose a new output, or remove {run.export} to start over."
            )
        earlier = {checkpoint.marker.progress.phase: checkpoint.marker.layout} if checkpoint else {}
        return cls([choose_layout(phase, earlier.get(i)) for i, phase in enumerate(config.in_phases)], checkpoint)

    def settle(self, config: Config, manifest: Manifest) -> Config:
        """Turns `train.epochs` into steps, and refuses data or settings that the checkpoint was not trained with."""
        if config.train.epochs:
            passes_per_step = sum(
                share * phase.train.batch_size / manifest.totals(Dataset("train", index))["examples"]
                for index, (share, phase) in enumerate(zip(config.phase_shares, config.in_phases, strict=True))
            )
            steps = math.ceil(round(config.train.epochs / passes_per_step, 6))
            config = config.updated("train", steps=steps, epochs=None)
        if self.checkpoint:
            if manifest.fingerprint != self.checkpoint.marker.data:
                raise InputError(
                    f"{RunFolder.of(config).manifest} lists other data than this run was trained on. "
                    "Remove it and restore the corpus as it was, or choose a new output."
                )
            refuse_training_changes(self.checkpoint.marker.config, config)
        return config

    def carry_out(self, config: Config) -> None:
        run, layout = (
            RunFolder.of(config),
            self.layouts[self.checkpoint.marker.progress.phase if self.checkpoint else 0],
        )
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
            say("Starting from step 0: the last attempt left no checkpoint.")
        if layout.device == "cpu" and layout.precision not in ("fp32", fastest_precision("cpu")):
            say(f"This CPU emulates {layout.precision}, which is far slower than train.precision=auto.")
        train_locally(run, self.layouts, self.checkpoint.folder if self.checkpoint else None)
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


def provide_export(run: RunFolder) -> None:
    trained = load_trained(str(run.root))
    if not holds_export(run.export, trained):
        export_model(trained, run.export)
