"""Which settings may change between two starts of one run."""

import json
from typing import Any

from pipeline.config.schema import Config
from pipeline.config.tree import Settings, settings_of
from pipeline.errors import InputError

_SHAPE_THE_DATA = ("corpus", "seed", "tokenizer.", "data.", "objective.", "phases")
_SHAPE_THE_TRAINING = ("model.", "train.")

# These say where and how the work is done, or how it is watched. A new key is fixed until it is listed here.
_FREE = {
    "data.dir",
    "train.zero",
    "train.precision",
    "train.micro_batch_size",
    "train.log_every",
    "train.eval_every",
    "train.eval_examples",
    "train.checkpoint_every",
    "train.keep_checkpoints",
}


def refuse_data_changes(before: Config, now: Config) -> None:
    _refuse(_fixed(before, _SHAPE_THE_DATA), _fixed(now, _SHAPE_THE_DATA), f"{now.output} holds data that was prepared")


def refuse_training_changes(before: Config, now: Config) -> None:
    old, new = training_identity(before), training_identity(now)
    if (now.train.steps or 0) < (before.train.steps or 0):
        old["train.steps"], new["train.steps"] = before.train.steps, now.train.steps
    _refuse(old, new, f"{now.output} holds a run that was trained")


def training_identity(config: Config) -> Settings:
    """The training settings that stay the same for the whole life of a run."""
    settings = _fixed(config, _SHAPE_THE_TRAINING)
    del settings["train.steps"]  # It may grow.
    return settings


def _fixed(config: Config, prefixes: tuple[str, ...]) -> Settings:
    return {key: value for key, value in settings_of(config).items() if key.startswith(prefixes) and key not in _FREE}


def _refuse(old: Settings, new: Settings, holding: str) -> None:
    changes = [
        f"  {key}: was {_show(old.get(key))}, now {_show(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if changes:
        header = f"{holding} with other settings:"
        raise InputError("\n".join([header, *changes, "Restore them to continue it, or choose a new output."]))


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
