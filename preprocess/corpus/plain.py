"""Plain text: a document per line, per block between blank lines, per end-of-text marker, or per file.

A document keeps its indentation and its blank lines.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from preprocess.corpus.document import CorpusForm, Document, Record
from preprocess.corpus.folders import MARKUP
from preprocess.readers import records
from preprocess.readers.cursor import Cursor
from preprocess.readers.head import Head
from preprocess.readers.records import BLANK_ROW, Skipped, check_size

# A few blank lines among thousands are strays, not boundaries between documents.
_MOST_LINES_PER_BLOCK = 200
_LONGEST_POEM = 300  # lines
_WIDEST_WRAP, _FULL_SHARE = 100, 0.8
_SENTENCE_END = re.compile(r"""[.!?:;。！？…][\s"'”’)\]」』]*$""")
_INNER_SENTENCE_END = re.compile(r"\w[.!?] +[A-Z]")
# Twice as wide as a letter, and wrapped at any character.
_WIDE = re.compile("[\u2e80-\u9fff\uf900-\ufaff\uff00-\uff60]")
_STARTS_ANEW = re.compile(r"\s|[-*+•#>|] |\d+[.)] |```")  # Indented, an item of a list, a heading or a quotation.

Part = tuple[int, int, bytes]  # A document's first line, its offset and its bytes.


def with_layout(form: CorpusForm, head: Head) -> CorpusForm:
    source, lines = head.file.source, "\n".join(map(str.rstrip, head.lines)).strip("\n").split("\n")
    is_markup = head.file.suffix in MARKUP
    width = None if is_markup else _wrap_width(lines)
    layout = _guess_layout(head, lines, width, is_markup) if source.layout == "auto" else source.layout
    if source.wrapped is True:
        return replace(form, layout="file" if layout == "line" else layout, wrap_width=0)
    return replace(form, layout=layout, wrap_width=width if source.wrapped and layout != "line" else None)


def _guess_layout(head: Head, lines: list[str], width: int | None, is_markup: bool) -> str:
    # A text that speaks of a marker has it within a sentence, or in quotation marks.
    markers = "|".join(map(re.escape, head.file.context.markers))
    if not is_markup and re.search(rf"(?m)^ *(?:{markers})|(?:{markers}) *$|[\w.!?](?:{markers})\w", head.text):
        return "marker"
    if is_markup or head.file.context.folder == "small texts":
        return "file"
    filled = [line for line in lines if line]
    if width is None and _is_laid_out(filled) and head.is_whole:
        return "file"
    blocks = 1 + sum(bool(line) and not previous for previous, line in pairwise(lines))
    # The fewer the blank lines, the shorter the blocks must be for us to believe in them.
    if len(lines) / blocks <= min(_MOST_LINES_PER_BLOCK, 10 * (blocks - 1) ** 2):
        return "block"
    # Lines that are merely alike in length must not pass for running text.
    runs_on = width and sum(bool(_INNER_SENTENCE_END.search(line)) for line in filled) > len(filled) / 10
    return "file" if runs_on else "line"


def _is_laid_out(lines: list[str]) -> bool:
    """Whether they are code or verse: short, and indented unevenly or ending in commas."""
    if len(lines) < 2 or sum(len(line) <= _WIDEST_WRAP for line in lines) < 0.9 * len(lines):
        return False
    indented = sum(line.startswith(("  ", "\t")) for line in lines) / len(lines)
    commas = sum(line[-1] in ",;，；" for line in lines) / len(lines)
    return 0.15 < indented < 1 or (commas > 0.2 and len(lines) <= _LONGEST_POEM)


def _width(line: str) -> int:
    return len(line) if line.isascii() else len(line) + len(_WIDE.findall(line, 0, 200))


def _is_full(line: str, following: str, width: int) -> bool:
    """Whether the next line's first word would hardly have fitted."""
    return _width(line) + 1 + min(len(following.partition(" ")[0]), 15) > _FULL_SHARE * width


