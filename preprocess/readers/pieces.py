"""A part of a file, and its lines."""

import codecs
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pipeline.errors import InputError
from preprocess.readers import records
from preprocess.readers.encodings import as_utf8
from preprocess.readers.files import CorpusFile
from preprocess.readers.form import Form
from preprocess.readers.streams import open_bytes


@dataclass(frozen=True, slots=True)
class Piece:
    """Pieces that tile a file give each of its documents exactly once, wherever they are cut.

    They count bytes, row groups of Parquet, batches of Arrow, or the chunks of a file that was unpacked.
    """

    file: CorpusFile
    start: int = 0
    end: int | None = None


class Cursor:
    """One reading of a piece."""

    def __init__(self, piece: Piece, form: Form) -> None:
        self.piece, self.file, self.form, self.label = piece, piece.file, form, piece.file.label
        self.count = 0  # Lines or rows that start in the piece, so far. Their sums place a bad record in its file.

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """The whole file, in UTF-8."""
        with open_bytes(self.file) as (stream, _):
            try:
                yield as_utf8(stream, self.form.encoding, self.form.lone_returns)
            except EOFError as error:
                raise InputError(f"{self.file.location} is truncated: {error}. Copy it again.") from None

    def lines(self, past_end: bool = False) -> Iterator[tuple[int, int, bytes]]:
        """Each line that starts in the piece: its number there, its offset in the file, and its bytes."""
        most, end = records.MAX_DOCUMENT_SIZE, self.piece.end or math.inf
        with self.open() as stream:
            number = offset = 0
            if self.piece.start:
                offset = stream.seek(self.piece.start - 1) + len(stream.readline(most))
            while (offset < end or past_end) and (line := stream.readline(most + 1)):
                number, size = number + 1, len(line)
                if size > most:
                    records.check_size(size, number)
                if offset < end:
                    self.count = number
                # Files joined with `cat` keep their byte order marks, and DOS ended a file with 0x1a.
                yield number, offset, line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
                offset += size
