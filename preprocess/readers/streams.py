"""Opening a file wherever it is, however it is compressed, and in its encoding."""

import codecs
import gzip
import io
import lzma
import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from pipeline.errors import Crash, InputError
from pipeline.io.paths import read_range
from preprocess.readers.files import InputFile, size_and_version

UTF8 = "utf-8"
BLOCK_SIZE = 2**18
_LARGEST_REQUEST = 2**23
_SMALL_FILE = 2**20
_FILES_AHEAD = 16
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)
# What cannot be decoded stays a byte that is not UTF-8, so it costs only its own record.
codecs.register_error("maskwright-keep", lambda error: ("\udcff", error.end))


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


def _stream_of(blocks: Iterable[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(blocks), BLOCK_SIZE)


class _Object(io.RawIOBase):
    """Its requests grow as reading goes on, so a look at the first bytes costs little."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._position, self._start, self._held = file, 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        if not 0 <= self._position - self._start < len(self._held):
            follows = self._position == self._start + len(self._held)
            size = max(len(buffer), 2 * BLOCK_SIZE, min(2 * len(self._held) * follows, _LARGEST_REQUEST))
            self._start, self._held = self._position, _fetch(self._file, self._position, size)
        part = memoryview(self._held)[self._position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


def _fetch(file: InputFile, start: int, size: int) -> bytes:
    end = min(start + size, file.size)
    try:
        content = read_range(file.path, start, end)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{file.location} cannot be read ({error}). Check it, and your access to it.") from None
    except OSError as error:
        raise Crash(f"{file.location} could not be fetched ({error}). Run the same command to continue.") from None
    if len(content) != end - start:
        _check_unchanged(file)
        raise Crash(f"{file.location} could not be fetched whole. Run the same command to continue.")
    return content


def _check_unchanged(file: InputFile) -> None:
    """Since it was listed, when it was divided into pieces and its shards were named."""
    if size_and_version(file.location) != (file.size, file.modified):
        raise InputError(f"{file.location} changed while it was read. Run the command again, once it is complete.")


def fetched_ahead(files: Iterable[InputFile]) -> Iterator[InputFile]:
    """Small objects come with their content. One at a time, each would wait for several requests."""

    def fetch(file: InputFile) -> InputFile:
        if file.size > _SMALL_FILE:
            return file
        with open_raw(file):
            return replace(file, content=_fetch(file, 0, file.size))

    waiting: deque[Future[InputFile]] = deque()
    with ThreadPoolExecutor(_FILES_AHEAD) as pool:
        for file in files:
            if "://" not in file.location and not waiting:
                yield file
                continue
            waiting.append(pool.submit(fetch, file))
            if len(waiting) > _FILES_AHEAD:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


@contextmanager
def open_raw(file: InputFile) -> Iterator[io.BufferedReader]:
    try:
        if file.content is not None:
            yield io.BufferedReader(io.BytesIO(file.content))
            return
        raw: Any = _Object(file) if "://" in file.location else io.FileIO(file.location)
        try:
            with io.BufferedReader(raw, min(BLOCK_SIZE, file.size + 16)) as stream:
                yield stream
        finally:  # Also after an error, which the change would explain.
            _check_unchanged(file)
    except OSError as error:
        raise InputError(f"{file.location} cannot be read: {error.strerror or error}.") from None


@contextmanager
def open_bytes(file: InputFile) -> Iterator[tuple[io.BufferedReader, str | None]]:
    """The file's bytes, unpacked, and the name of its compression."""
    with open_raw(file) as raw:
        found = _COMPRESSION.match(raw.peek(10))
        if found and (kind := found.lastgroup):
            yield _stream_of(_unpacked(raw, kind, file)), kind
        else:
            yield raw, None


def as_utf8(stream: io.BufferedReader, encoding: str) -> io.BufferedReader:
    """With a line feed for each kind of line end."""
    text = io.TextIOWrapper(stream, encoding, "maskwright-keep")
    return _stream_of(block.encode(errors="surrogateescape") for block in iter(partial(text.read, BLOCK_SIZE), ""))


def _unpacked(raw: io.BufferedReader, kind: str, file: InputFile) -> Iterator[bytes]:
    # Python's own bzip2 and xz files take damage in a later stream for the end of the file.
    try:
        if kind == "xz":
            yield from _unpacked_xz(raw)
            return
        codec = {"bzip2": "bz2"}.get(kind, kind)
        stream = gzip.GzipFile(fileobj=raw) if kind == "gzip" else pa.CompressedInputStream(raw, codec)
        while block := stream.read(BLOCK_SIZE):
            yield block
    except (EOFError, OSError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        if "too much memory" in str(error):
            raise InputError(
                f"{file.location} was compressed with a window over 128 MB. "
                "Compress it again: zstd -dc --long=31 FILE | zstd -o NEW."
            ) from None
        raise InputError(f"{file.location} is a truncated or damaged {kind} file ({error}). Copy it again.") from None


def _unpacked_xz(raw: io.BufferedReader) -> Iterator[bytes]:
    data = raw.read(BLOCK_SIZE)
    while data:
        if data := data.lstrip(b"\0"):  # Padding may follow a stream.
            decoder = lzma.LZMADecompressor()
            while not decoder.eof:
                if decoder.needs_input and not (data := data or raw.read(BLOCK_SIZE)):
                    raise EOFError("it ends in mid-stream")
                yield decoder.decompress(data, BLOCK_SIZE)
                data = b""
            data = decoder.unused_data
        data = data or raw.read(BLOCK_SIZE)
