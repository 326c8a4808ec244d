"""Finding the paths in a run's own `config.yaml` after its folder, and those beside it, have moved."""

import json
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from pipeline.config.tree import Settings
from pipeline.errors import InputError
from pipeline.io.paths import is_remote, place
from pipeline.run.files import MOVES_LOG, has_run, markers_of
from pipeline.run.growing_files import read_growing


def relocated(written: Settings, path: Path, has_other_output: bool) -> Settings:
    """Returns the settings `written` in the resolved config at `path`, with the run's places as they are now.

    `has_other_output` says that the command names an `output`, which outranks the file's.
    """
    folder = path.parent if is_remote(path) else place(os.path.abspath(path.parent))
    before = str(written.get("output") or "")
    if path.name != "config.yaml" or before == str(folder) or not has_run(folder):
        return written
    if before and not has_other_output and not _was_at(folder, before):
        raise InputError(
            f"{path} has output={before}, yet it lies in the run {folder}. Add output={folder} to go on with that run, "
            f"or output={before} to work there."
        )
    settings = written | {"output": str(folder)}
    data, origin = written.get("data.dir"), written.get("fork_from")
    if data and (moved := _beside(str(data), before, folder)) and _has_shards(moved, folder, place(str(data))):
        settings["data.dir"] = str(moved)
    if origin and (moved := _beside(str(origin), before, folder)) and has_run(moved.parent.parent):
        parent = place(str(origin)).parent.parent
        if not has_run(parent) or _manifest(parent) == _manifest(moved.parent.parent):  # It was moved, or copied.
            settings["fork_from"] = str(moved)
    return settings


def _beside(path: str, before: str, folder: Path) -> Path | None:
    """What lies to `folder` as `path` lay to `before`."""
    old, new, parts = before.split("/"), str(folder).split("/"), path.split("/")
    shared = sum(takewhile(bool, map(operator.eq, old, parts)))
    kept = len(new) - (len(old) - shared)
    if not shared or kept < (3 if is_remote(folder) else 1):  # A URL's bucket is its third part.
        return None
    return place("/".join(new[:kept] + parts[shared:]))


def _was_at(folder: Path, output: str) -> bool:
    """Whether `output` is this run's folder by another name, or a place where a command has worked on it."""
    if not is_remote(folder) and os.path.realpath(os.path.expanduser(output)) == os.path.realpath(folder):
        return True
    if (moves := folder / "logs" / MOVES_LOG).is_file() and json.dumps(output).encode() in read_growing(moves):
        return True
    return any(record.get("config", {}).get("output") == output for record in _records(markers_of(folder)))


def _has_shards(moved: Path, folder: Path, original: Path) -> bool:
    """Whether `moved` has the shards of the run in `folder`. A shard's name is a hash of what it holds."""
    manifest = _manifest(folder)
    listed = (shard["store"]["path"] for shard in manifest.get("shards", []))  # in version 1
    first = manifest.get("shard_table", {}).get("first_store") or next(listed, None)
    return bool(first and (moved / first).is_file()) or (moved.is_dir() and not original.exists())


def _manifest(folder: Path) -> dict[str, Any]:
    return next(_records(markers_of(folder)[:1]), {})


def _records(markers: list[Path]) -> Iterator[dict[str, Any]]:
    """As plain JSON, since a marker's class needs the config that is being read."""
    for marker in markers:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            if isinstance(record := json.loads(marker.read_bytes()), dict):
                yield record
