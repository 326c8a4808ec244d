"""Reading the documents that begin in a piece of a file, whatever its format."""

from collections.abc import Callable, Iterator

from pipeline.errors import InputError
from preprocess.readers.columnar import read_columns
from preprocess.readers.detect import detect_form
from preprocess.readers.files import CorpusFile
from preprocess.readers.form import Form
from preprocess.readers.inference import read_inference
from preprocess.readers.json_records import read_json, read_jsonl
from preprocess.readers.parallel import read_parallel
from preprocess.readers.pieces import Cursor, Piece
from preprocess.readers.plain import read_plain
from preprocess.readers.records import BadRecord, Document, Record, Unreadable
from preprocess.readers.streams import BLOCK_SIZE, open_raw
from preprocess.readers.tables import read_table
from preprocess.readers.trees import read_trees
from preprocess.readers.wet import read_wet
from preprocess.readers.wiki import read_wiki

_READERS: dict[str, Callable[[Cursor], Iterator[Record]]] = {
    "text": read_plain,
    "jsonl": read_jsonl,
    "json": read_json,
    "csv": read_table,
    "parquet": read_columns,
    "arrow": read_columns,
    "wikiextractor": read_wiki,
    "wet": read_wet,
    "parallel": read_parallel,
    "inference": read_inference,
    "trees": read_trees,
}


def read_records(cursor: Cursor) -> Iterator[Record]:
    try:
        yield from _READERS[cursor.form.format](cursor)
    except Unreadable as error:
        raise error_at(cursor, error.line, error.problem) from None


def read_documents(piece: Piece, form: Form) -> Iterator[Document]:
    """A bad record is an error here."""
    cursor = Cursor(piece, form)
    for record in read_records(cursor):
        if isinstance(record, BadRecord):
            raise error_at(cursor, record.line, record.cause)
        yield record


def read_whole_file(file: CorpusFile) -> Iterator[Document]:
    return read_documents(Piece(file), detect_form(file))


def error_at(cursor: Cursor, line: int, problem: str) -> InputError:
    """`line` counts from the start of the cursor's piece."""
    start, place = cursor.piece.start, cursor.file.location
    if start and cursor.form.unit == "row":
        return InputError(f"{place}, row {line} from the start of row group or batch {start}: {problem}")
    if start:
        with open_raw(cursor.file) as stream:
            blocks = (stream.read(min(BLOCK_SIZE, start - 1 - offset)) for offset in range(0, start - 1, BLOCK_SIZE))
            line += 1 + sum(block.count(b"\n") for block in blocks)
    return InputError(f"{place}, {cursor.form.unit} {line}: {problem}")
