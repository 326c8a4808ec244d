"""The manifest's parts: a file with a line for each shard's record, and an index of numbers that says where each is.

A process reads the index through a memory map, and of the records only the lines that it needs. Those are scattered
all over the file, as shards are shuffled, so each has a checksum of its own.
"""

import re
import uuid
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from pipeline.errors import DamagedError
from pipeline.io.paths import children, copy_file, move_file, read_range, remove
from pipeline.io.storage import StoredFile, staged, temporary_for
from pipeline.ragged import Columns
from pipeline.run.files import KEY, MANIFEST_PARTS
from pipeline.shards.arrow_file import ArrowFile, content_hash
from pipeline.shards.manifest.index import Indexer, Summary, short_hash
from pipeline.shards.manifest.records import Shard

_REMEDY = "Remove it and run `maskwright preprocess` again to rebuild it."
_REBUILD = "Run `maskwright preprocess` to rebuild it."
_BYTES_AT_ONCE = 2**20


class ShardTable(Summary):
    """All of a run's shards: their summary, and the parts that hold the rest. Unsaved parts are in memory."""

    index: ArrowFile | None = None
    records: StoredFile | None = None

    _folder: Path = Path()  # of the manifest
    _unsaved: tuple[Columns, bytes] | None = None

    @classmethod
    def of(cls, shards: Iterable[Shard], tokenizer: str, shared: ArrowFile | None = None) -> Self:
        """Returns the table of some shards, in memory. `shared` is a file that belongs to none of them."""
        summary, columns = _write_records(shards, tokenizer, shared, lines := BytesIO())
        table = cls(**dict(summary))
        table._unsaved = columns, lines.getvalue()
        return table

    @classmethod
    def write(cls, folder: Path, shards: Iterable[Shard], tokenizer: str, shared: ArrowFile | None = None) -> Self:
        """Returns the table of any number of shards, whose records go straight to the manifest's `folder`."""
        unnamed = folder / _part_name(uuid.uuid4().hex, "jsonl")
        with staged(unnamed) as temporary:
            with temporary.open("wb") as lines:
                summary, columns = _write_records(shards, tokenizer, shared, lines)
            records = StoredFile.describe(temporary, "")
        records.path = _part_name(records.sha256[:32], "jsonl")
        move_file(unnamed, folder / records.path)
        index = ArrowFile.write(folder, _part_name(content_hash([columns]), "arrow"), [columns])
        table = cls(**dict(summary), index=index, records=records)
        table.look_in(folder)
        return table

    def look_in(self, folder: Path) -> None:
        """Has it read its parts from beside the manifest in `folder`."""
        self._folder = folder

    def saved_in(self, folder: Path, tokenizer: str, shared: ArrowFile | None) -> Self:
        """Returns the table with its parts in `folder`. Those that are lost stay so, until they are rebuilt."""
        if self._unsaved:
            return self.write(folder, self.read(np.arange(self.count)), tokenizer, shared)
        if folder != self._folder and self.has_parts():
            for file in self._parts():
                with staged(folder / file.path) as temporary:
                    copy_file(self._folder / file.path, temporary)
        table = self.model_copy()
        table.look_in(folder)
        return table

    def remove_other_parts(self) -> None:
        """Removes the parts of earlier manifests from its folder, and those that a killed job left."""
        own = [self._folder / file.path for file in self._parts()]
        for path in children(self._folder / MANIFEST_PARTS):
            if path not in own and re.fullmatch(rf"{KEY}\.(jsonl|arrow)", temporary_for(path.name) or path.name):
                remove(path)

    def knows_its_parts(self) -> bool:
        """Returns whether it names the index and the records, or has them in memory."""
        return bool(self._unsaved or (self.index and self.records))

    def has_parts(self) -> bool:
        """Returns whether the index and the records are there, without reading them."""
        return all(file.is_present(self._folder) for file in self._parts())

    def _parts(self) -> list[StoredFile]:
        return [file for file in (self.records, self.index) if file]

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The index, by column."""
        if self._unsaved:
            return self._unsaved[0]
        assert self.index and self.records
        if not self.records.is_present(self._folder):  # Object storage would refuse a range past its end.
            raise DamagedError(f"{self._records_path} is missing or has the wrong size. {_REBUILD}")
        return self.index.read(self._folder)[0]

    def read(self, numbers: np.ndarray) -> Iterator[Shard]:
        """Yields the records of these shards. Neighbours in the file are read together."""
        places, checksums = self.columns["record"], self.columns["checksum"]
        blocks = places[numbers, 0] // _BYTES_AT_ONCE
        for near in np.split(numbers, np.flatnonzero(np.diff(blocks)) + 1) if len(numbers) else []:
            own = places[near]
            first = int(own.min())
            block = self._read_bytes(first, int(own.max()))
            for (start, end), checksum in zip((own - first).tolist(), checksums[near].tolist(), strict=True):
                if short_hash(line := block[start:end]) != checksum:
                    raise DamagedError(f"{self._records_path} is damaged: a line is not the one recorded. {_REMEDY}")
                yield Shard.model_validate_json(line)

    @property
    def _records_path(self) -> Path:
        assert self.records
        return self._folder / self.records.path

    def _read_bytes(self, start: int, stop: int) -> bytes:
        if self._unsaved:
            return self._unsaved[1][start:stop]
        try:
            return read_range(self._records_path, start, stop)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamagedError(f"{self._records_path} is missing. {_REBUILD}") from None

    def follows_from_records(self, tokenizer: str, shared: ArrowFile | None) -> bool:
        """Returns whether the records, which it reads to their end, give this summary and this index."""
        indexer = Indexer.over(self.read(np.arange(self.count)), tokenizer, shared)
        columns = indexer.columns()
        return all(getattr(self, name) == value for name, value in indexer.summary()) and (
            content_hash([columns]) == content_hash([{name: self.columns[name] for name in columns}])
        )


def _part_name(key: str, ending: str) -> str:
    return f"{MANIFEST_PARTS}/{key}.{ending}"


def _write_records(
    shards: Iterable[Shard], tokenizer: str, shared: ArrowFile | None, lines: BinaryIO
) -> tuple[Summary, Columns]:
    ends, checksums = array("q", [0]), array("Q")

    def written() -> Iterator[Shard]:
        for shard in shards:
            line = shard.model_dump_json().encode() + b"\n"
            ends.append(ends[-1] + lines.write(line))
            checksums.append(short_hash(line))
            yield shard

    indexer = Indexer.over(written(), tokenizer, shared)
    places = {"record": np.column_stack([ends[:-1], ends[1:]]), "checksum": np.asarray(checksums)}
    return indexer.summary(), indexer.columns() | places
