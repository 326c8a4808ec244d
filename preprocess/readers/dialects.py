"""Telling from a table's first rows what divides its cells, whether they are quoted, and where its header is."""

import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

from pipeline.config.source import Source
from preprocess.readers.fields import USUAL_NAMES, plain_name
from preprocess.readers.form import DELIMITERS, Table
from preprocess.readers.tables import Row, are_rows, split_rows

_ROWS = 500
_MOST_ROWS_ABOVE, _MOST_FULL_ROWS_ABOVE = 20, 2
# A number, a date, an id or a URL.
_VALUE = re.compile(r"^[-+]?[\d.,]*\d%?$|\d.*\d|://|^/")
_NAME = re.compile(r"[^\W\d][\w.-]*|")
_BARE_HEADER = re.compile(r'["\w.-]{0,40}+([,;|] ?["\w.-]{0,40}+)++$')


class Guess(NamedTuple):
    table: Table
    sample: list[dict[str, str]]
    fit: float  # The share of rows that have its number of cells.
    is_named: bool  # Its header has the field's name, or a usual one.


def guess_table(source: Source, lines: list[str], usual: str) -> Guess:
    """`usual` is the delimiter that the file's name suggests."""
    names = dict.fromkeys([usual, *DELIMITERS] if source.delimiter == "auto" else [source.delimiter])
    guesses = [_guess(source, lines, name) for name in names]

    def merit(guess: Guess) -> tuple[bool, float]:
        # With the wrong delimiter, any table is one column that all rows fit.
        weight = 1 if guess.is_named or len(guess.table.columns) > 1 else 0.5 * (guess.table.delimiter == usual)
        return guess.is_named, guess.fit * weight

    return max(guesses, key=merit)


def hidden_table(source: Source, lines: list[str]) -> Guess | None:
    """The table in a file whose name does not promise one."""
    first = [line for line in map(str.strip, lines[:50]) if line]
    has_tabs = sum("\t" in line for line in first) > len(first) / 2
    if not (has_tabs or any(_BARE_HEADER.match(line) for line in first[:5])):
        return None
    guess = guess_table(source, lines, "tab")
    table = guess.table
    has_names = table.header_line and all(map(_NAME.fullmatch, table.columns))
    is_likely = guess.is_named or (len(guess.sample) >= 5 and (table.delimiter == "tab" or has_names))
    return guess if is_likely and guess.fit >= 0.8 and len(table.columns) > 1 else None


def _guess(source: Source, lines: list[str], name: str) -> Guess:
    delimiter = DELIMITERS[name]
    quoted = is_quoted(lines, delimiter) if source.quoted == "auto" else source.quoted
    rows = [row for row in islice(split_rows(lines, delimiter, quoted), _ROWS) if not row.is_open]
    width = next((size for size, _ in Counter(len(row.cells) for row in rows[::-1] if row.cells).most_common(1)), 1)
    wanted = {plain_name(source.field)} if source.field and not source.field.isdigit() else set(USUAL_NAMES)
    top = [(row, list(map(str.strip, row.cells))) for row in rows[:_MOST_ROWS_ABOVE] if row.cells]
    # A title fills one cell, and a spreadsheet pads it with empty ones.
    full = [(row, cells) for row, cells in top if len(cells) == width and sum(map(bool, cells)) >= min(width, 2)]
    # Only titles may lie above a header: lower down, `article` is just a value.
    above = [(row, cells) for row, cells in top if _may_be_header(row, cells, full, bool(source.field))]
    named = [(row, cells) for row, cells in above if wanted & set(map(plain_name, cells))]
    named = [(row, cells) for row, cells in named if not _recurs(row, cells, rows)]
    header_line, columns = 0, [str(number) for number in range(1, width + 1)]
    if source.header is not False and (found := named or full):
        row, cells = found[0]
        if named or source.header is True or (_is_heading(cells) and not _recurs(row, cells, rows)):
            header_line, columns = row.line, cells
    body = [row for row in rows if row.line > header_line]
    sample = [dict(zip(columns, row.cells or [], strict=False)) for row in body if row.fits(len(columns))]
    table = Table(name, quoted, tuple(columns), header_line)
    return Guess(table, sample, len(sample) / len(body) if body else 1, bool(named and header_line))


def _may_be_header(row: Row, cells: list[str], full: list[tuple[Row, list[str]]], is_asked_for: bool) -> bool:
    """The full rows above a header are passed over, so it takes much to believe that they are not data."""
    passed_over = [earlier for place, earlier in full if place.line < row.line]
    if not passed_over:
        return True
    are_names = _is_heading(cells) and (is_asked_for or all(map(_NAME.fullmatch, cells)))
    return are_names and len(passed_over) <= _MOST_FULL_ROWS_ABOVE and not any(map(_is_prose_row, passed_over))


def _is_prose_row(cells: list[str]) -> bool:
    return any(len(cell.split()) > 3 for cell in cells)


def _is_heading(cells: list[str]) -> bool:
    return not any(
        len(cell) > 40 or _VALUE.search(cell) or len(cell.split()) > 3 or cell.endswith(tuple(".!。！"))
        for cell in cells
    )


def _recurs(row: Row, cells: list[str], rows: list[Row]) -> bool:
    """Whether a cell is a value of its column, such as a label. A header that comes again whole does not count."""
    others = [other.cells for other in rows if other.cells and other.cells != row.cells]
    repeats = (sum(other[index : index + 1] == [cell] for other in others) for index, cell in enumerate(cells) if cell)
    return any(count > 1 for count in repeats)


def is_quoted(lines: list[str], delimiter: str) -> bool | None:
    """Many TSV files quote nothing. In those, most rows that have a quotation mark break CSV's rules."""
    if delimiter in ",;":
        return True
    marked = [row for row in islice(split_rows(lines, delimiter, True), 10 * _ROWS) if '"' in row.raw]
    cell = rf'(?:"(?:[^"]|"")*+"|[^"\n{delimiter}]*+)'
    proper = re.compile(rf"{cell}(?:[{delimiter}]{cell})*+\n?")
    judged = [row for row in marked if not (row.is_open and row.line > 1)]
    kept_rules = [row for row in judged if row.cells and proper.fullmatch(row.raw) and not are_rows(row, delimiter)]
    if len(kept_rules) <= len(judged) / 2:
        return False if judged else None
    # A whole cell in quotation marks may still be a quotation, unless they were needed or the header has them.
    is_sure = any(row.line == 1 or re.search(rf'["\n{delimiter}]', "".join(row.cells or [])) for row in kept_rules)
    return True if is_sure or len(kept_rules) > len(lines) / 2 else None
