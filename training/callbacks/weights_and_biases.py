"""Mirrors the logged metrics to Weights & Biases. Its failures never stop training."""

import netrc
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import requests
import wandb

from pipeline import events
from pipeline.config.schema import Config
from pipeline.run_folder import RunFolder
from pipeline.storage import write_text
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


class WeightsAndBiases:
    def __init__(self, config: Config, run: RunFolder) -> None:
        self._run: Any = None
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self._tolerating_failure():
            mode: Any = choose_mode(config.wandb.mode)
            if mode == "disabled":
                return
            # One id for the life of the run folder, so that a resumed run continues the same charts.
            id_file = run.logs / "wandb-id"
            if not id_file.is_file():
                write_text(id_file, uuid.uuid4().hex[:12])
            self._run = wandb.init(
                project=config.wandb.project,
                name=run.root.name,
                id=id_file.read_text(),
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=run.logs,
                config=config.model_dump(mode="json"),
                allow_val_change=True,
                settings=wandb.Settings(console="off", silent=True, init_timeout=_START_SECONDS),
            )
            # Our own axis: W&B drops a row whose step is below one that it has seen, as after a resume.
            self._run.define_metric("*", step_metric="step")
            events.notice(f"Weights & Biases: {self._run.url if mode == 'online' else f'offline, in {run.logs}/wandb'}")

    def __call__(self, row: Row) -> None:
        if self._run:
            with self._tolerating_failure():
                self._run.log(row)

    def close(self) -> None:
        if self._run:
            with self._tolerating_failure():
                self._run.finish()

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            events.notice(f"Going on without Weights & Biases ({error}). metrics.jsonl has every row.")
