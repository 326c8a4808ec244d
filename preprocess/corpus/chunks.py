"""A large file that can only be read from its start is unpacked by one task into chunks, which all workers share.

The chunks are scratch. Their sizes are kept beside the shards, so a later job knows the file's groups without them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

import numpy as np
import orjson
import pyarrow as pa

from pipeline.io.fan_out import fan_out
from pipeline.io.storage import Marker, digest, staged
from preprocess.corpus.annotations import Annotations
from preprocess.corpus.detect import detect_form
from preprocess.corpus.document import Document, Record
from preprocess.corpus.documents import read_records
from preprocess.corpus.groups import Group
from preprocess.job import Counters, Job
from preprocess.readers.cursor import Cursor, Piece
from preprocess.readers.records import Skipped

_BATCH_SIZE = 1_000_000
# A document has an id, and a skipped record a line, a cause and a reason.
_SCHEMA = pa.schema({"name": pa.string(), "text": pa.binary(), "annotations": pa.binary(), "line": pa.int64()})

Sized = TypeVar("Sized", bound=Record)


class Unpacked(Marker):
    """The marker that a file has been unpacked, with the index of its chunks."""

    sizes: list[int]  # Each chunk's bytes of text.


def runs_of(records: Iterable[Sized], size: int) -> Iterator[list[Sized]]:
    """Batches records into runs of about `size` bytes.

    A short tail joins the run before it, as a tiny shard has few random partners.
    """
    run: list[Sized] = []
    filled = full_length = 0
    for record in records:
        run.append(record)
        filled += len(record.text) + 1
        if not full_length and filled >= size:
            full_length, filled = len(run), 0
        elif full_length and filled >= size // 4:
            yield run[:full_length]
            run, full_length = run[full_length:], 0
    if run:
        yield run


def _key(job: Job, group: Group) -> str:
    """The same for a file's group and for those of its chunks."""
    identity = Group((Piece(group.pieces[0].file),), group.held_out, 0).identity
    return digest(identity + group.decoded_by, job.config.data.shard_size)


def index_path(job: Job, group: Group) -> Path:
    """The path of a packed file's `Unpacked` marker."""
    return job.run.shards / job.shard_file("store", f"{_key(job, group)}.chunks")


def chunk_folder(job: Job) -> Path:
    """The folder of all chunks. The key in its name marks it as Maskwright's, with all its subfolders."""
    return job.run.scratch / "chunks" / digest(job.config.data.shard_size)


def chunk_path(job: Job, chunk: Group) -> Path:
    return chunk_folder(job) / fan_out(f"{digest(_key(job, chunk), chunk.pieces[0].start)}.arrow")


def _chunk(group: Group, number: int, size: int) -> Group:
    return Group(
        (Piece(group.pieces[0].file, number, number + 1),),
        group.held_out,
        size,
        packed=True,
        decoded_by=group.decoded_by,
    )


def chunks_of(job: Job, group: Group) -> list[Group]:
    """A group for each chunk of a packed file, once it has been unpacked."""
    return [_chunk(group, number, size) for number, size in enumerate(Unpacked.load(index_path(job, group)).sizes)]


def all_groups(job: Job) -> list[Group]:
    """The job's groups, with each packed one replaced by its chunks."""
    return [part for group in job.groups for part in (chunks_of(job, group) if group.packed else [group])]


def unpack(job: Job, group: Group) -> Counters:
    """Reads a packed file from start to end, and writes its records as chunks."""
    (piece,) = group.pieces
    sizes = write_chunks(job, group, read_records(Cursor(piece, detect_form(piece.file)))).sizes
    return {"chunks": len(sizes), "bytes": sum(sizes)}


def write_chunks(job: Job, group: Group, records: Iterable[Record]) -> Unpacked:
    """Writes records as the chunks of a packed group, each about a shard's worth, and then their index."""
    sizes: list[int] = []
    for run in runs_of(records, job.config.data.shard_size):
        path = chunk_path(job, _chunk(group, len(sizes), 0))
        sizes.append(sum(len(record.text) for record in run))
        if not path.is_file():
            _write_chunk(path, run)
        run.clear()
    index = Unpacked(sizes=sizes)
    index.save(index_path(job, group))
    return index


def _write_chunk(path: Path, records: list[Record]) -> None:
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with staged(path) as temporary, pa.ipc.new_stream(str(temporary), _SCHEMA, options=options) as writer:
        for batch in runs_of(records, _BATCH_SIZE):
            writer.write_batch(pa.record_batch(list(zip(*map(_as_row, batch), strict=True)), _SCHEMA))


def _as_row(record: Record) -> tuple[str, bytes, bytes | None, int]:
    if isinstance(record, Skipped):
        return record.cause, record.text, record.reason.encode(), record.line + 1
    given = orjson.dumps(record.annotations, default=np.ndarray.tolist) if record.annotations else None
    return record.id, record.text, given, 0


def read_chunk(job: Job, chunk: Group) -> Iterator[Record]:
    """Reads back the documents and skipped records of one chunk."""
    with chunk_path(job, chunk).open("rb") as stream:
        for batch in pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False)):
            for name, text, given, line in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                if line:
                    yield Skipped(line - 1, name, text, given.decode())
                else:
                    yield Document(name, text, given and _annotations(given))


def _annotations(stored: bytes) -> Annotations:
    lists = orjson.loads(stored)
    return Annotations(
        **{
            kind.name: np.array(lists[kind.name], np.int64).reshape((-1,) if kind.name == "words" else (-1, 2))
            for kind in fields(Annotations)
            if lists.get(kind.name) is not None
        }
    )
