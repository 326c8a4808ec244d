"""The token store: one row for each document, tokenised once for every method."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.marks import SENTENCE
from pipeline.ragged import Columns, Ragged
from pipeline.shards.arrow_file import ArrowFile, Strings


@dataclass(frozen=True)
class Store:
    """One shard."""

    id: Strings
    bytes: np.ndarray  # [documents] uint32: size of the text
    text_hash: np.ndarray  # [documents] uint64
    tokens: Ragged  # uint16, or uint32 for a large vocabulary
    marks: Ragged  # uint8, one for each token

    @classmethod
    def open(cls, root: Path, file: ArrowFile, units: ArrowFile | None = None) -> Self:
        """`units` is a side file, whose marks add the phrases and entities found in the whole corpus."""
        columns: dict[str, Any] = file.read(root)[0] | (units.read(root)[0] if units else {})
        return cls(**columns)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def columns(self) -> Columns:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def document_id(self, document: int) -> str:
        return self.id[document].tobytes().decode()

    @cached_property
    def sentence_bounds(self) -> np.ndarray:
        """[sentences + 1] indices into `tokens.values`. Every document starts a sentence."""
        return np.append(np.flatnonzero(self.marks.values & SENTENCE != 0), len(self.marks.values))

    @cached_property
    def first_sentences(self) -> np.ndarray:
        """[documents + 1] indices into `sentence_bounds`."""
        return np.searchsorted(self.sentence_bounds, self.tokens.offsets)

    def split(self, held_out_below: int) -> dict[str, np.ndarray]:
        """The rows for training and for validation. Equal texts fall on the same side."""
        held_out = self.text_hash < held_out_below
        return {"train": np.flatnonzero(~held_out), "valid": np.flatnonzero(held_out)}
