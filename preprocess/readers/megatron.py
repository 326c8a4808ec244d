"""Reading Megatron-LM's indexed datasets: a `.bin` file of token ids, and the `.idx` file that divides it.

After its header, the index has each sequence's length (int32), each sequence's first byte (int64), and each document's
first sequence (int64), which ends with the number of sequences. It is read a little at a time, as it may be huge.
"""

import io
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pipeline.errors import InputError
from pipeline.hub.datasets import is_on_hub
from pipeline.io.paths import place
from preprocess.readers.cursor import Piece
from preprocess.readers.files import InputFile, real_name, size_and_version
from preprocess.readers.raw import open_raw
from preprocess.readers.records import MAX_RECORD_SIZE

_MAGIC, _OLDER_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type, and the numbers of sequences and of bounds.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats.
_DOCUMENTS_AT_ONCE = 2**16


def _has_siblings(file: InputFile) -> bool:
    """Whether another file can be found by its name alone."""
    return not (file.member or is_on_hub(file.location))


def _sibling(file: InputFile, suffix: str) -> InputFile | None:
    location, name = (f"{path.rpartition('.')[0]}.{suffix}" for path in (file.location, file.name))
    try:
        size, modified = size_and_version(location)
    except OSError:
        return None
    real = real_name(place(location))  # Each of the two may be a link to a file of any name.
    return replace(file, location=location, real=real, name=name, size=size, modified=modified, content=None)


def _is_index(file: InputFile) -> bool:
    if not file.location.endswith(".idx"):
        return False
    with open_raw(file) as stream:
        return stream.read(len(_MAGIC)).startswith((_MAGIC, _OLDER_MAGIC))


def index_of(file: InputFile) -> InputFile | None:
    """The index beside a file, if that is the `.bin` file of an indexed dataset."""
    if not file.location.endswith(".bin") or file.context.folder == "source tree" or not _has_siblings(file):
        return None
    index = _sibling(file, "idx")
    return index if index and _is_index(index) else None


def without_indexes(files: list[InputFile]) -> list[InputFile]:
    """Lists each indexed dataset once, as its `.bin` file, whichever of its two files were named."""
    indexes = {file.location for file in files if _is_index(file)}
    if not indexes:
        return files
    listed, kept = {file.location for file in files}, []
    for file in files:
        if file.location not in indexes:
            kept.append(file)
        elif not _has_siblings(file):
            raise InputError(f"{file.location} is a Megatron index. Unpack or download it and its .bin file first.")
        elif not (tokens := _sibling(file, "bin")):
            raise InputError(f"{file.location} is a Megatron index, but its .bin file is missing. Put it beside it.")
        elif tokens.location not in listed:
            kept.append(tokens)
    return kept


class _Index:
    """An open `.idx` file, whose sizes have been checked against its own and that of its `.bin` file."""

    def __init__(self, stream: io.BufferedReader, index: InputFile, tokens: InputFile) -> None:
        self._stream, self._size = stream, tokens.size
        self._damaged = InputError(
            f"{index.location} does not describe {tokens.location}: one of them is truncated or damaged, or was not "
            "written by Megatron-LM. Copy both again."
        )
        magic, version, code, self._sequences, bounds = _HEADER.unpack(stream.read(_HEADER.size).ljust(_HEADER.size))
        if magic != _MAGIC:
            raise InputError(f"{index.location} is in Megatron's older format. Write it with --dataset-impl mmap.")
        spare = index.size - (_HEADER.size + 12 * self._sequences + 8 * bounds)
        if spare and spare == self._sequences:
            raise InputError(f"{index.location} is a multimodal dataset, whose ids are not all text. Leave it out.")
        if version != 1 or spare or code not in _TYPES:
            raise self._damaged
        self.type = np.dtype(_TYPES[code])
        # A writer that ends no document leaves only the first bound.
        self._has_documents = bounds > 1
        self.documents = bounds - 1 if self._has_documents else self._sequences
        if self.starts(0, 0)[0] != 0 or self.starts(self.documents, self.documents)[0] != tokens.size:
            raise self._damaged

    def _read(self, offset: int, kind: str, first: int, count: int) -> np.ndarray:
        size = np.dtype(kind).itemsize
        self._stream.seek(_HEADER.size + offset + size * first)
        return np.frombuffer(self._stream.read(size * count), kind).astype(np.int64)

    def _start_of(self, sequence: int) -> int:
        if sequence < self._sequences:
            return int(self._read(4 * self._sequences, "<i8", sequence, 1)[0])
        if not sequence:
            return 0
        return self._start_of(sequence - 1) + int(self._read(0, "<i4", sequence - 1, 1)[0]) * self.type.itemsize

    def starts(self, first: int, last: int) -> list[int]:
        """The byte at which each document from `first` to `last` starts. One past the last document is the end."""
        sequences = np.arange(first, last + 1)
        if self._has_documents:
            sequences = self._read(12 * self._sequences, "<i8", first, len(sequences))
        if (np.diff(sequences, prepend=0, append=self._sequences) < 0).any():
            raise self._damaged
        starts = np.array([self._start_of(sequence) for sequence in sequences.tolist()])
        if (np.diff(starts, prepend=0, append=self._size) < 0).any() or (starts % self.type.itemsize).any():
            raise self._damaged
        return starts.tolist()

    def first_from(self, byte: int) -> int:
        """The first document that starts at or after a byte."""
        return bisect_left(range(self.documents), byte, key=lambda document: self.starts(document, document)[0])


def read_indexed(piece: Piece) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the number, from 1, and the ids of each document that starts in a piece's bytes."""
    file = piece.file
    if not (index_file := index_of(file)):
        raise InputError(f"The .idx file of {file.location} has gone. Put it back.")
    with open_raw(index_file) as index_stream, open_raw(file) as stream:
        index = _Index(index_stream, index_file, file)
        end = index.documents if piece.end is None or piece.end >= file.size else index.first_from(piece.end)
        for first in range(index.first_from(piece.start) if piece.start else 0, end, _DOCUMENTS_AT_ONCE):
            starts = index.starts(first, min(first + _DOCUMENTS_AT_ONCE, end))
            stream.seek(starts[0])
            for number, (start, after) in enumerate(pairwise(starts), first + 1):
                if after - start > MAX_RECORD_SIZE:
                    raise InputError(
                        f"{file.location}, document {number}: it is over {MAX_RECORD_SIZE // 10**6} MB. Split it."
                    )
                yield number, np.frombuffer(stream.read(after - start), index.type)
