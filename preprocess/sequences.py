"""Sequences that hold no objects, so that a planner's memory stays small however many shards there are."""

import hashlib
import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

_BUFFER_SIZE = 2**22
_ITEMS_AT_ONCE = 1024

Item = TypeVar("Item")
Record = TypeVar("Record", bound=BaseModel)


class Mapped(Sequence[Item]):
    """A function's results for a sequence of arguments. Each is computed whenever it is asked for."""

    def __init__(self, function: Callable[[Any], Item], arguments: Sequence[Any] | np.ndarray) -> None:
        self._function, self._arguments = function, arguments

    def __len__(self) -> int:
        return len(self._arguments)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Mapped(self._function, self._arguments[index])
        return self._function(self._arguments[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._function, self._arguments)


def selected(items: Sequence[Item], indices: Iterable[int], sizes: np.ndarray | None = None) -> Sequence[Item]:
    """Returns the items at these indices. Given the `sizes` of all items, it puts the largest first."""
    chosen = np.fromiter(indices, np.int64)
    if sizes is not None:
        chosen = chosen[np.argsort(-sizes[chosen], kind="stable")]
    return Mapped(items.__getitem__, array("q", chosen.tobytes()))


def long_digest(*parts: Any) -> str:
    """Returns what `digest` would if each `Mapped` part were a list, without holding such a list."""
    hashed = hashlib.sha256(b"[")
    for number, part in enumerate(parts):
        hashed.update(b", " if number else b"")
        if not isinstance(part, Mapped):
            hashed.update(json.dumps(part, sort_keys=True).encode())
            continue
        hashed.update(b"[")
        for start in range(0, len(part), _ITEMS_AT_ONCE):
            hashed.update(b", " if start else b"")
            hashed.update(json.dumps(list(part[start : start + _ITEMS_AT_ONCE]), sort_keys=True)[1:-1].encode())
        hashed.update(b"]")
    hashed.update(b"]")
    return hashed.hexdigest()[:32]


def spooled(kind: type[Record], records: Iterable[Record]) -> Sequence[Record]:
    """Returns records that are kept as JSON: the last few megabytes in memory, and the rest in a file with no name."""
    spool = _Spool()
    for record in records:
        spool.append(record.model_dump_json().encode())
    return Mapped(lambda index: kind.model_validate_json(spool.read(index)), range(len(spool.offsets) - 1))


class _Spool:
    def __init__(self) -> None:
        self.offsets = array("q", [0])
        self._buffer, self._written = bytearray(), 0

    def append(self, content: bytes) -> None:
        self._buffer += content
        self.offsets.append(self.offsets[-1] + len(content))
        if len(self._buffer) < _BUFFER_SIZE:
            return
        if not self._written:
            self._file = tempfile.TemporaryFile(prefix="maskwright-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._written += self._file.write(self._buffer)
        self._file.flush()
        self._buffer.clear()

    def read(self, index: int) -> bytes | bytearray:
        start, end = self.offsets[index], self.offsets[index + 1]
        if start >= self._written:
            return self._buffer[start - self._written : end - self._written]
        return os.pread(self._file.fileno(), end - start, start)