def _wrap_width(lines: list[str]) -> int | None:
    """Where most lines that have a successor are full, and stop in mid-sentence. A line of verse has a capital."""
    continued = [(line, following) for line, following in pairwise(lines) if line and following]
    if len(continued) < 4:
        return None
    width = sorted(_width(line) for line, _ in continued)[len(continued) * 9 // 10]
    wraps = sum(
        _is_full(line, following, width)
        and (following[0].isalpha() and not following[0].isupper())
        and not _SENTENCE_END.search(line)
        for line, following in continued
    )
    return width if 55 <= width <= _WIDEST_WRAP and wraps > 0.5 * len(continued) else None


def _unwrapped(text: str, width: int) -> str:
    """With a `width` of 0, all lines of a paragraph are joined."""
    lines = text.split("\n")
    parts = [lines[0]]
    for line, following in pairwise(lines):
        goes_on = not width or (_is_full(line, following, width) and not _STARTS_ANEW.match(following))
        if goes_on and line.strip() and following.strip():
            parts[-1] = parts[-1].rstrip()
            parts += ["" if _WIDE.match(parts[-1][-1]) and _WIDE.match(following) else " ", following.lstrip()]
        else:
            parts += ["\n", following]
    return "".join(parts)


def without_blank_ends(text: bytes) -> bytes:
    """Its first line keeps its indentation."""
    end = text.find(b"\n", len(text.rstrip()))
    start = text.rfind(b"\n", 0, len(text) - len(text.lstrip())) + 1
    return text[start : len(text) if end < 0 else end]


def read_plain(cursor: Cursor[CorpusForm]) -> Iterator[Record]:
    form = cursor.form
    parts = {"line": _lines, "block": _blocks, "marker": _between_markers, "file": _whole}[form.layout](cursor)
    for line, offset, text in parts:
        if form.format != "code":
            text = text.replace(b"\r\n", b"\n")
            text = text if form.layout == "file" else without_blank_ends(text)
        if fault := _fault_in(text, cursor):
            number = next(number for number, one in enumerate(text.split(b"\n")) if _fault_in(one, cursor))
            yield Skipped.bad(line + number, fault, text.split(b"\n")[number])
        elif not text.strip():
            yield Skipped(line, "", reason=BLANK_ROW)
        else:
            text = text if form.wrap_width is None else _unwrapped(text.decode(), form.wrap_width).encode()
            yield Document(f"{cursor.label}@{offset}", text)


def _fault_in(text: bytes, cursor: Cursor[CorpusForm]) -> str | None:
    has_zero = 0 in text and cursor.form.format != "code"
    return "it holds a zero byte, as no text does. Remove it." if has_zero else cursor.fault_in(text)


def _blank_lines(cursor: Cursor[CorpusForm]) -> frozenset[bytes]:
    """The stripped lines that are no text. A first document may be too long for its marker to be noticed."""
    markers = cursor.file.context.markers if cursor.file.source.layout == "auto" else ()
    return frozenset([b"", *map(str.encode, markers)])


def _lines(cursor: Cursor[CorpusForm]) -> Iterator[Part]:
    blank = _blank_lines(cursor)
    return ((number, offset, b"" if line.strip() in blank else line) for number, offset, line in cursor.lines())


def _whole(cursor: Cursor[CorpusForm]) -> Iterator[Part]:
    with cursor.open() as stream:
        text = stream.read(records.MAX_RECORD_SIZE + 1)
    check_size(len(text), 1)
    yield 1, 0, text if cursor.form.format == "code" else text.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\x1a")


def _blocks(cursor: Cursor[CorpusForm]) -> Iterator[Part]:
    """A block belongs to the piece that holds the blank line before it."""
    owned, end, blank = cursor.piece.start == 0, cursor.piece.end or math.inf, _blank_lines(cursor)
    block, first = bytearray(), (0, 0)
    for number, offset, line in cursor.lines(past_end=True):
        is_blank = line.strip() in blank
        if is_blank and block:
            yield *first, bytes(block)
            block.clear()
        if offset >= end and (is_blank or not owned):
            return
        if owned and not is_blank:
            first = first if block else (number, offset)
            block += line
            check_size(len(block), first[0])
        owned |= is_blank
    if block:
        yield *first, bytes(block)


def _between_markers(cursor: Cursor[CorpusForm]) -> Iterator[Part]:
    marker = re.compile(
        rb" ?(?:%s)(?: (?=\S))?" % b"|".join(re.escape(one.encode()) for one in cursor.file.context.markers)
    )
    text, first = bytearray(), (1, 0)
    for number, offset, line in cursor.lines():
        start = 0
        for found in marker.finditer(line):
            yield *first, bytes(text + line[start : found.start()])
            text.clear()
            start = found.end()
            first = number, offset + start
        text += line[start:]
        check_size(len(text), first[0])
    yield *first, bytes(text)
