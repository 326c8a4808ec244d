"""The settings that are paths, and making them absolute."""

import os
from typing import Any

from pipeline.config.kinds import side_file_keys
from pipeline.config.source import WEIGHTS_KEY, as_sources
from pipeline.config.tree import SOURCE_KEYS, Settings
from pipeline.errors import InputError
from pipeline.hub.datasets import is_on_hub, pinned
from pipeline.io.paths import place


def path_keys() -> list[str]:
    """Returns the keys whose text is one path, other than those of sources and tasks."""
    return ["output", "fork_from", "data.dir", "tokenizer.add_tokens", "tokenizer.add_special_tokens", *_local_keys()]


def _local_keys() -> list[str]:
    return [*side_file_keys(), "launch.hostfile"]


def absolute(key: str, path: Any) -> Any:
    """Returns a setting's path in full, and refuses a URL where the file must be local."""
    if not isinstance(path, str | int) or path == "":
        return path  # The schema refuses it.
    if "://" in str(path):
        if key in _local_keys():
            raise InputError(f"{key}={path} is a URL, and must be a local file. Copy it.")
        place(str(path))  # Refuses a scheme that we cannot use.
        return str(path).rstrip("/")
    return os.path.abspath(os.path.expanduser(str(path)))


def _of_source(key: str, path: Any) -> Any:
    """A dataset on the hub gets its commit here, so that every worker and every restart is given the same."""
    return pinned(path) if isinstance(path, str) and is_on_hub(path) else absolute(key, path)


def resolve_paths(settings: Settings) -> Settings:
    """Makes paths absolute, and hands a key such as `corpus.field` to every source."""
    settings = dict(settings)
    for key in path_keys():
        if key in settings:
            settings[key] = absolute(key, settings[key])
    for key in SOURCE_KEYS:
        names = [name for name in settings if name.startswith(f"{key}.") and name != WEIGHTS_KEY]
        shared = {name[len(key) + 1 :]: settings.pop(name) for name in names}
        sources = [_laid_over(source, shared) for source in as_sources(settings.get(key)) or ([{}] if shared else [])]
        settings[key] = [
            source | {name: _of_source(key, source.get(name)) for name in ("path", "parallel")} for source in sources
        ]
    return settings


def _laid_over(source: Settings, shared: Settings) -> Settings:
    """A key such as `corpus.curate.min_chars` leaves the source's other filters as they are."""
    source = dict(source)
    for key, value in shared.items():
        name, _, inner = key.partition(".")
        own = source.get(name)
        source[name] = (own if isinstance(own, dict) else {}) | {inner: value} if inner else value
    return source
