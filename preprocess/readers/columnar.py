"""Parquet and Arrow. Only the columns in use are read, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import InputError
from preprocess.readers.annotations import MalformedRecord, show
from preprocess.readers.fields import document_of, plain_name
from preprocess.readers.files import CorpusFile
from preprocess.readers.form import Form
from preprocess.readers.pieces import Cursor
from preprocess.readers.records import BadRecord, Document, Record, check_size, encoding_fault
from preprocess.readers.streams import BLOCK_SIZE, open_bytes

_ROWS_AT_ONCE = 256
_SAMPLE_ROWS = 50
_LARGEST_BATCH_TO_WEIGH = 2**24


@contextmanager
def _open(file: CorpusFile, form: Form) -> Iterator[Any]:
    with open_bytes(file) as (stream, compression):
        is_stream = form.format == "arrow" and not stream.peek(6).startswith(b"ARROW1")
        if compression and not is_stream:
            raise InputError(f"{file.location} is {form.format.title()} within {compression}. Unpack it first.")
        try:
            if is_stream:
                yield pa.ipc.open_stream(stream)
            elif form.format == "arrow":
                yield pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
            else:
                yield pq.ParquetFile(
                    stream, buffer_size=4 * BLOCK_SIZE, pre_buffer=False, page_checksum_verification=True
                )
        except MemoryError:
            raise InputError(
                f"{file.location} is damaged, or has a batch too large for memory. Copy it again, or save smaller ones."
            ) from None
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{file.location} is a truncated or damaged {form.format.title()} file ({str(error).strip()}). "
                "Copy it again."
            ) from None


def _columns_in_use(form: Form, names: list[str]) -> list[str]:
    """All, if the text's is not among them, so that a message can list them."""
    field = form.field or ""
    texts = {field, field.partition(".")[0], dict(form.annotations).get("turns")}
    wanted = texts | {"id", *dict(form.annotations).values()}
    if form.search:
        searched = {plain_name(part) for name in form.search for part in (name, name.partition(".")[0])}
        wanted |= {name for name in names if plain_name(name) in searched}
    return [name for name in names if name in wanted] if texts & set(names) else names


def part_sizes(file: CorpusFile, form: Form) -> list[int] | None:
    """Bytes of text in each row group or batch, roughly. An Arrow stream has no index of them."""
    with _open(file, form) as reader:
        if isinstance(reader, pq.ParquetFile):
            used = set(_columns_in_use(form, reader.schema_arrow.names))
            paths = [reader.schema.column(index).path for index in range(len(reader.schema))]
            leaves = [index for index, path in enumerate(paths) if {path, path.partition(".")[0]} & used]
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            return [sum(group.column(index).total_uncompressed_size for index in leaves) for group in groups]
        count = getattr(reader, "num_record_batches", 0)
        if not count or file.size // count > _LARGEST_BATCH_TO_WEIGH:
            return [file.size // count] * count if count else None
        # Batches may be compressed, and the index does not say how much.
        return [max(file.size // count, reader.get_batch(0).nbytes // 2)] * count


def _batches(cursor: Cursor) -> Iterator[tuple[int, Any]]:
    """Each with the number of its row group, or of the file's own batch."""
    part = slice(cursor.piece.start, cursor.piece.end)
    with _open(cursor.file, cursor.form) as reader:
        if isinstance(reader, pq.ParquetFile):
            columns = _columns_in_use(cursor.form, reader.schema_arrow.names)
            for index in range(reader.num_row_groups)[part]:
                for batch in reader.iter_batches(_ROWS_AT_ONCE, [index], columns, use_threads=False):
                    yield index, batch
            return
        columns, batches = _columns_in_use(cursor.form, reader.schema.names), reader
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            batches = map(reader.get_batch, range(reader.num_record_batches)[part])
        for index, batch in enumerate(batches, cursor.piece.start):
            batch = batch.select(columns)
            _validate(batch)
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                yield index, batch.slice(start, _ROWS_AT_ONCE)


def _validate(batch: Any) -> None:
    """Arrow trusts a file's offsets, and would read beyond a damaged buffer."""
    batch.validate()
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # That makes only its own row a bad one.
                raise


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    columns = [_values(column) for column in batch.columns]
    return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True))


def _values(column: Any) -> list[Any]:
    """Bytes become text. Those that are not UTF-8 stay bytes, as Arrow does not check its strings."""
    try:
        values = column.to_pylist()
    except UnicodeDecodeError:
        values = column.cast(pa.large_binary()).to_pylist() if column.type.num_fields == 0 else [None] * len(column)
    except (ValueError, OverflowError):  # A date that Python cannot hold, in a column that is no text.
        return [None] * len(column)
    return [_decoded(value) if type(value) is bytes else value for value in values]


def _decoded(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def sample_columns(cursor: Cursor) -> list[dict[str, Any]]:
    """The first rows. Where the schema settles the field, no row is read."""
    with _open(cursor.file, cursor.form) as reader:
        names = (reader.schema_arrow if isinstance(reader, pq.ParquetFile) else reader.schema).names
    if (cursor.file.source.field or "text") in names:
        return [dict.fromkeys(names)]
    return [row for _, batch in islice(_batches(cursor), 1) for row in _rows(batch.slice(0, _SAMPLE_ROWS))]


def read_columns(cursor: Cursor) -> Iterator[Record]:
    part = first = -1
    for index, batch in _batches(cursor):
        if index != part:
            part, first = index, cursor.count + 1
        for row in _rows(batch):
            cursor.count += 1
            record: Record
            try:
                if isinstance(text := row.get(cursor.form.field or ""), bytes):
                    raise MalformedRecord(encoding_fault(text, cursor.file, cursor.form))
                record = document_of(row, cursor, f"{index}.{cursor.count - first}")
            except MalformedRecord as error:
                record = BadRecord.of(cursor.count, str(error), show(row, 500).encode())
            if isinstance(record, Document):
                check_size(len(record.text), cursor.count)
            yield record
