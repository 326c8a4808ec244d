"""Reading a group's documents, and setting its bad records aside."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import orjson

from preprocess.chunks import read_chunk
from preprocess.groups import Group
from preprocess.job import Job
from preprocess.readers.detect import detect_form
from preprocess.readers.documents import read_records
from preprocess.readers.pieces import Cursor
from preprocess.readers.records import BadRecord, Document, Record
from preprocess.readers.streams import fetched_ahead


class GroupReader:
    """Its figures are complete once every piece has been read to its end."""

    def __init__(self, job: Job, group: Group) -> None:
        self._job, self._group = job, group
        self.forms: dict[str, tuple[str, int]] = {}  # As in a `Reading`.
        self.counts: Counter[str] = Counter()  # `records` and `bad`
        self.lines = 0  # Those that a later piece of the same file must add to its own.
        self.bad = bytearray()  # A line of JSON for each bad record.

    def pieces(self) -> Iterator[Iterator[Document]]:
        pieces = self._group.pieces
        for index, (piece, file) in enumerate(zip(pieces, fetched_ahead(piece.file for piece in pieces), strict=True)):
            cursor = Cursor(replace(piece, file=file), detect_form(file))
            if not piece.start:
                first, count = self.forms.get(form := str(cursor.form), (file.label, 0))
                self.forms[form] = first, count + 1
            records = read_chunk(self._job, self._group) if self._group.packed else read_records(cursor)
            yield self._documents(records, cursor, index)

    def _documents(self, records: Iterator[Record], cursor: Cursor, piece: int) -> Iterator[Document]:
        count = 0
        for record in records:
            count += 1
            if isinstance(record, BadRecord):
                self.counts["bad"] += 1
                text = record.text.decode(errors="backslashreplace")
                entry = [piece, cursor.form.unit, record.line, record.cause, text]
                self.bad += orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)
            else:
                yield record._replace(piece=piece) if piece else record
        self.counts["records"] += count
        self.lines = cursor.count
