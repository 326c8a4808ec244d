"""wikiextractor's `<doc>` form. It is not XML: older versions escape nothing."""

import re
from collections.abc import Iterator

from preprocess.readers.fields import unescaped
from preprocess.readers.pieces import Cursor
from preprocess.readers.records import BadRecord, Document, Record, check_size, encoding_fault, truncated

OPENING = re.compile(rb'<doc id="(?P<id>[^"\n]*)"(?:[^\n]*? title="(?P<title>[^\n]*)")?[^\n]*>')


def read_wiki(cursor: Cursor) -> Iterator[Record]:
    opening: re.Match[bytes] | None = None
    lines: list[bytes] = []
    first = first_line = 0
    for number, offset, raw in cursor.lines():
        line = raw.strip()
        if line.startswith(b"<doc ") and (found := OPENING.fullmatch(line)):
            if opening or lines:
                yield _unpaired(first_line, opening, lines)
            opening, lines, first, first_line = found, [], offset, number
        elif line == b"</doc>":
            yield _article(cursor, first_line, opening, lines) if opening else _unpaired(number, None, lines)
            opening, lines = None, []
        elif line:
            if not (opening or lines):
                first, first_line = offset, number
            check_size(offset + len(line) - first, first_line)
            lines.append(line)
    if opening or (lines and b"<doc ".startswith(lines[-1][:5])):
        raise truncated(first_line, "its last <doc> is never closed")
    if lines:
        yield _unpaired(first_line, None, lines)


def _unpaired(line: int, opening: re.Match[bytes] | None, lines: list[bytes]) -> BadRecord:
    cause = "this <doc> is never closed. Add </doc>." if opening else "this text is in no <doc>. Add one, or remove it."
    return BadRecord.of(line, cause, b"\n".join(lines))


def _article(cursor: Cursor, line: int, opening: re.Match[bytes], lines: list[bytes]) -> Record:
    raw = b"\n".join([opening[0], *lines])
    if fault := encoding_fault(raw, cursor.file, cursor.form):
        return BadRecord.of(line, fault, raw)
    paragraphs = [unescaped(line.decode()) for line in lines]
    # The first line repeats the title, and is all that a redirect has.
    if paragraphs[:1] == [unescaped((opening["title"] or b"").decode()).strip()]:
        del paragraphs[0]
    return Document(opening["id"].decode() or f"{cursor.label}@{line}", "\n".join(paragraphs).encode())
