"""The token store: one row for each document, tokenised once for every method."""

import builtins
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np

from pipeline.ragged import Columns, Ragged
from pipeline.shards.arrow_file import ArrowFile, Strings
from pipeline.shards.marks import SENTENCE
from pipeline.shards.word_counts import WordCounts

REMOVALS = ("duplicate", "near_duplicate", "in_validation")
DUPLICATE, NEAR_DUPLICATE, IN_VALIDATION = 1, 2, 3  # as in `Store.removed`
ALL_HASHES = 2**64  # The `held_out_below` of a validation corpus's shards.
_FROM_SIDE_FILES = ("removed", "links", "word_counts", "cells", "cell_counts")


class _NoMarks(Ragged):
    """Stands for marks that were never made. Reading them fails, where zeros would give wrong examples."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError("The store has no marks. A method that reads them must return True from `needs_marks`.")

    def __repr__(self) -> str:
        return "no marks"


_NO_MARKS = _NoMarks()


@dataclass(frozen=True)
class Store:
    """One shard of the token store, with a row for each document."""

    id: Strings
    bytes: np.ndarray  # [documents] uint32: size of the text
    text_hash: np.ndarray  # [documents] uint64
    tokens: Ragged  # uint16, or uint32 for a large vocabulary
    marks: Ragged = _NO_MARKS  # uint8, one for each token. From data format 2 on, they come from a side file.
    removed: np.ndarray | None = None  # [documents] uint8, from a side file: 0, or 1 + an index into REMOVALS
    # With a vocabulary of whole words: the unknown tokens' places, and their words, each ended by a line feed.
    unknown_at: Ragged | None = None  # uint32
    spellings: Ragged | None = None  # uint8
    # For each document [n, 2], in the text's order: a mention's first token, counted in the document, and its entity.
    supplied_links: Ragged | None = None  # int64, with the key of the entity's id
    links: Ragged | None = None  # uint32, from a side file, with the entity's row in the run's table
    # From side files, and of the whole training text.
    word_counts: np.ndarray | None = None  # [vocabulary] int64
    cells: np.ndarray | None = None  # [cells, 2]: this shard's share of the pairs of words that co-occur
    cell_counts: np.ndarray | None = None  # [cells] float32

    @classmethod
    def open(cls, root: Path, file: ArrowFile, *side_files: ArrowFile | None) -> Self:
        """Returns a shard with the columns of its side files.

        Side files hold what not every run shares: the marks, with any phrases and entities, and the corpus's copies.
        """
        columns: dict[str, Any] = {}
        for part in filter(None, (file, *side_files)):
            columns |= part.read(root)[0]
        return cls(**columns)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def has_marks(self) -> bool:
        return not isinstance(self.marks, _NoMarks)

    def without_marks(self) -> Self:
        return replace(self, marks=_NO_MARKS)

    @property
    def columns(self) -> Columns:
        """The columns that tokenising makes, with the marks if it has any."""
        own = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in _FROM_SIDE_FILES}
        return {name: column for name, column in own.items() if not isinstance(column, _NoMarks | None)}

    @property
    def kept(self) -> np.ndarray:
        """Whether each document is kept, and not removed as a duplicate, [documents]."""
        return np.ones(len(self), bool) if self.removed is None else self.removed == 0

    def document_id(self, document: int) -> str:
        return self.id[document].tobytes().decode()

    def unknown_words(self, document: int, start: int, length: int) -> list[builtins.bytes]:
        """Returns the spellings of the unknown tokens in a range of a document, if the store keeps them."""
        if self.unknown_at is None or self.spellings is None:
            return []
        first, end = self.unknown_at.offsets[document] + self.unknown_at[document].searchsorted([start, start + length])
        return (
            self.spellings.values[self._spelling_starts[first] : self._spelling_starts[end]].tobytes().split(b"\n")[:-1]
        )

    @cached_property
    def _spelling_starts(self) -> np.ndarray:
        assert self.spellings is not None
        return np.append(0, np.flatnonzero(self.spellings.values == ord("\n")) + 1)

    @cached_property
    def sentence_bounds(self) -> np.ndarray:
        """The sentences' boundaries in `tokens.values`, [sentences + 1]. Every document starts a sentence."""
        return np.append(np.flatnonzero(self.marks.values & SENTENCE != 0), len(self.marks.values))

    @cached_property
    def first_sentences(self) -> np.ndarray:
        """The index in `sentence_bounds` of each document's first sentence, [documents + 1]."""
        return np.searchsorted(self.sentence_bounds, self.tokens.offsets)

    @cached_property
    def link_places(self) -> np.ndarray:
        """The index in `tokens.values` of each linked mention, [links], ascending."""
        assert self.links is not None
        return self.tokens.offsets[:-1].astype(np.int64).repeat(self.links.lengths) + self.links.values[:, 0]

    @cached_property
    def linked_entities(self) -> np.ndarray:
        """The distinct entities that the shard links to, ascending."""
        assert self.links is not None
        return np.unique(self.links.values[:, 1]).astype(np.int32)

    @cached_property
    def counts(self) -> WordCounts:
        assert self.word_counts is not None
        return WordCounts(self.word_counts)

    def split(self, held_out_below: int) -> dict[str, np.ndarray]:
        """Returns the rows for training and for validation. Equal texts fall on the same side."""
        held_out = self.text_hash < held_out_below
        return {"train": np.flatnonzero(~held_out & self.kept), "valid": np.flatnonzero(held_out & self.kept)}
