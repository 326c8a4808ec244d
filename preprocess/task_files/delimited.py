"""TSV and CSV. A stray quotation mark is text, and never joins two rows."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from pipeline.config.tasks import Task
from pipeline.errors import InputError
from preprocess.readers.dialects import is_quoted
from preprocess.readers.form import DELIMITERS
from preprocess.readers.tables import Row, split_rows
from preprocess.task_files.content import NUMBER, count_words, is_categorical, is_numeric
from preprocess.task_files.names import is_known, plain
from preprocess.task_files.sheet import Sheet, numbered

_TOP = 20  # Rows among which a header may lie, under titles.


def read_delimited(file: str, text: str, usual: str, task: Task) -> Sheet:
    """`usual` is the delimiter that the file's name or the `format` setting suggests."""
    lines = io.StringIO(text, newline="\n").readlines()
    name = _delimiter(lines, usual, task)
    delimiter = DELIMITERS[name]
    quoted = '"' in text and is_quoted(lines, delimiter)
    rows = list(split_rows(lines, delimiter, quoted))
    if not rows:
        raise InputError(f"{file} has no rows. Check the path.")
    rows = rows[_titles(rows, delimiter, task) :]
    width = len(rows[0].cells or _bare(rows[0].raw, delimiter))
    if quoted is not False:
        rows = list(_unmerged(rows, delimiter, width, bool(quoted)))
    for row in rows:
        if row.cells is None:
            raise InputError(
                f"{file}, line {row.line}: its quotation marks do not pair up. "
                'Put the cell in quotation marks, and write one within it as "".'
            )
        if len(row.cells) != width and not row.fits(width):
            raise InputError(
                f"{file}, line {row.line}: it has {len(row.cells)} cells, but line {rows[0].line} has {width}. "
                f"Give every row the same columns, and quote any cell that holds a {name} or a line end."
            )
    cells, places = [row.cells or [] for row in rows], [row.line for row in rows]
    while width > 1 and not any(row[width - 1].strip() for row in cells):  # Spreadsheets pad their rows.
        width -= 1
    form = {"tab": "TSV", "comma": "CSV"}.get(name, f"CSV with {name}s")
    if not _has_header(f"{file}, line {places[0]}", cells, width, task):
        return Sheet(file, f"{form} with no header", numbered(width), cells, places, is_named=False)
    header, line = cells[0], places[0]
    kept = [index for index, row in enumerate(cells) if row != header]  # Files joined with `cat` repeat it.
    form += f" with its header on line {line}" * (line > 1)
    names = [cell.strip() or str(number) for number, cell in enumerate(header[:width], 1)]
    return Sheet(file, form, names, [cells[i] for i in kept], [places[i] for i in kept], header_line=line)


def names_in(cells: list[str], task: Task) -> int:
    """How many are usual names of columns, or those that the user gave."""
    columns = task.columns
    given = (columns.text, columns.text_pair, columns.label, columns.id, *columns.options)
    asked = {plain(name) for name in given if name and not name.isdigit() and name != "none"}
    return sum(is_known(cell) or plain(cell) in asked for cell in cells)


def _bare(line: str, delimiter: str) -> list[str]:
    return line.rstrip("\n").split(delimiter)


def _delimiter(lines: list[str], usual: str, task: Task) -> str:
    """The one that finds a header, or else gives the rows an equal width."""

    def merit(name: str) -> tuple[int, float, bool, bool]:
        rows = [row.cells or [] for row in islice(split_rows(lines[:400], DELIMITERS[name], True), 100)] or [[]]
        counts = [names_in(cells, task) * _is_heading(cells) for cells in rows[:_TOP]]
        # Any delimiter finds a lone name, and below the first row, one name may be a value.
        named = max([counts[0] * (len(rows[0]) > 1 or name == usual), *(count for count in counts if count > 1)])
        width, count = Counter(map(len, rows)).most_common(1)[0]
        fit = count / len(rows) if width > 1 else 0
        # Sentences have commas too, so another delimiter must fit every row, and in a TSV file, find a header.
        fit = max(fit, 0.1) if name == usual else fit * (fit == 1 and usual != "tab")
        return named, fit, name == "tab", name == usual

    return max(DELIMITERS, key=merit)


