"""The settings that may hold a secret under any name, and that a run folder therefore only refers to.

Each value is kept in a file of the user's own, outside the run. `launch.withheld` has those files' names. A job needs
none of them, as its script hands it what it uses.
"""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.config.launch import PRIVATE_NAME
from pipeline.config.schema import Config
from pipeline.config.tree import Settings, nest, settings_of
from pipeline.config.variables import VARIABLE, names_in
from pipeline.errors import InputError
from pipeline.io.cache import cache_folder
from pipeline.io.home import can_write, state_folder
from pipeline.io.storage import staged
from pipeline.messages import PASSWORD_IN_URL, PRIVATE_VARIABLE, TOKEN_IN_HUB_PATH

# They hold text of any kind, which we only hand on.
PRIVATE_KEYS = (
    "launch.env",
    "launch.setup",
    "launch.directives",
    "launch.pod_patch",
    "launch.ssh_options",
    "launch.preprocess.directives",
    "launch.preprocess.pod_patch",
    "preprocess.options",
)
# A job's script sets it, once it has carried out `launch.setup` and `launch.env`. It holds `preprocess.options`.
JOB_VARIABLE = "MASKWRIGHT_JOB_OPTIONS"
MARK = "<withheld>"
_REFERENCES = "launch.withheld"


def withhold(config: Config) -> dict[str, Any]:
    """Returns the settings for a run's config.yaml. The private values go into the user's own files."""
    settings = settings_of(config)
    references = settings.pop(_REFERENCES)
    for key in PRIVATE_KEYS:
        if key not in references and settings[key] and not _only_names_variables(settings[key]):
            references[key] = _keep(json.dumps(settings[key]))
    settings = {key: value for key, value in settings.items() if key not in references}
    return nest(settings | {_REFERENCES: references})


def _only_names_variables(value: Any) -> bool:
    return isinstance(value, dict) and all(re.fullmatch(VARIABLE, str(one)) for one in value.values())


def _folders() -> Iterator[Path]:
    yield Path(state_folder(), "withheld")
    yield cache_folder() / f"withheld-{os.getuid()}"


def _keep(text: str) -> str:
    """Returns its file's name, which is random: against a hash, one could try out passwords."""
    folder = next((folder for folder in _folders() if can_write(str(folder))), None)
    if folder is None:
        raise InputError(f"{state_folder()} is read-only. Set XDG_STATE_HOME to a folder of your own.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for path in sorted(folder.glob("*.json")):
        with suppress(OSError):
            if path.read_bytes() == text.encode():
                return path.stem
    with staged(path := folder / f"{uuid.uuid4().hex}.json") as temporary:
        temporary.touch(0o600)
        temporary.write_text(text)
    return path.stem


def recall(written: Settings) -> Settings:
    """Returns the layer beneath a file's settings: its withheld values, and the references to those not found."""
    references = written.get(_REFERENCES)
    if not isinstance(references, dict):
        return {}
    if handed := os.environ.get(JOB_VARIABLE):
        options = {"preprocess.options": json.loads(handed)} if "preprocess.options" in references else {}
        return options | {_REFERENCES: references}
    found: Settings = {}
    for key in references.keys() & PRIVATE_KEYS:
        if not re.fullmatch(PRIVATE_NAME, str(references[key])):
            continue  # The schema refuses it.
        for folder in _folders():
            with suppress(OSError, ValueError):
                found[key] = json.loads((folder / f"{references[key]}.json").read_bytes())
                break
    return found | {_REFERENCES: {key: name for key, name in references.items() if key not in found}}


def refuse_if_missing(config: Config) -> None:
    """Raises InputError if a job is to start without its withheld values. Looking at a run needs none of them."""
    if config.launch.withheld and JOB_VARIABLE not in os.environ:
        raise InputError(
            f"This config withholds {', '.join(config.launch.withheld)}, and the values are not in {state_folder()}, "
            "as another user or machine started the run. Use the config that it was started from. Or give again all "
            "that it needs of those settings, and add launch.withheld=null to go without the rest."
        )


def refuse_passwords(settings: Settings) -> None:
    """Raises InputError for a URL with a login in a setting that is not withheld, as checkpoints would keep it."""
    for key, value in settings.items():
        if key not in PRIVATE_KEYS and PASSWORD_IN_URL.search(str(value)):
            raise InputError(
                f"{key} holds a URL with a password, which would be saved with the run. Take the login out of it, "
                "and give it by that service's own variables or files."
            )
        if key not in PRIVATE_KEYS and TOKEN_IN_HUB_PATH.search(str(value)):
            raise InputError(
                f"{key}: an hf:// path may end only in ?config=NAME, ?split=NAME or ?config=NAME&split=NAME. "
                "To give a token, set HF_TOKEN or run `hf auth login`."
            )


def private_variables(config: Config) -> dict[str, str]:
    """Returns the variable that tells a job's processes which values to keep out of their messages."""
    launch = config.launch
    assigned = re.findall(r"(?<![\w.-])([A-Za-z_]\w*)=", "\n".join(launch.setup), re.ASCII)
    names = [*launch.env, *assigned, *names_in(*launch.env.values(), *launch.setup, *config.preprocess.options)]
    inherited = os.environ.get(PRIVATE_VARIABLE, "").split()
    return {PRIVATE_VARIABLE: " ".join(dict.fromkeys(inherited + names))} if names else {}


def masked(config: Config) -> Config:
    """Returns the config with `MARK` for each private value, to show what a job's script looks like."""

    def marked(lines: list[str] | None) -> list[str] | None:
        return lines and [MARK] * len(lines)

    launch = config.launch
    job = {"directives": marked(launch.preprocess.directives), "pod_patch": None}
    return config.updated("preprocess", options=marked(config.preprocess.options)).updated(
        "launch",
        env=dict.fromkeys(launch.env, MARK),
        pod_patch={},
        preprocess=launch.preprocess.model_copy(update=job),
        **{name: marked(getattr(launch, name)) for name in ("setup", "directives", "ssh_options")},
    )


def as_shown(argument: str) -> str:
    """Returns a `key=value` argument, with `MARK` for a private value."""
    key = argument.partition("=")[0]
    is_private = any(f"{key}.".startswith(f"{private}.") for private in PRIVATE_KEYS)
    return f"{key}={MARK}" if is_private else TOKEN_IN_HUB_PATH.sub(rf"\1{MARK}", argument)
