"""Going through a run's shards once, for their totals and for the numbers by which they are ordered and found."""

import hashlib
import json
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel

from pipeline.ragged import Columns, Ragged, offsets_of
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.manifest.records import ExampleSet, Shard
from pipeline.shards.store import ALL_HASHES

NO_EXAMPLES = -1  # A dataset's `tokens` in a shard that is not part of it.


@dataclass(slots=True)
class Totals:
    """The sums over one source's shards in one dataset."""

    documents: int = 0
    tokens: int = 0
    examples: int = 0  # in the first pass, as are the next two
    cut_off: int = 0
    subsampled: int | None = None
    stored_examples: int = 0  # in all passes
    example_tokens: int | None = 0  # of those. Older data lacks the count.

    def add(self, part: ExampleSet) -> None:
        self.documents += part.documents
        self.tokens += part.tokens
        self.examples += part.file.rows[0]
        self.cut_off += part.cut_off[0]
        self.stored_examples += sum(part.file.rows)
        if part.subsampled:
            self.subsampled = (self.subsampled or 0) + part.subsampled[0]
        if self.example_tokens is None or part.example_tokens is None:
            self.example_tokens = None
        else:
            self.example_tokens += part.example_tokens


class Summary(BaseModel):
    """What is known of all a run's shards together. A file that several phases or shards share counts once."""

    count: int
    fingerprint: str  # a hash of the tokenizer and of every file's content
    size: int  # the bytes in the files
    examples: int  # in all datasets and passes
    held_out_below: tuple[int, int]  # the lowest and the highest
    folders: list[str]  # those at the top of the data folder that hold the files
    first_store: str  # the path by which the data folder is recognised after a move
    totals: dict[str, dict[int, Totals]]  # by dataset, and then by source


def short_hash(content: bytes) -> int:
    """Returns the first 8 bytes of a SHA-256, as a little-endian number."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def file_key(path: str, size: int) -> int:
    """Returns the number by which a file is looked for in a listing of the data folder."""
    return short_hash(f"{path} {size}".encode(errors="surrogateescape"))


class _DatasetColumns:
    def __init__(self) -> None:
        self.shards, self.tokens, self.rows = array("q"), array("q"), array("q")
        self.totals: defaultdict[int, Totals] = defaultdict(Totals)

    def columns(self, name: str, num_shards: int) -> Columns:
        own, own_rows = np.asarray(self.shards), np.asarray(self.rows).reshape(len(self.shards), -1)
        tokens, rows = np.full(num_shards, NO_EXAMPLES), np.zeros((num_shards, own_rows.shape[1]), np.int64)
        tokens[own], rows[own] = self.tokens, own_rows
        return {f"{name}/tokens": tokens, f"{name}/rows": rows}


class Indexer:
    """The builder of the summary and the index. It keeps some dozens of bytes for each shard, and no record."""

    def __init__(self, tokenizer: str) -> None:
        self._sources, self._thresholds, self._contents = array("q"), array("Q"), bytearray()
        self._num_files, self._keys, self._sizes, self._examples = array("q"), array("Q"), array("q"), array("q")
        self._datasets: defaultdict[str, _DatasetColumns] = defaultdict(_DatasetColumns)
        self._lowest, self._highest, self._folders, self._first_store = ALL_HASHES, 0, set[str](), ""
        # The bytes that `digest(tokenizer, contents)` would hash, a few at a time.
        self._fingerprint = hashlib.sha256(f"[{json.dumps(tokenizer)}, [".encode())

    @classmethod
    def over(cls, shards: Iterable[Shard], tokenizer: str, shared: ArrowFile | None) -> Self:
        """Returns the indexer that has seen the shards, and then the file that belongs to none of them."""
        indexer = cls(tokenizer)
        for shard in shards:
            indexer._add_shard(shard)
        if shared:
            indexer._add_file(shared)
            indexer._num_files[-1] += 1
        return indexer

    def _add_shard(self, shard: Shard) -> None:
        for file in (store_files := shard.store_files):
            self._add_file(file)
        for name, part in shard.examples.items():
            self._add_file(part.file, sum(part.file.rows))
            dataset = self._datasets[name]
            dataset.shards.append(len(self._sources))
            dataset.tokens.append(part.tokens)
            dataset.rows.extend(part.file.rows)
            dataset.totals[shard.source].add(part)
        self._sources.append(shard.source)
        self._thresholds.append(min(shard.held_out_below, ALL_HASHES - 1))
        self._contents += bytes.fromhex(shard.store.content)
        self._num_files.append(len(store_files) + len(shard.examples))
        self._lowest, self._highest = min(self._lowest, shard.held_out_below), max(self._highest, shard.held_out_below)
        self._first_store = self._first_store or shard.store.path

    def _add_file(self, file: ArrowFile, examples: int = 0) -> None:
        self._fingerprint.update(f'{", " if self._keys else ""}"{file.content}"'.encode())
        self._keys.append(file_key(file.path, file.size))
        self._sizes.append(file.size)
        self._examples.append(examples)
        self._folders.add(file.path.partition("/")[0])

    def summary(self) -> Summary:
        fingerprint, (_, distinct) = self._fingerprint.copy(), np.unique(self._keys, return_index=True)
        fingerprint.update(b"]]")
        return Summary(
            count=len(self._sources),
            fingerprint=fingerprint.hexdigest()[:32],
            size=int(np.asarray(self._sizes)[distinct].sum()),
            examples=int(np.asarray(self._examples)[distinct].sum()),
            held_out_below=(self._lowest, self._highest),
            folders=sorted(self._folders),
            first_store=self._first_store,
            totals={name: dataset.totals for name, dataset in self._datasets.items()},
        )

    def columns(self) -> Columns:
        """Returns the index, which has a row for each shard."""
        columns: Columns = {
            "source": np.asarray(self._sources),
            "held_out_below": np.asarray(self._thresholds),
            "content": np.frombuffer(self._contents, np.uint8).reshape(len(self._sources), -1),
            "files": Ragged(np.asarray(self._keys), offsets_of(np.asarray(self._num_files))),
        }
        for name, dataset in self._datasets.items():
            columns |= dataset.columns(name, len(self._sources))
        return columns
