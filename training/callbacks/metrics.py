"""Chooses the steps to log, and logs them."""

from pathlib import Path

from pipeline.metrics import append_metrics, rewind_metrics
from training.engine import Engine
from training.loop import Callback, Row, is_due


class MetricsLog:
    def __init__(self, engine: Engine, path: Path, mirror: Callback) -> None:
        self._engine, self._path, self._mirror = engine, path, mirror
        rewind_metrics(path, engine.progress.step)

    def __call__(self, row: Row) -> None:
        if row["step"] == 1 or "valid_loss" in row or is_due(self._engine, self._engine.config.train.log_every):
            append_metrics(self._path, row)
            self._mirror(row)
