"""Adds the scores of the tasks under `evals` to a step's metrics."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.run import events
from pipeline.run.folder import RunFolder
from pipeline.run.metrics import SCORES_PREFIX
from pipeline.tasks.eval_sets import StoredEvals
from pipeline.tokenizer.base import Tokenizer
from training.callbacks.control import Control
from training.distributed.processes import side_group
from training.distributed.replica import Replica
from training.engine import Engine
from training.evaluation.scorers import NotFinite, Scorer, scorer_of
from training.evaluation.task_metrics import Scores
from training.inference.load_model import Trained
from training.loop import Row, is_due
from training.models.build import build_model
from training.monitoring.heartbeat import count_pass

_COUNTS = ("records", "unknown_pairs", "documents")  # These are the same at every step.
_SECONDS_BETWEEN_LOOKS = 0.2


class _MustStop(Exception):
    """Ends a process's share of the scoring, as the run is about to stop."""


class Evals:
    """The callback that scores each task when it is due. All processes run the model, and the first gets the scores.

    It runs `evaluate`'s code on a replica, so it reads the training state and changes none of it.
    """

    def __init__(self, engine: Engine, config: Config, tokenizer: Tokenizer, control: Control) -> None:
        """`config` is the whole run's."""
        self._engine, self._config, self._tokenizer, self._control = engine, config, tokenizer, control
        self._group = side_group("evals")
        self._scorers: dict[str, tuple[int, Scorer]] = {}
        run = RunFolder.of(config)
        with self._replica() as trained:
            for found in StoredEvals.load(run.evals).sets:
                title, every = found.settings.title, found.settings.every or int(engine.config.train.eval_every)
                try:
                    self._scorers[title] = every, scorer_of(trained, found, lambda one: one.read(run.eval_corpora))
                except InputError as error:
                    raise InputError(f"evals, {title}: {error}") from None

    def __call__(self, row: Row) -> None:
        due = {title: scorer for title, (every, scorer) in self._scorers.items() if is_due(self._engine, every)}
        if not due:
            return
        for title, shares in self._run(due).items():
            heading = f"Step {self._engine.progress.step:,}, {title}"
            try:
                scores = None if shares is None else self._scores(due[title], shares)
            except NotFinite:  # Whether to roll back is for the guard against divergence to say.
                events.notice(f"{heading}: not scored, as the model's outputs are not finite.")
                continue
            if scores is None:
                events.notice(f"{heading}: not scored, so as to stop in time. `maskwright evaluate` can score it.")
                continue
            scores = {name: value for name, value in scores.items() if name not in _COUNTS}
            row |= {f"{SCORES_PREFIX}{title}/{name}": value for name, value in scores.items()}
            events.notice(f"{heading}: {', '.join(f'{name} {value:.4g}' for name, value in scores.items())}.")

    @contextmanager
    def _replica(self) -> Iterator[Trained]:
        """A new one each time, as a model may keep what it has derived from its weights."""
        engine, tokenizer = self._engine, self._tokenizer
        with torch.device("meta"):
            model = build_model(engine.config, tokenizer.vocab_size).eval()
        model.attach_run(tokenizer, RunFolder.of(self._config))
        with Replica(model, engine.model, engine.state.final_weight).filled():
            yield Trained(self._config, engine.progress.step, model, tokenizer, phase=engine.phase.index)

    def _run(self, due: dict[str, Scorer]) -> dict[str, list[Any] | None]:
        """Deals out the parts of all tasks. Returns to the first process each task's shares, or None if cut short."""
        rank, processes = dist.get_rank(), dist.get_world_size()
        own: dict[str, list[Any]] = {}
        with self._replica() as trained, suppress(_MustStop):
            dealt = 0
            for title, scorer in due.items():
                numbers = range((rank - dealt) % processes, scorer.num_parts, processes)
                own[title] = [scorer.run_share(trained, numbers, self._go_on)] if numbers else []
                dealt += scorer.num_parts
        gathered: list[Any] | None = [None] * processes if rank == 0 else None
        dist.gather_object(own, gathered, 0, self._group)
        if gathered is None:
            return {}
        whole = set(due).intersection(*gathered)
        return {title: [share for one in gathered for share in one[title]] if title in whole else None for title in due}

    def _go_on(self, _done: float) -> None:
        count_pass()
        if self._control.cannot_wait():
            raise _MustStop

    def _scores(self, scorer: Scorer, shares: list[Any]) -> Scores | None:
        """None if the run must stop first. A probe can take minutes to fit, which is not to be taken for a hang."""
        pool = ThreadPoolExecutor(1)
        scores = pool.submit(scorer.combine, shares)
        pool.shutdown(wait=False)
        while not wait([scores], _SECONDS_BETWEEN_LOOKS).done:
            if self._control.cannot_wait():
                return None
            count_pass()
        return scores.result()
