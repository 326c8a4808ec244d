"""JSON: a record to a line, or in an array or a series of objects that is read a record at a time."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

from preprocess.readers.annotations import MalformedRecord
from preprocess.readers.fields import document_of
from preprocess.readers.pieces import Cursor
from preprocess.readers.records import TOO_DEEP, BadRecord, Record, Unreadable, check_size, encoding_fault, truncated
from preprocess.readers.streams import BLOCK_SIZE

_SPACE = re.compile("[ \t\r\n\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
# The most of a number, a word or an escape that the end of a buffer can cut off.
_LONGEST_STUB = 32
_SAMPLE_RECORDS = 50


def sample_json(cursor: Cursor) -> list[dict[str, Any]]:
    """The first objects. What is wrong with the others comes out when they are read."""
    sample: list[Any] = []
    size = 0
    with suppress(Unreadable):
        if cursor.form.format == "json":
            for _, raw, value in _values(cursor):
                sample.append(value)
                if len(sample) == _SAMPLE_RECORDS or (size := size + len(raw)) > BLOCK_SIZE:
                    break
        else:
            for number, offset, line in cursor.lines():
                with suppress(MalformedRecord):
                    sample.append(_parse_line(cursor, number, line))
                if len(sample) == _SAMPLE_RECORDS or offset + len(line) > BLOCK_SIZE:
                    break
    return [value for value in sample if isinstance(value, dict)]


def read_jsonl(cursor: Cursor) -> Iterator[Record]:
    for number, offset, line in cursor.lines():
        if line and not line.isspace():
            try:
                yield document_of(_parse_line(cursor, number, line), cursor, offset)
            except MalformedRecord as error:
                yield BadRecord.of(number, str(error), line)


def _parse_line(cursor: Cursor, number: int, line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg}, column {error.colno})"
    try:
        # Python writes NaN, which is not JSON, but harms no other field.
        return json.loads(line.decode().strip())
    except RecursionError:
        raise Unreadable(number, TOO_DEEP) from None
    except ValueError:
        if not line.endswith(b"\n") and line.lstrip().startswith(b"{") and _stops_short(line):
            raise truncated(number, f"its last line is {problem}") from None
    fault = encoding_fault(line, cursor.file, cursor.form)
    raise MalformedRecord(fault or f"{problem}. Each line must be one whole object.")


def _stops_short(line: bytes) -> bool:
    text = line.decode(errors="replace").strip()
    try:
        json.loads(text)
    except ValueError as error:
        return not text.endswith("}") or _wants_more(error, 0)
    return False


def _wants_more(error: ValueError, stub: int) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - stub
    )


def read_json(cursor: Cursor) -> Iterator[Record]:
    for index, (number, raw, value) in enumerate(_values(cursor)):
        try:
            if not raw.isascii() and _UNDECODED.search(raw):
                raise MalformedRecord(encoding_fault(raw.encode(errors="surrogateescape"), cursor.file, cursor.form))
            is_bare = isinstance(value, str) and not cursor.file.source.field
            yield document_of({"text": value} if is_bare else value, cursor, index)
        except MalformedRecord as error:
            yield BadRecord.of(number, str(error), raw.encode(errors="surrogateescape"))


def _values(cursor: Cursor) -> Iterator[tuple[int, str, Any]]:
    """The items of each array at the top, and any other value there, each with its line and its text."""
    with cursor.open() as stream:
        scanner = _Scanner(stream)
        while opening := scanner.peek():
            if opening != "[":
                yield scanner.value()
                continue
            scanner.skip()
            while scanner.peek() != "]":
                yield scanner.value()
                if (following := scanner.peek()) == ",":
                    scanner.skip()
                elif not following:
                    raise truncated(scanner.line, "its array is never closed")
                elif following != "]":
                    raise Unreadable(scanner.line, "not valid JSON (a comma or `]` must follow a record). Mend it.")
            scanner.skip()


class _Scanner:
    """A window on the stream, in which Python's own decoder finds one value at a time."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self._decoder = stream, codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._position, self.line = "", 0, 1

    def _extend(self) -> bool:
        rest = self._text[self._position :]
        block = self._stream.read(max(BLOCK_SIZE, len(rest)))
        self._text, self._position = rest + self._decoder.decode(block, not block), 0
        return bool(block)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._position, end)
        self._position = end

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space
            self._advance(space.end())
            if self._position < len(self._text) or not self._extend():
                return self._text[self._position : self._position + 1]

    def skip(self) -> None:
        self._position += 1

    def value(self) -> tuple[int, str, Any]:
        has_more = True
        while True:
            try:
                value, end = self._decode(self._text, self._position)
                # A number may go on beyond the window.
                if not has_more or end < len(self._text) - _LONGEST_STUB:
                    check_size(end - self._position, self.line)
                    found = self.line, self._text[self._position : end], value
                    self._advance(end)
                    return found
            except RecursionError:
                raise Unreadable(self.line, TOO_DEEP) from None
            except ValueError as error:
                if not has_more and _wants_more(error, 0):
                    raise truncated(self.line, "it ends within a record") from None
                if not (has_more and _wants_more(error, _LONGEST_STUB)):
                    self._advance(getattr(error, "pos", self._position))
                    raise Unreadable(self.line, f"not valid JSON ({getattr(error, 'msg', error)}). Mend it.") from None
                check_size(len(self._text) - self._position, self.line)
            has_more = self._extend()
