"""Folders with a file for each shard. They are fanned out over 256 subfolders, so that none holds very many."""

import re
import zlib
from array import array
from bisect import bisect_left
from pathlib import Path

from pipeline.io.paths import walk_files

_KEY = re.compile("[0-9a-f]{32}")
_BUCKETS = 4096


def fan_out(name: str) -> str:
    """Returns a file's name with its subfolder: the first two digits of the key that it begins with, or of a hash."""
    return f"{name[:2]}/{name}" if _KEY.match(name) else f"{zlib.crc32(name.encode()) % 256:02x}/{name}"


class Listing:
    """The files under a folder, with their sizes. It takes 16 bytes a file, as it keeps only the names' hashes."""

    def __init__(self, folder: Path) -> None:
        self._prefix = f"{folder}/"
        self._buckets: dict[int, tuple[array[int], array[int]]] = {}  # sorted hashes, and their sizes
        for name, size in walk_files(folder):
            if (bucket := (key := hash(name)) % _BUCKETS) not in self._buckets:
                self._buckets[bucket] = array("q"), array("q")
            keys, sizes = self._buckets[bucket]
            keys.insert(index := bisect_left(keys, key), key)
            sizes.insert(index, size)

    def __contains__(self, path: Path) -> bool:
        return self.get(str(path).removeprefix(self._prefix)) is not None

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def get(self, name: str) -> int | None:
        """Returns the size of the file with this relative name, or None if it is not there."""
        keys, sizes = self._buckets.get((key := hash(name)) % _BUCKETS, ((), ()))
        index = bisect_left(keys, key)
        return sizes[index] if index < len(keys) and keys[index] == key else None
