"""Telling a stream's compression from its first bytes, and undoing it."""

import io
import lzma
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, cast

import pyarrow as pa
import zstandard
from isal import igzip, igzip_lib

from pipeline.errors import InputError

_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)
_ISAL_ERROR = cast(type[Exception], igzip_lib.IsalError)  # Its stub declares the class as an instance.
_STEP = 2**18
_LONGEST_ZSTD_WINDOW = 2**31
_ZSTD_STEP = 2**12  # The decoder has no bound on its output, and so many bytes hold at most 128 MB.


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


def stream_of(blocks: Iterable[bytes]) -> io.BufferedReader:
    """Returns a stream that reads the blocks in turn."""
    return io.BufferedReader(_Blocks(blocks), _STEP)


def decompressed(raw: io.BufferedReader, location: str) -> tuple[io.BufferedReader, str | None]:
    """Returns a file's content as a stream, and the name of its compression if it has one."""
    found = _COMPRESSION.match(raw.peek(10))
    if found and (kind := found.lastgroup):
        return stream_of(_unpacked(raw, kind, location)), kind
    return raw, None


def _unpacked(raw: io.BufferedReader, kind: str, location: str) -> Iterator[bytes]:
    # Python's own bzip2 and xz files take damage in a later stream for the end of the file.
    try:
        if kind == "xz":
            yield from _unpacked_xz(raw)
        elif kind == "zstd":
            yield from _unpacked_zstd(raw)
        else:
            stream = igzip.GzipFile(fileobj=raw) if kind == "gzip" else pa.CompressedInputStream(raw, "bz2")
            yield from iter(partial(stream.read, _STEP), b"")
    except (EOFError, OSError, _ISAL_ERROR, lzma.LZMAError, pa.ArrowException, zstandard.ZstdError) as error:
        raise InputError(f"{location} is a truncated or damaged {kind} file ({error}). Copy it again.") from None


def _unpacked_xz(raw: io.BufferedReader) -> Iterator[bytes]:
    data = raw.read(_STEP)
    while data:
        if data := data.lstrip(b"\0"):  # Padding may follow a stream.
            decoder = lzma.LZMADecompressor()
            while not decoder.eof:
                if decoder.needs_input and not (data := data or raw.read(_STEP)):
                    raise EOFError("it ends in mid-stream")
                yield decoder.decompress(data, _STEP)
                data = b""
            data = decoder.unused_data
        data = data or raw.read(_STEP)


def _unpacked_zstd(raw: io.BufferedReader) -> Iterator[bytes]:
    """Arrow's decoder refuses long windows, and zstandard's own stream takes a cut for the end of the file."""
    context, data = zstandard.ZstdDecompressor(max_window_size=_LONGEST_ZSTD_WINDOW), b""
    while data := data or raw.read(_ZSTD_STEP):
        decoder = context.decompressobj()
        while not decoder.eof:
            if not (data := data or raw.read(_ZSTD_STEP)):
                raise EOFError("it ends in mid-frame")
            yield decoder.decompress(data)
            data = b""
        data = decoder.unused_data
