"""What every format is read into: rows of cells, whose meaning is not yet known."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import InputError


@dataclass
class Sheet:
    file: str
    form: str  # such as "TSV with no header"
    names: list[str]  # Numbers from 1, if the file gives none.
    rows: Sequence[Sequence[Any]]
    places: Sequence[int | str]  # of each row, in `unit`s
    unit: str = "line"
    is_named: bool = True
    header_line: int = 0
    usual: dict[str, str] = field(default_factory=dict)  # For a role, the column that the format gives it.
    word_lines: Sequence[Sequence[int]] = ()  # In CoNLL, where a row spans a line for each word.
    classes: dict[str, list[str]] = field(default_factory=dict)  # What a column's numbers stand for.

    def place(self, row: int, word: int | None = None) -> str:
        where = self.word_lines[row][word] if self.word_lines and word is not None else self.places[row]
        return f"{self.file}, {self.unit} {where}"

    def column(self, index: int) -> list[Any]:
        return [row[index] for row in self.rows]

    def refusal(self, problem: str) -> InputError:
        """For a fault of the columns, and not of one row."""
        where = f"{self.file}, line {self.header_line}" if self.header_line else self.place(0)
        listed = f"are {quoted(self.names)}" if self.is_named else f"have no header, so number 1 to {len(self.names)}"
        return InputError(f"{where}: {problem} Its columns {listed}.")


class Fault(Exception):
    """A cell's problem and its remedy. The caller adds the place."""

    def __init__(self, problem: str, word: int | None = None) -> None:
        super().__init__(problem)
        self.word = word


def numbered(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def quoted(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(f"`{name}`" for name in names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
