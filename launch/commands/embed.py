"""`maskwright embed`: from a corpus to a file of vectors, a few documents at a time."""

import io
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from launch.commands.arguments import split_settings
from launch.display import say
from pipeline.config.load import load_config
from pipeline.errors import InputError
from pipeline.io.ownership import check_result, staged_result
from pipeline.io.paths import place
from pipeline.ragged import offsets_of
from preprocess.corpus.detect import detect_form
from preprocess.corpus.document import Document
from preprocess.corpus.documents import read_records
from preprocess.corpus.folders import list_files
from preprocess.corpus.probe import probe_source
from preprocess.readers.cursor import Cursor, Piece
from preprocess.readers.files import InputFile
from preprocess.readers.records import BAD_RECORD, BLANK_ROW
from preprocess.readers.rows import without_padding_rows
from training.inference.embedding import Embedded, Embedder, check_prompt
from training.inference.load_model import load_trained

_BYTES_AT_ONCE = 200_000
_SECONDS_BETWEEN_LINES = 15

Write = Callable[[list[Document], list[Embedded]], None]


def embed_corpus(
    location: str,
    arguments: Sequence[str],
    layers: list[int] | None,
    pool: str | None,
    step: int | None,
    prompt: str | None = None,
    prefix: str | None = None,
) -> Path:
    """Writes the embeddings of a corpus's documents to a Parquet or NumPy file, and returns its path."""
    own, settings = split_settings(arguments, "embed", "corpus", own=("output",), prefixes=("corpus",))
    output = place(own.get("output") or "").expanduser()
    if output.suffix not in (".parquet", ".npy"):
        raise InputError("Say where the vectors go: output=FILE.parquet or output=FILE.npy.")
    if not (sources := load_config("bert", settings).corpus):  # Any recipe reads a corpus alike.
        raise InputError("No text is given. Add corpus=PATH: a file, a folder or a quoted glob.")
    if any(source.chat_template or source.control_tokens for source in sources):
        raise InputError("`embed` reads text as text. Remove corpus.chat_template and corpus.control_tokens.")
    if any(source.curate for source in sources):
        raise InputError("`embed` neither filters nor repairs documents. Remove corpus.curate.")
    files = list_files(sources, "corpus")
    if str(output.absolute()) in (file.location for file in files):
        raise InputError(f"output={output} is among the corpus's files. Choose another.")
    for source in sources:
        probe_source(source, [file for file in files if file.source == source])
    check_prompt(trained := load_trained(location, step).on_best_device(), prompt, prefix)
    embedder = Embedder(trained, layers, pool, prompt, prefix)
    for file in files[:1]:
        say(f"Reading {file.label} as {detect_form(file)}.")
    documents = (document for file in files for document in _documents(file))
    count, said_at = 0, time.monotonic()
    with (_parquet if output.suffix == ".parquet" else _numpy)(output, embedder) as write:
        for chunk in _chunks(documents):
            write(chunk, embedder.embed([document.text for document in chunk]))
            count += len(chunk)
            if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                said_at = time.monotonic()
                say(f"Embedded {count:,} documents so far.")
    say(f"Embedded {count:,} documents, in {embedder.width:,} dimensions.")
    return output


def _documents(file: InputFile) -> Iterator[Document]:
    """A blank row or line is an empty document, so that the nth vector is that of the nth row."""
    cursor = Cursor(Piece(file), form := detect_form(file))
    for record in without_padding_rows(read_records(cursor), form):
        if isinstance(record, Document):
            yield record
        elif record.reason == BAD_RECORD:
            raise cursor.error(record.line, record.cause)
        elif record.reason == BLANK_ROW and form.layout == "line":
            yield Document(f"{file.label}:{record.line}", b"")


def _chunks(documents: Iterator[Document]) -> Iterator[list[Document]]:
    chunk, size = [], 0
    for document in documents:
        chunk.append(document)
        if (size := size + len(document.text) + 16) >= _BYTES_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


@contextmanager
def _parquet(path: Path, embedder: Embedder) -> Iterator[Write]:
    vector = pa.list_(pa.float32(), embedder.width)
    by_token = {"tokens": pa.list_(pa.int32()), "vectors": pa.list_(vector)}
    schema = pa.schema({"id": pa.string(), **(by_token if embedder.pool == "none" else {"vector": vector})})

    def write(documents: list[Document], results: list[Embedded]) -> None:
        columns = [pa.FixedSizeListArray.from_arrays(_rows(results).ravel(), embedder.width)]
        if embedder.pool == "none":
            offsets = offsets_of([len(result.tokens) for result in results]).astype(np.int32)
            tokens = np.concatenate([result.tokens for result in results], dtype=np.int32)
            columns = [pa.ListArray.from_arrays(offsets, values) for values in (tokens, columns[0])]
        writer.write_table(pa.table([[document.id for document in documents], *columns], schema=schema))

    with staged_result(path) as temporary, pq.ParquetWriter(temporary, schema) as writer:
        yield write


@contextmanager
def _numpy(path: Path, embedder: Embedder) -> Iterator[Write]:
    """Token vectors lie end to end, and a second file says where each document's begin."""
    lengths: list[int] = []

    def header() -> bytes:
        """NumPy leaves room in it for the first dimension to grow."""
        shape = sum(lengths), embedder.width
        np.lib.format.write_array_header_1_0(
            text := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
        return text.getvalue()

    def write(_: list[Document], results: list[Embedded]) -> None:
        file.write(_rows(results).astype("<f4").tobytes())
        lengths.extend([len(result.tokens) for result in results] if embedder.pool == "none" else [len(results)])

    starts = path.with_suffix(".offsets.npy")
    if embedder.pool == "none":
        check_result(starts)
    with staged_result(path) as temporary, temporary.open("wb") as file:
        file.write(header())
        yield write
        file.seek(0)
        file.write(header())
        if embedder.pool == "none":
            with staged_result(starts) as second, second.open("wb") as offsets:
                np.save(offsets, offsets_of(lengths))


def _rows(results: list[Embedded]) -> np.ndarray:
    return np.vstack([result.vectors for result in results])
