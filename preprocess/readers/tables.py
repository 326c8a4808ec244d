"""CSV and TSV. A stray quotation mark costs its own row, and never swallows the next ones."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from preprocess.readers import records
from preprocess.readers.annotations import MalformedRecord
from preprocess.readers.fields import document_of
from preprocess.readers.form import DELIMITERS
from preprocess.readers.pieces import Cursor
from preprocess.readers.records import BadRecord, Record, check_size, encoding_fault, truncated


class Row(NamedTuple):
    line: int
    raw: str
    cells: list[str] | None  # None if its quotation marks make no sense.
    is_open: bool = False  # The text ended within its quotation marks.

    def fits(self, width: int) -> bool:
        return self.cells is not None and len(self.cells) >= width and not "".join(self.cells[width:]).strip()


def split_rows(lines: Iterable[str], delimiter: str, quoted: bool | None) -> Iterator[Row]:
    """Leaves out blank rows. `quoted` is as in a Table."""
    csv.field_size_limit(2**31 - 1)  # Ours is checked below.
    numbered = enumerate(lines, 1)
    returned: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    ran_out = False

    def record_lines() -> Iterator[str]:
        nonlocal ran_out
        size = len(taken[0][1])
        yield taken[0][1]
        while following := returned.popleft() if returned else next(numbered, None):
            taken.append(following)
            if (size := size + len(following[1])) > records.MAX_DOCUMENT_SIZE:
                return
            yield following[1]
        ran_out = True

    while first := returned.popleft() if returned else next(numbered, None):
        number, line = first
        row = Row(number, line, line.rstrip("\r\n").split(delimiter))
        if quoted is not False and '"' in line:
            taken, ran_out = [first], False
            try:
                cells = next(csv.reader(record_lines(), delimiter=delimiter, strict=True, skipinitialspace=True))
            except csv.Error:
                cells = None
            enclosed = Row(number, "".join(text for _, text in taken), cells, cells is None and ran_out)
            if cells is not None and (quoted or _needs_quotes(enclosed, delimiter)):
                row = enclosed
            else:
                returned.extendleft(reversed(taken[1:]))
                if quoted:
                    row = enclosed if len(enclosed.raw) > records.MAX_DOCUMENT_SIZE else enclosed._replace(raw=line)
        if row.cells is None or "".join(row.cells).strip():
            yield row


def are_rows(row: Row, delimiter: str) -> bool:
    """Whether it has several lines, each with all its cells: then two stray quotation marks have joined them."""
    lines = row.raw.removesuffix("\n").split("\n")
    return len(lines) > 1 and all(line.count(delimiter) + 1 == len(row.cells or []) > 1 for line in lines)


def _needs_quotes(row: Row, delimiter: str) -> bool:
    content = "".join(row.cells or [])
    return any(special in content for special in ('"', "\n", delimiter)) and not are_rows(row, delimiter)


def read_table(cursor: Cursor) -> Iterator[Record]:
    table = cursor.form.table
    assert table
    lines = (line.decode(errors="surrogateescape").replace("\r\n", "\n") for _, _, line in cursor.lines())
    columns, key = list(table.columns), cursor.file.key
    for row in split_rows(lines, DELIMITERS[table.delimiter], table.quoted):
        if row.line <= table.header_line:
            continue
        check_size(len(row.raw), row.line)
        if row.is_open:
            raise truncated(row.line, f"a quotation mark is never closed (if it is text, set {key}.quoted=false)")
        if not row.raw.endswith("\n") and row.cells and len(row.cells) < len(columns):
            raise truncated(row.line, f"its last row has {len(row.cells)} of {len(columns)} cells")
        raw = row.raw.encode(errors="surrogateescape")
        try:
            if fault := encoding_fault(raw, cursor.file, cursor.form):
                raise MalformedRecord(fault)
            if row.cells is None:
                raise MalformedRecord(
                    f'its quotation marks do not pair up. Write one within a cell as "", or set {key}.quoted=false.'
                )
            if not row.fits(len(columns)):
                raise MalformedRecord(
                    f"it has {len(row.cells)} cells, and the table {len(columns)} columns. "
                    f"Quote any cell that holds a {table.delimiter} or a line end, or set {key}.delimiter."
                )
            cells = list(map(str.strip, row.cells[: len(columns)]))
            if cells != columns or not table.header_line:  # Files joined with `cat` repeat their header.
                yield document_of(dict(zip(columns, cells, strict=True)), cursor, row.line)
        except MalformedRecord as error:
            yield BadRecord.of(row.line, str(error), raw)
