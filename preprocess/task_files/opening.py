"""A whole file's bytes, and its text."""

import codecs
from dataclasses import dataclass

from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.places import place
from preprocess.readers.detect import never_text
from preprocess.readers.encodings import WESTERN, as_utf8, detect_encoding
from preprocess.readers.files import CorpusFile
from preprocess.readers.form import UTF8
from preprocess.readers.streams import BLOCK_SIZE, open_bytes, stream_of


@dataclass(frozen=True)
class Opened:
    file: CorpusFile
    content: bytes
    compression: str | None


def open_file(name: str, encoding: str) -> Opened:
    path = place(name)
    try:
        if path.is_dir():
            raise InputError(f"{name} is a folder. Name one file in it.")
        packed = path.read_bytes()
    except OSError as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else error.strerror or error
        raise InputError(f"{name} cannot be read: {cause}. Check the path, and your access to it.") from None
    file = CorpusFile(name, name, path.name, len(packed), 0, Source(path=name, encoding=encoding), "task", packed)
    with open_bytes(file) as (stream, compression):
        content = stream.read()
    if kind := never_text(content[:BLOCK_SIZE]):
        remedy = "Fetch it with `git lfs pull`" if "LFS" in kind[0] else "Unpack it, or save it as CSV, TSV or JSONL"
        raise InputError(f"{name} is {kind[0]}, which Maskwright cannot read. {remedy}.")
    return Opened(file, content, compression)


def decode(opened: Opened) -> tuple[str, str]:
    """Its text, with line feeds alone for line ends, and its encoding."""
    name, content = opened.file.location, opened.content
    advice = "Set `encoding`, as to cp1252, utf-16 or gb18030"
    try:
        encoding = detect_encoding(opened.file, _telling_part(content))
    except InputError:
        line = content.count(b"\n", 0, _first_fault(content)) + 1
        raise InputError(
            f"{name}, line {line}: the text is not UTF-8, and its encoding is not certain. {advice}."
        ) from None
    codec = encoding
    if encoding == WESTERN:  # It may be mixed with UTF-8.
        content, codec = as_utf8(stream_of([content]), encoding, False).read(), UTF8
    try:
        text = content.decode(codec)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(codec, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: byte 0x{content[error.start]:02x} is not {encoding.upper()}. {advice}, or mend it."
        ) from None
    if text.count("\0", 0, 1024) > 3:
        raise InputError(f"{name} is binary, which Maskwright cannot read. Save it as CSV, TSV, JSONL or Parquet.")
    text = text.replace("\r\n", "\n")
    if text.count("\r") > text.count("\n"):
        text = text.replace("\r", "\n")
    # Files joined with `cat` keep their marks, and DOS ends a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a"), encoding


def lines_of(text: str) -> list[str]:
    """Not `splitlines`, which also cuts at characters that a sentence may hold."""
    return text.removesuffix("\n").split("\n")


def _first_fault(content: bytes) -> int:
    try:
        content.decode()
    except UnicodeDecodeError as error:
        return error.start
    return 0


def _telling_part(content: bytes) -> bytes:
    """A file may be ASCII until its last line."""
    fault = 0 if content.startswith(codecs.BOM_UTF8) or b"\0" in content[:1024] else _first_fault(content)
    start = max(fault - BLOCK_SIZE // 2, 0)
    start = max(content.find(b"\n", start, fault) + 1, start) if start else 0
    return content[start : start + BLOCK_SIZE]
