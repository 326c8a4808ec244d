"""Adds `valid_loss` and its terms to a step's metrics."""

from training.data.batch import Batch
from training.engine import Engine
from training.loop import Row, is_due


class Validation:
    def __init__(self, engine: Engine, batches: list[tuple[Batch, bool]]) -> None:
        self._engine, self._batches = engine, batches

    def __call__(self, row: Row) -> None:
        if self._batches and is_due(self._engine, self._engine.config.train.eval_every):
            row |= {f"valid_{name}": value for name, value in self.measure().items()}

    def measure(self) -> dict[str, float]:
        return self._engine.evaluate(self._batches)
