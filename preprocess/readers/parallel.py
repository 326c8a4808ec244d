"""Two files whose lines translate each other. A pair is a document of two lines."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

from pipeline.errors import InputError
from preprocess.readers.detect import detect_form
from preprocess.readers.files import CorpusFile, partner_of
from preprocess.readers.pieces import Cursor, Piece
from preprocess.readers.records import BadRecord, Document, Record, Unreadable, encoding_fault


def _second(file: CorpusFile) -> Cursor:
    partner = partner_of(file)
    return Cursor(Piece(partner), detect_form(replace(partner, source=file.source)))


def _lines(cursor: Cursor) -> Iterator[bytes]:
    try:
        yield from (line for _, _, line in cursor.lines())
    except Unreadable as error:
        raise InputError(f"{cursor.file.location}, line {error.line}: {error.problem}") from None


def check_parallel(files: list[CorpusFile]) -> None:
    """Reads both files through: with a line lost, every later pair would be wrong."""
    if files[1:]:
        raise InputError(
            f"{files[0].source.path} is {len(files):,} files, and `parallel` translates one. "
            f"List each with its own: {files[0].key}='[{{path: a.en, parallel: a.de}}, …]'."
        )
    cursors = Cursor(Piece(files[0]), detect_form(files[0])), _second(files[0])
    first, second = (
        max((number for number, line in enumerate(_lines(cursor), 1) if line.strip()), default=0) for cursor in cursors
    )
    if first != second:
        raise InputError(
            f"{files[0].location} has {first:,} lines, but {cursors[1].file.location} has {second:,}. "
            "Parallel files need a line for each pair. Check that they belong together."
        )


def read_parallel(cursor: Cursor) -> Iterator[Record]:
    cursors = cursor, _second(cursor.file)
    for number, pair in enumerate(zip_longest(*map(_lines, cursors), fillvalue=b""), 1):
        # Other line separators go too, so that the one between the two is the only one.
        sides = [" ".join(line.decode(errors="replace").split()) for line in pair]
        faults = [
            f"in {one.label}, {fault}"
            for one, line, side in zip(cursors, pair, sides, strict=True)
            if (fault := encoding_fault(line, one.file, one.form) if side else "the line is blank. Remove the pair.")
        ]
        if not faults:
            yield Document(f"{cursor.label}:{number}", "\n".join(sides).encode())
        elif any(sides):
            yield BadRecord.of(number, faults[0], b"".join(pair))
