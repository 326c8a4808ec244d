"""Which version of the prepared data a job writes: the newest, unless it builds on data of an earlier one."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from pipeline.config.schema import Config
from pipeline.io.paths import children, is_remote, place
from pipeline.io.storage import check_format_version
from pipeline.run.files import KEY, markers_of
from pipeline.run.folder import RunFolder

DATA_FORMAT = 2


def data_format_of(config: Config) -> int:
    """Returns the format of the run's own data, or else of its parent's, or else of the store that it is to share.

    Manifests, checkpoints and the store's markers all record it, so the answer stays the same while any is left.
    """
    run = RunFolder.of(config)
    parent = [place(config.fork_from) / "checkpoint.json"] if config.fork_from else []
    for path in chain(markers_of(run.root), parent, _store_markers(run.shards / "store")):
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, AttributeError):
            found = json.loads(path.read_bytes()).get("data_format", 1)
            check_format_version(found, DATA_FORMAT, path)
            return found
    return DATA_FORMAT


def _store_markers(store: Path) -> Iterator[Path]:
    """The markers that lie directly in the folder. A disk's is listed only as far as they are asked for."""
    if is_remote(store):
        yield from (path for path in children(store) if re.fullmatch(rf"{KEY}\.json", path.name))
    elif store.is_dir():
        with os.scandir(store) as entries:
            yield from (store / entry.name for entry in entries if re.fullmatch(rf"{KEY}\.json", entry.name))
