"""Plain text: a document per line, per block between blank lines, or per file."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise

from preprocess.readers.pieces import Cursor
from preprocess.readers.records import BadRecord, Document, Record, check_size, encoding_fault

# A few blank lines among thousands are strays, not boundaries between documents.
_MOST_LINES_PER_BLOCK = 200
_WIDEST_WRAP = 100
_SENTENCE_END = re.compile(r"""[.!?:;。！？…][\s"'”’)\]」』]*$""")
_INNER_SENTENCE_END = re.compile(r"\w[.!?] +[A-Z]")
# Twice as wide as a letter, and wrapped at any character.
_WIDE = re.compile("[\u2e80-\u9fff\uf900-\ufaff\uff00-\uff60]")


def guess_layout(lines: list[str]) -> str:
    blocks = 1 + sum(bool(line) and not previous for previous, line in pairwise(lines))
    # The fewer the blank lines, the shorter the blocks must be for us to believe in them.
    if len(lines) / blocks <= min(_MOST_LINES_PER_BLOCK, 10 * (blocks - 1) ** 2):
        return "block"
    # Lines that are merely alike in length must not pass for running text.
    runs_on = (
        is_wrapped(lines)
        and sum(line[:1].islower() for line in lines) > len(lines) / 2
        and sum(bool(_INNER_SENTENCE_END.search(line)) for line in lines) > len(lines) / 10
    )
    return "file" if runs_on else "line"


def is_wrapped(lines: list[str]) -> bool:
    """Whether most lines that have a successor are nearly full, and stop in mid-sentence."""
    continued = [line for line, following in pairwise(lines) if line and following]
    if len(continued) < 4:
        return False
    widths = [len(line) + (0 if line.isascii() else len(_WIDE.findall(line, 0, 200))) for line in continued]
    full = sorted(widths)[len(widths) * 9 // 10]
    if not 40 <= full <= _WIDEST_WRAP:
        return False
    nearly_full = (line for line, width in zip(continued, widths, strict=True) if width >= 0.8 * full)
    return sum(not _SENTENCE_END.search(line) for line in nearly_full) > 0.6 * len(continued)


def read_plain(cursor: Cursor) -> Iterator[Record]:
    return _read_lines(cursor) if cursor.form.layout == "line" else _read_blocks(cursor)


def _decode(line: bytes) -> str | None:
    try:
        return None if 0 in line else line.decode().strip()
    except UnicodeDecodeError:
        return None


def _bad_line(cursor: Cursor, number: int, line: bytes) -> BadRecord:
    cause = encoding_fault(line, cursor.file, cursor.form) or "it holds a zero byte, as no text does. Remove it."
    return BadRecord.of(number, cause, line)


def _read_lines(cursor: Cursor) -> Iterator[Record]:
    for number, offset, line in cursor.lines():
        if text := _decode(line):
            yield Document(f"{cursor.label}@{offset}", text.encode())
        elif text is None:
            yield _bad_line(cursor, number, line)


def _read_blocks(cursor: Cursor) -> Iterator[Record]:
    """A block belongs to the piece that holds the blank line before it."""
    owned, end, form = cursor.piece.start == 0, cursor.piece.end or math.inf, cursor.form
    parts: list[str] = []
    bad: BadRecord | None = None
    first = first_line = 0
    continues = False
    for number, offset, line in cursor.lines(past_end=True):
        text = _decode(line)
        if not owned and offset >= end:
            return
        if text != "":
            if not owned:
                continue
            if text is None:
                bad, text = bad or _bad_line(cursor, number, line), "?"
            if not parts:
                first, first_line = offset, number
            elif not continues:
                parts.append("\n")
            elif not (_WIDE.match(text) and _WIDE.match(parts[-1][-1])):
                parts.append(" ")
            parts.append(text)
            continues = form.wrapped
            check_size(offset + len(line) - first, first_line)
        elif form.layout == "file":
            continues = False
        else:
            if parts:
                yield bad or Document(f"{cursor.label}@{first}", "".join(parts).encode())
            if offset >= end:
                return
            owned, parts, bad = True, [], None
    if parts:
        yield bad or Document(f"{cursor.label}@{first}", "".join(parts).encode())
