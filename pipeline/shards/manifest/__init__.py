"""The manifest: the shards that a run is pinned to, and the account of what went into them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from pipeline.config.schema import Config, TaskShare
from pipeline.errors import DamagedError, InputError
from pipeline.io.paths import walk_files
from pipeline.io.storage import Marker, StoredFile
from pipeline.run.folder import RunFolder
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest.index import NO_EXAMPLES, Totals, file_key
from pipeline.shards.manifest.lists import DatasetShards, ShardList
from pipeline.shards.manifest.records import Shard
from pipeline.shards.manifest.table import ShardTable
from pipeline.shards.store import ALL_HASHES
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.folder import cached_tokenizer


class TaskFile(StoredFile):
    """The record of a file that a fine-tuning read. `path` is the file's name alone."""

    task: str
    split: str
    records: int


class Manifest(Marker):
    """The marker of a run's prepared data: its config, tokenizer, shards and counts."""

    FORMAT_VERSION = 2

    config: Config  # with `data.passes` resolved
    data_format: int = 1  # of its shards
    inputs: str  # a hash of the corpus files' names, sizes and times
    tokenizer: str
    shard_table: ShardTable
    documents: int
    tokens: int
    unknown_tokens: int
    dropped: dict[str, int]  # documents, by reason
    repaired: int = 0  # documents whose text Unicode repair changed
    shares_cuts: bool = False  # Whether all phases cut by the same draws. Data that does not say has each phase's own.
    task_files: list[TaskFile] = []  # noqa: RUF012
    entities: ArrowFile | None = None  # an `EntityTable`
    graph_files: dict[str, str] = {}  # noqa: RUF012  The SHA-256 of each, by its setting's name.

    @model_validator(mode="before")
    @classmethod
    def _tabulate(cls, fields: Any) -> Any:
        """Version 1 has the records themselves, under `shards`."""
        if not (isinstance(fields, dict) and "shards" in fields):
            return fields
        entities = fields.get("entities") and ArrowFile.model_validate(fields["entities"])
        shards = map(Shard.model_validate, fields["shards"])
        return fields | {"shard_table": ShardTable.of(shards, fields["tokenizer"], entities)}

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a manifest, but none of its parts."""
        manifest = super().load(path)
        if not manifest.shard_table.knows_its_parts():
            raise DamagedError(f"{path} is damaged: it does not name both of its parts.")
        manifest.shard_table.look_in(path.parent)
        return manifest

    def save(self, path: Path) -> None:
        """Writes the manifest, after those of its parts that are not yet beside it."""
        self.shard_table = self.shard_table.saved_in(path.parent, self.tokenizer, self.entities)
        super().save(path)
        self.shard_table.remove_other_parts()

    @classmethod
    def of(cls, run: RunFolder) -> "Manifest":
        """Returns a run's manifest, and raises InputError if it has no prepared data."""
        if not run.manifest.is_file():
            raise InputError(
                f"{run.root} has no prepared data. Use `maskwright run`, or `maskwright preprocess` first."
            )
        return cls.load(run.manifest)

    def load_tokenizer(self, run: RunFolder) -> Tokenizer:
        return cached_tokenizer(run.tokenizer, self.tokenizer)

    def with_shards(self, shards: list[Shard], **changes: Any) -> Self:
        """Returns a copy that has other shards, in memory."""
        return self.model_validate(dict(self) | changes | {"shards": shards})

    @property
    def shards(self) -> ShardList:
        return ShardList(self.shard_table, np.arange(self.shard_table.count))

    def dataset(self, dataset: Dataset) -> DatasetShards:
        """Returns the store shards that have examples for `dataset`, each with them."""
        tokens = self.shard_table.columns.get(f"{dataset}/tokens", np.zeros(0))
        return DatasetShards(self.shard_table, np.flatnonzero(tokens != NO_EXAMPLES), str(dataset))

    def by_source(self, dataset: Dataset) -> dict[int, Totals]:
        """Returns the totals of each source that has shards in a dataset."""
        return self.shard_table.totals.get(str(dataset), {})

    def totals(self, dataset: Dataset, source: int | None = None) -> Counter[str]:
        """Returns the numbers of documents and their tokens, and the examples and cut-off tokens of the first pass."""
        totals: Counter[str] = Counter()
        for own in (own for index, own in self.by_source(dataset).items() if source in (None, index)):
            totals.update(documents=own.documents, tokens=own.tokens, examples=own.examples, cut_off=own.cut_off)
            if own.subsampled is not None:
                totals.update(subsampled=own.subsampled)
        return totals

    def sources_of(self, dataset: Dataset) -> list[int]:
        """Returns the sources that have examples for a dataset, as indices into `Config.sources`."""
        return sorted(source for source, own in self.by_source(dataset).items() if own.examples)

    def task_shares(self, phase: int) -> list[TaskShare]:
        """Returns how a method that gives each step to one task divides the steps of a phase."""
        sources = self.sources_of(Dataset("train", phase))
        config = self.config.in_phases[phase]
        return config.objective.task_shares(config, sources)

    @property
    def has_validation_corpus(self) -> bool:
        """Whether whole files are held out, in place of `data.valid_fraction`."""
        return self.shard_table.held_out_below[1] == ALL_HASHES

    def check_weights(self) -> None:
        """Raises InputError for a source that has a weight but no training examples."""
        for phase, config in enumerate(self.config.in_phases):
            present = set(self.sources_of(Dataset("train", phase)))
            for index, source in enumerate(config.corpus):
                if source.weight and index not in present:
                    raise InputError(
                        f"{source.path} has a weight but no training examples. Remove it, or check curate.*."
                    )

    def statistics(self) -> dict[str, Any]:
        """Returns the counts of the prepared data, and its fingerprint."""
        return {
            "documents": self.documents,
            "tokens": self.tokens,
            "examples": self.shard_table.examples,
            "dropped": self.dropped,
            "repaired": self.repaired,
            "fingerprint": self.fingerprint,
            "shards": self.shard_table.count,
            "passes": self.config.data.passes,
            "unknown_tokens": self.unknown_tokens,
            **{split: dict(self.totals(Dataset(split))) for split in ("train", "valid")},
        }

    def files(self) -> Iterator[ArrowFile]:
        for shard in self.shards:
            yield from shard.store_files
            yield from (part.file for part in shard.examples.values())
        if self.entities:
            yield self.entities

    @property
    def size(self) -> int:
        """The bytes in its files. One that several phases or shards share counts once."""
        return self.shard_table.size

    def is_present(self, root: Path) -> bool:
        """Returns whether its parts are there, and the listings of the folders under `root` have all the files."""
        if not self.shard_table.has_parts():
            return False
        listed = (
            file_key(f"{folder}/{name}", size)
            for folder in self.shard_table.folders
            for name, size in walk_files(root / folder)
        )
        return bool(np.isin(self.shard_table.columns["files"].values, np.fromiter(listed, np.uint64)).all())

    @property
    def fingerprint(self) -> str:
        """A hash of the tokenizer and of every file's content."""
        return self.shard_table.fingerprint
