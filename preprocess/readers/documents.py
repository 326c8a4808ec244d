"""Reading the documents that begin in a range of a file's bytes."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from pipeline.errors import InputError
from preprocess.readers.annotations import Annotations, MalformedRecord, annotate, show
from preprocess.readers.detect import Form
from preprocess.readers.files import CorpusFile, open_bytes

MAX_DOCUMENT_SIZE = 64_000_000
_TOO_LARGE = f"a document is over {MAX_DOCUMENT_SIZE // 10**6} MB. Split it, or check its layout."


@dataclass(frozen=True)
class Piece:
    """Pieces that tile a file give each of its documents exactly once, wherever they are cut."""

    file: CorpusFile
    start: int = 0
    end: int | None = None


class Document(NamedTuple):
    id: str
    text: bytes  # UTF-8
    annotations: Annotations | None = None
    piece: int = 0  # its index in the group


def read_documents(piece: Piece, form: Form) -> Iterator[Document]:
    if form.layout != "line":
        yield from _read_blocks(piece, form)
        return
    for offset, line in _read_lines(piece):
        if piece.end is not None and offset >= piece.end:
            return
        if form.field and line:
            yield _parse_record(piece.file, offset, line, form.field, dict(form.annotations))
        elif text := _decode(piece.file, offset, line):
            yield Document(_positional_id(piece.file, offset), text.encode())


def _read_lines(piece: Piece) -> Iterator[tuple[int, bytes]]:
    """Each line that starts at or after the piece's start, stripped, with its offset."""
    with open_bytes(piece.file.path) as stream:
        offset = 0
        if piece.start:
            offset = stream.seek(piece.start - 1) + len(stream.readline(MAX_DOCUMENT_SIZE))
        while line := stream.readline(MAX_DOCUMENT_SIZE + 1):
            if len(line) > MAX_DOCUMENT_SIZE:
                raise _error_at(piece.file, offset, _TOO_LARGE)
            # Files joined with `cat` keep their byte order marks.
            yield offset, line.removeprefix(codecs.BOM_UTF8).strip()
            offset += len(line)


def _read_blocks(piece: Piece, form: Form) -> Iterator[Document]:
    """A block belongs to the piece that holds the blank line before it."""
    owned = piece.start == 0
    parts: list[str] = []
    first = 0
    separator = ""
    for offset, line in _read_lines(piece):
        if text := _decode(piece.file, offset, line):
            if owned:
                first = first if parts else offset
                parts += [separator, text] if parts else [text]
                separator = " " if form.wrapped else "\n"
                if offset - first > MAX_DOCUMENT_SIZE:
                    raise _error_at(piece.file, first, _TOO_LARGE)
        elif form.layout == "file":
            separator = "\n"
        else:
            if parts:
                yield Document(_positional_id(piece.file, first), "".join(parts).encode())
            if piece.end is not None and offset >= piece.end:
                return
            owned, parts = True, []
    if parts:
        yield Document(_positional_id(piece.file, first), "".join(parts).encode())


def _decode(file: CorpusFile, offset: int, line: bytes) -> str:
    try:
        return line.decode().strip()
    except UnicodeDecodeError as error:
        problem = f"byte 0x{line[error.start]:02x} is not UTF-8. Convert the file, for example with iconv."
        raise _error_at(file, offset, problem) from None


def _parse_record(file: CorpusFile, offset: int, line: bytes, field: str, names: dict[str, str]) -> Document:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        try:
            # Python writes NaN, which is not JSON, but harms no other field. Half a surrogate pair still fails.
            record = orjson.loads(orjson.dumps(json.loads(_decode(file, offset, line))))
        except (ValueError, TypeError, RecursionError):
            problem = f"not valid JSON ({error.msg}, column {error.colno}). Each line must be one whole object."
            raise _error_at(file, offset, problem) from None
    if not isinstance(record, dict):
        raise _error_at(file, offset, f'not a JSON object. Each line must be like {{"{field}": "…"}}.')
    text: Any = record.get(field)
    annotations = None
    try:
        if not isinstance(text, str) and record.get(names.get("turns")) is None:
            raise MalformedRecord(_explain_no_text(record, field, names, file.key))
        if names:
            text, annotations = annotate(record, text, names)
    except MalformedRecord as error:
        raise _error_at(file, offset, str(error)) from None
    given = record.get("id")
    name = str(given) if isinstance(given, str | int) else _positional_id(file, offset)
    return Document(name, text.encode(), annotations)


def _explain_no_text(record: dict[str, Any], field: str, names: dict[str, str], key: str) -> str:
    if field in record:
        problem = f"`{field}` is {show(record[field])}, not a string. Mend or remove the line."
    else:
        problem = f"no field `{field}`, only {', '.join(list(record)[:10]) or 'an empty object'}."
        problem += f" Set {key}.field to the one with the text."
    lists = [name for name, value in record.items() if isinstance(value, list) and name not in names.values()]
    return f"{problem} If `{lists[0]}` is a dialogue, set {key}.turns_field={lists[0]}." if lists else problem


def _positional_id(file: CorpusFile, offset: int) -> str:
    # An offset, because a task that starts in mid-file does not know its line numbers.
    return f"{file.name}@{offset}".encode(errors="backslashreplace").decode()


def _error_at(file: CorpusFile, offset: int, problem: str) -> InputError:
    line = 1
    with open_bytes(file.path) as stream:
        while offset > 0 and (block := stream.read(min(offset, 2**24))):
            line += block.count(b"\n")
            offset -= len(block)
    return InputError(f"{file.path}, line {line}: {problem}")
