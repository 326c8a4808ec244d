"""NumPy columns to and from uncompressed Arrow files, which are read through a memory map without a copy."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline.errors import DamagedError
from pipeline.io.storage import StoredFile, check_format_version, flush, staged
from pipeline.ragged import Columns, Ragged

FORMAT_VERSION = 1


class ArrowFile(StoredFile):
    """A marker's record of one Arrow file."""

    rows: list[int]  # in each record batch
    content: str  # A hash of the values alone, which no version of Arrow can change.

    @classmethod
    def write(cls, root: Path, path: str, batches: list[Columns]) -> Self:
        """Writes a record batch for each of `batches` to `root / path`, and returns the file's record."""
        # From lists: given a dict, Arrow would import pandas to see whether it is a data frame.
        tables = [pa.RecordBatch.from_arrays(list(map(_to_arrow, batch.values())), list(batch)) for batch in batches]
        schema = tables[0].schema.with_metadata({"format_version": str(FORMAT_VERSION)})
        with staged(root / path) as temporary, ThreadPoolExecutor(1) as disk:
            with pa.ipc.new_file(str(temporary), schema) as writer:
                for table in tables:
                    writer.write_batch(table)
            flushing = disk.submit(flush, temporary)  # The disk works while the hashes are computed.
            file, content = StoredFile.describe(temporary, path), content_hash(batches)
            flushing.result()
        return cls(**file.model_dump(), rows=list(map(len, tables)), content=content)

    def read(self, root: Path) -> list[Columns]:
        """Returns the columns of each record batch, and raises DamagedError if the file is not as recorded."""
        try:
            path = self.checked(root)
        except DamagedError as error:
            raise DamagedError(f"{error} Remove it and run `maskwright preprocess` again to rebuild it.") from None
        # The mapping outlives the descriptor, so an open shard costs no open file.
        with pa.memory_map(str(path)) as mapped:
            reader = pa.ipc.open_file(mapped.read_buffer())
        check_format_version(int(reader.schema.metadata[b"format_version"]), FORMAT_VERSION, path)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        return [{name: _from_arrow(batch[name]) for name in batch.schema.names} for batch in batches]


def content_hash(batches: Iterable[Columns]) -> str:
    """Returns a hash of the columns' names and values, which does not depend on how they are stored."""
    content = hashlib.sha256()
    for batch in batches:
        for name, column in batch.items():
            content.update(name.encode())
            for array in (column.offsets.astype(np.int64), column.values) if isinstance(column, Ragged) else (column,):
                content.update(np.ascontiguousarray(array).ravel().data)
    return content.hexdigest()[:32]


class Strings(Ragged):
    """Rows of UTF-8 bytes, stored as Arrow strings."""


def _to_arrow(column: Ragged | np.ndarray) -> pa.Array:
    if isinstance(column, Ragged):
        assert column.offsets[-1] < 2**31, "data.shard_size and the limit on a document keep a column smaller"
        offsets = _to_arrow(column.offsets.astype(np.int32))
        if isinstance(column, Strings):
            return pa.StringArray.from_buffers(len(column), offsets.buffers()[1], pa.py_buffer(column.values))
        return pa.ListArray.from_arrays(offsets, _to_arrow(column.values))
    if column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(_to_arrow(column.ravel()), column.shape[1])
    buffer = pa.py_buffer(np.ascontiguousarray(column))
    return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, buffer])


def _from_arrow(array: pa.Array) -> Ragged | np.ndarray:
    if pa.types.is_string(array.type):
        _, offsets, values = array.buffers()
        return Strings(np.frombuffer(values, np.uint8), np.frombuffer(offsets, np.int32, len(array) + 1))
    if pa.types.is_list(array.type):
        return Ragged(_view(array.values), _view(array.offsets))
    return _view(array)


def _view(array: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(array.type):
        return _view(array.values).reshape(-1, array.type.list_size)
    return np.frombuffer(
        array.buffers()[1], np.dtype({"float": "float32"}.get(str(array.type), str(array.type))), len(array)
    )
