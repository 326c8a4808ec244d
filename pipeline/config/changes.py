"""Which settings may change between two starts of one run."""

import json
from collections.abc import Callable
from typing import Any

from pipeline.config.schema import Config
from pipeline.config.tree import settings_of
from pipeline.errors import InputError

_SHAPE_THE_DATA = ("corpus", "seed", "tokenizer.", "data.", "objective.")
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
    _refuse(before, now, lambda key: key.startswith(_SHAPE_THE_DATA), "data that was prepared")


def refuse_training_changes(before: Config, now: Config) -> None:
    extended = (now.train.steps or 0) >= (before.train.steps or 0)

    def is_fixed(key: str) -> bool:
        return key.startswith(_SHAPE_THE_TRAINING) and not (key == "train.steps" and extended)

    _refuse(before, now, is_fixed, "a run that was trained")


def training_identity(config: Config) -> dict[str, Any]:
    """The training settings that stay the same for the whole life of a run."""
    free = {*_FREE, "train.steps"}
    return {
        key: value
        for key, value in settings_of(config).items()
        if key.startswith(_SHAPE_THE_TRAINING) and key not in free
    }


def _refuse(before: Config, now: Config, is_fixed: Callable[[str], bool], holding: str) -> None:
    old, new = settings_of(before), settings_of(now)
    changes = [
        f"  {key}: was {_show(old.get(key))}, now {_show(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key) and key not in _FREE and is_fixed(key)
    ]
    if changes:
        header = f"{now.output} holds {holding} with other settings:"
        raise InputError("\n".join([header, *changes, "Restore them to continue it, or choose a new output."]))


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
