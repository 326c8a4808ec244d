"""Saves checkpoints and removes the old ones."""

import torch.distributed as dist

from pipeline.config.schema import Config
from pipeline.run_folder import RunFolder
from pipeline.shards.manifest import Manifest
from training.carried import name_rows
from training.checkpoint import CheckpointMarker, prune, save_checkpoint, step_folder
from training.engine import Engine
from training.loop import Row, is_due


class Checkpointing:
    def __init__(self, engine: Engine, config: Config, manifest: Manifest) -> None:
        """`config` is the whole run's."""
        self._engine, self._config, self._run, self._manifest = engine, config, RunFolder.of(config), manifest

    def __call__(self, row: Row) -> None:
        engine, train = self._engine, self._engine.config.train
        if not is_due(engine, train.checkpoint_every):
            return
        folder = step_folder(self._run, engine.progress.step)
        marker = CheckpointMarker(
            config=self._config,
            data=self._manifest.fingerprint,
            tokenizer=self._manifest.tokenizer,
            layout=engine.layout,
            progress=engine.progress,
            files=[],
        )
        save_checkpoint(
            folder, engine.gather_state(), name_rows(engine.carried, engine.layout.micro_batch_size), marker
        )
        if train.keep_checkpoints and dist.get_rank() == 0:
            prune(self._run, folder, train.keep_checkpoints)
