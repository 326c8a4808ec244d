"""The one training loop. It knows nothing of recipes."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from pipeline.errors import Failure
from training.data.loader import Loader
from training.engine import Engine
from training.schedule import learning_rate

Row = dict[str, float]

# Called after each step, in order, with that step's metrics, to which it may add.
Callback = Callable[[Row], None]

# Enough for an fp16 loss scale to fall from its start to 1.
_MOST_SKIPS_IN_A_ROW = 25


class Diverged(Failure):
    def __init__(self, symptom: str, engine: Engine) -> None:
        resume = ", or resume this one with train.precision=fp32" if engine.layout.precision == "fp16" else ""
        super().__init__(f"{symptom} at step {engine.progress.step}. Start a run with a lower train.lr{resume}.")


def train(engine: Engine, loader: Loader, callbacks: Sequence[Callback]) -> None:
    """To the end of the engine's phase."""
    progress, phase = engine.progress, engine.phase
    skips_in_a_row = 0
    with closing(loader.prefetch(range(progress.step - phase.steps.start, len(phase.steps)))) as steps:
        started = time.perf_counter()
        for batches in steps:
            lr = learning_rate(engine.config.train, progress.horizons, progress.step + 1)
            tokens_before = progress.tokens
            measured = engine.train_step(batches, lr)
            skips_in_a_row = 0 if math.isfinite(measured["grad_norm"]) else skips_in_a_row + 1
            if skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
                raise Diverged(f"The gradient has not been finite for {skips_in_a_row} steps", engine)
            if progress.step == phase.steps.stop and not math.isfinite(measured["loss"]):
                raise Diverged("The loss is not finite", engine)
            speed = (progress.tokens - tokens_before) / (time.perf_counter() - started)
            row = {"step": progress.step, **measured, "lr": lr, "tokens": progress.tokens, "tokens_per_second": speed}
            if phase.is_one_of_several:
                row["phase"] = phase.index + 1
            for callback in callbacks:
                callback(row)
            started = time.perf_counter()


def is_due(engine: Engine, every: int) -> bool:
    """Whether the step just taken is a multiple of `every`, or the last of its phase."""
    return engine.progress.step % every == 0 or engine.progress.step == engine.phase.steps.stop
