"""Mirrors the logged metrics to Weights & Biases. Its failures never stop training."""

import netrc
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import requests
import wandb

from pipeline import events
from pipeline.config.schema import Config
from pipeline.metrics import read_metrics
from pipeline.run_folder import RunFolder
from pipeline.storage import Marker
from training.loop import Row

_REACH_SECONDS = 3
_START_SECONDS = 30


def choose_mode(setting: str) -> str:
    if setting != "auto":
        return setting
    if mode := os.environ.get("WANDB_MODE"):
        return mode
    url = wandb.setup().settings.base_url
    return "online" if _is_logged_in(url) and _is_reachable(url) else "offline"


def _is_logged_in(url: str) -> bool:
    try:
        return bool(os.environ.get("WANDB_API_KEY") or netrc.netrc(os.environ.get("NETRC")).hosts[urlsplit(url).netloc])
    except (OSError, KeyError, netrc.NetrcParseError):
        return False


def _is_reachable(url: str) -> bool:
    try:
        requests.head(url, timeout=_REACH_SECONDS)
    except requests.RequestException:
        return False
    return True


class WandbState(Marker):
    id: str  # One for the life of the run folder, so that a resumed run continues the same charts.
    written_step: int = 0  # The client is known to have written out the rows up to here.


class WeightsAndBiases:
    def __init__(self, config: Config, run: RunFolder, step: int) -> None:
        self._run: Any = None
        self._state_path = run.logs / "wandb.json"
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self._tolerating_failure():
            mode: Any = choose_mode(config.wandb.mode)
            if mode == "disabled":
                return
            if not self._state_path.is_file():
                WandbState(id=uuid.uuid4().hex[:12]).save(self._state_path)
            self._state = WandbState.load(self._state_path)
            self._run = wandb.init(
                project=config.wandb.project,
                name=run.root.name,
                id=self._state.id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=run.logs,
                config=config.model_dump(mode="json"),
                allow_val_change=True,
                settings=wandb.Settings(console="off", silent=True, init_timeout=_START_SECONDS),
            )
            # Our own axis: W&B drops a row whose step is below one that it has seen, as after a resume.
            self._run.define_metric("*", step_metric="step")
            # A client that was killed loses what it had buffered. A row sent twice only repeats a point.
            for row in read_metrics(run.metrics):
                if self._state.written_step < row["step"] <= step:
                    self(row)
            events.notice(f"Weights & Biases: {self._run.url if mode == 'online' else f'offline, in {run.logs}/wandb'}")

    def __call__(self, row: Row) -> None:
        if self._run:
            with self._tolerating_failure():
                self._run.log(row)
                self._state.written_step = int(row["step"])

    def close(self) -> None:
        if self._run:
            with self._tolerating_failure():
                self._run.finish(exit_code=1 if sys.exception() else 0)
                self._state.save(self._state_path)

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            events.notice(f"Going on without Weights & Biases ({error}). metrics.jsonl has every row.")
