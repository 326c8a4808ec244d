"""Saves checkpoints, removes the old ones, and ends a run that was asked to stop."""

from functools import partial

import torch.distributed as dist

from pipeline.config.schema import Config
from pipeline.errors import Stopped
from pipeline.run.folder import RunFolder
from pipeline.shards.manifest import Manifest
from training.callbacks.control import Control
from training.checkpoints.folder import CheckpointMarker
from training.checkpoints.recurrent_state import name_rows
from training.checkpoints.retention import prune
from training.checkpoints.saver import Saver
from training.engine import Engine
from training.loop import Row, is_due


class Checkpointing:
    """The callback that saves and prunes checkpoints, and raises `Stopped` once a stopping run is saved."""

    def __init__(self, engine: Engine, saver: Saver, control: Control, config: Config, manifest: Manifest) -> None:
        """`config` is the whole run's."""
        self._engine, self._saver, self._control = engine, saver, control
        self._config, self._manifest = config, manifest
        self._saved_step = engine.progress.step

    def __call__(self, row: Row) -> None:
        engine, control, train = self._engine, self._control, self._engine.config.train
        step, safe_step = engine.progress.step, engine.progress.safe_step(train.divergence_patience)
        self._saver.raise_failure()
        is_kept = train.keep_every and step % train.keep_every == 0
        if is_due(engine, train.checkpoint_every) or is_kept or control.save_is_due or control.stop_reason:
            self.save(row.get("valid_loss"))
        # Once more when the last save has proved good, which frees the one before it.
        if self._saved_step in (step, safe_step) and dist.get_rank() == 0:
            self._saver.then(partial(prune, RunFolder.of(self._config), train, safe_step))
        if control.stop_reason and step < engine.progress.horizons[-1].steps:
            self._saver.wait()
            outcome = f"Stopped by {control.stop_reason}, with step {step:,} saved."
            raise Stopped(f"{outcome} Run the same command to continue.")

    def save(self, valid_loss: float | None = None) -> None:
        """Starts to save a checkpoint of the current step in the background."""
        engine = self._engine
        engine.progress.first_saved_step = engine.progress.first_saved_step or engine.progress.step
        marker = CheckpointMarker(
            config=self._config,
            data=self._manifest.fingerprint,
            data_format=self._manifest.data_format,
            tokenizer=self._manifest.tokenizer,
            layout=engine.parallelism,
            progress=engine.progress,
            valid_loss=valid_loss,
            files=[],
        )
        rows = name_rows(engine.carried, engine.parallelism.micro_batch_size)
        self._saver.save([*engine.state.own_fragments(), *rows], marker)
        self._saved_step = engine.progress.step
