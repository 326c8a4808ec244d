"""The manifest's record of one shard."""

from pathlib import Path

from pydantic import BaseModel

from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.store import Store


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
