"""The manifest: the shards that a run is pinned to, and the account of what went into them."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pipeline.config.schema import Config, TaskShare
from pipeline.errors import InputError
from pipeline.io.paths import files_under
from pipeline.io.storage import Marker, StoredFile, digest
from pipeline.run.folder import RunFolder
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.dataset import Dataset
from pipeline.shards.store import ALL_HASHES, Store
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.folder import cached_tokenizer


class ExampleSet(BaseModel):
    """The examples over one store shard for one use. Each record batch of the file is a pass."""

    file: ArrowFile
    documents: int
    tokens: int
    cut_off: list[int]  # in each pass: tokens of those documents that reach no example
    example_tokens: int | None = None  # of all passes' examples, which may be far shorter than `data.seq_len`
    subsampled: list[int] = []  # in each pass: known words of its examples that were thinned out.


class Shard(BaseModel):
    """The manifest's record of one shard: its token store, its side files and its examples."""

    store: ArrowFile
    held_out_below: int  # Documents whose `text_hash` is lower are for validation.
    examples: dict[str, ExampleSet]  # by dataset: "train", "valid", and for later phases "train-2" and so on
    units: ArrowFile | None = None  # The marks, if the run needs them, with any listed or mined phrases and entities.
    removed: ArrowFile | None = None  # Which of its documents are copies. They count as dropped, and not as stored.
    source: int = 0  # an index into `Config.sources`
    links: ArrowFile | None = None  # Its mentions of the manifest's `entities`.
    counts: list[ArrowFile] = []  # The word counts, which all shards share, and its co-occurrence cells.

    @property
    def store_files(self) -> list[ArrowFile]:
        """The store's own file, and then its side files."""
        return list(filter(None, (self.store, self.units, self.removed, self.links, *self.counts)))

    def open(self, root: Path) -> Store:
        return Store.open(root, *self.store_files)


class TaskFile(StoredFile):
    """The record of a file that a fine-tuning read. `path` is the file's name alone."""

    task: str
    split: str
    records: int


class Manifest(Marker):
    """The marker of a run's prepared data: its config, tokenizer, shards and counts."""

    config: Config  # with `data.passes` resolved
    data_format: int = 1  # of its shards
    inputs: str  # a hash of the corpus files' names, sizes and times
    tokenizer: str
    shards: list[Shard]
    documents: int
    tokens: int
    unknown_tokens: int
    dropped: dict[str, int]  # documents, by reason
    repaired: int = 0  # documents whose text Unicode repair changed
    shares_cuts: bool = False  # Whether all phases cut by the same draws. Data that does not say has each phase's own.
    task_files: list[TaskFile] = []  # noqa: RUF012
    entities: ArrowFile | None = None  # an `EntityTable`
    graph_files: dict[str, str] = {}  # noqa: RUF012  The SHA-256 of each, by its setting's name.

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

    def dataset(self, dataset: Dataset) -> list[tuple[Shard, ExampleSet]]:
        """Returns the store shards that have examples for `dataset`, each with them."""
        return [(shard, shard.examples[str(dataset)]) for shard in self.shards if str(dataset) in shard.examples]

    def totals(self, dataset: Dataset, source: int | None = None) -> Counter[str]:
        """Returns the numbers of documents and their tokens, and the examples and cut-off tokens of the first pass."""
        totals: Counter[str] = Counter()
        for part in (part for shard, part in self.dataset(dataset) if source in (None, shard.source)):
            totals.update(documents=part.documents, tokens=part.tokens)
            totals.update(examples=part.file.rows[0], cut_off=part.cut_off[0])
            if part.subsampled:
                totals.update(subsampled=part.subsampled[0])
        return totals

    def sources_of(self, dataset: Dataset) -> list[int]:
        """Returns the sources that have examples for a dataset, as indices into `Config.sources`."""
        return sorted({shard.source for shard, part in self.dataset(dataset) if part.file.rows[0]})

    def task_shares(self, phase: int) -> list[TaskShare]:
        """Returns how a method that gives each step to one task divides the steps of a phase."""
        sources = self.sources_of(Dataset("train", phase))
        config = self.config.in_phases[phase]
        return config.objective.task_shares(config, sources)

    @property
    def has_validation_corpus(self) -> bool:
        """Whether whole files are held out, in place of `data.valid_fraction`."""
        return any(shard.held_out_below == ALL_HASHES for shard in self.shards)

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
        rows = {part.file.path: sum(part.file.rows) for shard in self.shards for part in shard.examples.values()}
        return {
            "documents": self.documents,
            "tokens": self.tokens,
            "examples": sum(rows.values()),
            "dropped": self.dropped,
            "repaired": self.repaired,
            "fingerprint": self.fingerprint,
            "shards": len(self.shards),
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
        return sum({file.path: file.size for file in self.files()}.values())

    def is_present(self, root: Path) -> bool:
        """Returns whether the listings of the folders under `root` have all the files, without reading any."""
        folders = {file.path.partition("/")[0] for file in self.files()}
        listings = {folder: files_under(root / folder) for folder in folders}
        return all(file.is_among(listings[file.path.partition("/")[0]]) for file in self.files())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokenizer and of every file's content."""
        return digest(self.tokenizer, [file.content for file in self.files()])
