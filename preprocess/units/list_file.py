"""Reading the user's list: a unit to a line, then perhaps a tab and its kind."""

import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.errors import InputError
from pipeline.marks import IN_ENTITY, IN_PHRASE
from preprocess.units.mentions import KINDS

_KINDS = KINDS | {"": IN_PHRASE | IN_ENTITY}
# Bytes that are not UTF-8 arrive as surrogates. NUL is valid, but betrays UTF-16 or a binary file.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_KIND_WITHOUT_TAB = re.compile(r'(?:[,;|] *"?|  )(entity|phrase)"?$', re.IGNORECASE)


def read_list(path: Path) -> Iterator[tuple[str, int]]:
    """Each entry's text, and the marks of its kinds."""
    is_empty = True
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    is_empty = False
                    yield _parse(line, path, number)
    except OSError as error:
        raise InputError(
            f"objective.units={path} cannot be read: {error.strerror}. Give a text file with one unit to a line."
        ) from None
    if is_empty:
        raise InputError(f"objective.units={path} is empty. List one unit to a line, or remove the setting.")


def _parse(line: str, path: Path, number: int) -> tuple[str, int]:
    text, _, kind = line.partition("\t")
    text, kind = unquoted(text.strip()), unquoted(kind.strip())
    if _NOT_TEXT.search(line):
        problem = "this is not UTF-8 text. Convert the file, for example with iconv."
    elif not text:
        problem = "nothing stands before the tab. Begin the line with the unit."
    elif kind.lower() not in _KINDS:
        problem = f"{kind[:40]!r} follows the tab. Write `entity`, `phrase`, or nothing for both."
    elif not kind and (misplaced := _KIND_WITHOUT_TAB.search(line.rstrip()[-12:])):
        problem = f"`{misplaced[1]}` must follow a tab. Save the file with tabs between its columns."
    else:
        return text, _KINDS[kind.lower()]
    raise InputError(f"{path}, line {number}: {problem}")


def unquoted(cell: str) -> str:
    """Spreadsheets put quotes around a cell that has a comma or a quote."""
    if len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', ""):
        return cell[1:-1].replace('""', '"').strip()
    return cell