def _titles(rows: list[Row], delimiter: str, task: Task) -> int:
    """How many rows lie above the header. Each fills one cell, or is a comment."""
    for index, row in enumerate(rows[:_TOP] if task.header is not False else ()):
        cells = [cell for cell in row.cells or _bare(row.raw, delimiter) if cell.strip()]
        if len(cells) > 1 and _is_heading(cells) and names_in(cells, task) > 1:
            return index
        if len(cells) > 1 and not row.raw.startswith("# "):
            break
    return 0


def _unmerged(rows: list[Row], delimiter: str, width: int, quoted: bool) -> Iterator[Row]:
    """Reads again, with quotation marks as text, the rows that CSV's rules break or join."""
    # Where cells are quoted, they may hold the delimiter, so a line must also have a usual label.
    is_like_others = _label_test(rows, width) if quoted else lambda cells: True
    for row in rows:
        if '"' in row.raw and (not row.fits(width) or "\n" in row.raw[:-1]) and (width > 1 or row.cells is None):
            lines = enumerate(row.raw.removesuffix("\n").split("\n"), row.line)
            apart = [(number, line, line.split(delimiter)) for number, line in lines if line.strip()]
            if all(len(cells) == width and is_like_others(cells) for _, _, cells in apart):
                yield from (Row(*parts) for parts in apart)
                continue
        yield row


def _label_test(rows: list[Row], width: int) -> Callable[[list[str]], bool]:
    """By the column that is most like a label: it has the fewest values, or numbers."""
    sound = [row.cells for row in rows[1:] if row.cells and row.fits(width) and "\n" not in row.raw[:-1]]
    columns = [{cells[index] for cells in sound} - {""} for index in range(width)]
    numeric = [all(map(NUMBER.fullmatch, values)) for values in columns]
    filled = [index for index in range(width) if columns[index]]
    if not filled:
        return lambda cells: False
    index = min(filled, key=lambda i: (not numeric[i], len(columns[i]), max(map(len, columns[i]))))
    values = columns[index]
    is_open = numeric[index] and len(values) > min(10, len(sound) / 2)  # Scores or ids, of which more will come.
    return lambda cells: cells[index] in values or (is_open and bool(NUMBER.fullmatch(cells[index])))


def _is_heading(cells: list[str]) -> bool:
    return not any(count_words(cell) > 4 or (re.search(r"[.!?。！？]\s*$", cell) and len(cell) > 4) for cell in cells)


def _has_header(place: str, cells: list[list[str]], width: int, task: Task) -> bool:
    if task.header != "auto":
        return task.header
    first = [cell.strip() for cell in cells[0][:width]]
    known = names_in(first, task)
    if known > 1 or known == width:
        return True
    body = [row for row in cells[1:] if row != cells[0]]
    columns = [[row[index].strip() for row in body] for index in range(width)]
    pairs = [(cell, column) for cell, column in zip(first, columns, strict=True) if cell]
    if any(cell in column or cell in task.labels or NUMBER.fullmatch(cell) for cell, column in pairs):
        if not known or not _is_heading(first) or any(is_known(cell) and cell in column for cell, column in pairs):
            return False
    elif not _is_heading(first):
        if not known and not any(is_numeric(column) for _, column in pairs):
            return False
    elif known or any(is_numeric(column) for _, column in pairs):
        return True
    elif not any(map(is_categorical, columns)) and any(count_words(cell) > 2 for cell in first):
        return False
    raise InputError(f"{place} may be a header or a record. Set header=true or header=false.")
