"""Reading a group's documents, and setting its bad records aside."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import orjson

from preprocess.corpus.chunks import read_chunk
from preprocess.corpus.detect import detect_form
from preprocess.corpus.document import Document, Record
from preprocess.corpus.documents import read_records
from preprocess.corpus.groups import Group
from preprocess.corpus.selection import NOT_SELECTED
from preprocess.job import Job
from preprocess.readers.cursor import Cursor
from preprocess.readers.raw import fetched_ahead
from preprocess.readers.records import BAD_RECORD, BLANK_ROW


class GroupReader:
    """Reads a group's documents, and counts its records.

    The figures are complete once every piece has been read to its end.
    """

    def __init__(self, job: Job, group: Group) -> None:
        self._job, self._group = job, group
        self.forms: dict[str, tuple[str, int]] = {}  # As in a `Reading`.
        self.records = 0  # good and bad
        self.skipped: Counter[str] = Counter()  # The records that gave no document, by reason.
        self.lines = 0  # Those that a later piece of the same file must add to its own.
        self.bad = bytearray()  # A line of JSON for each bad record.
        self.left_out: list[tuple[str, str]] = []  # The id and the text of some records that `where` does not keep.

    def pieces(self) -> Iterator[Iterator[Document]]:
        """Yields an iterator over the documents of each piece."""
        pieces = self._group.pieces
        for index, (piece, file) in enumerate(zip(pieces, fetched_ahead(piece.file for piece in pieces), strict=True)):
            cursor = Cursor(replace(piece, file=file), detect_form(file))
            if not piece.start:
                first, count = self.forms.get(form := str(cursor.form), (file.label, 0))
                self.forms[form] = first, count + 1
            records = read_chunk(self._job, self._group) if self._group.packed else read_records(cursor)
            yield self._documents(records, cursor, index)

    def _documents(self, records: Iterator[Record], cursor: Cursor, piece: int) -> Iterator[Document]:
        for record in records:
            if isinstance(record, Document):
                self.records += 1
                yield record._replace(piece=piece) if piece else record
            elif record.reason != BLANK_ROW:
                self.skipped[record.reason] += 1
                self.records += record.reason == NOT_SELECTED
                if record.reason == NOT_SELECTED and record.cause:
                    self.left_out.append((record.cause, record.text.decode()))
                elif record.reason == BAD_RECORD:
                    self.records += 1
                    text = record.text.decode(errors="backslashreplace")
                    entry = [piece, cursor.form.unit, record.line, record.cause, text]
                    self.bad += orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)
        self.lines = cursor.count
