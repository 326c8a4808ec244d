"""A sampler is two pure, seeded functions: `cut` chooses ranges, and `corrupt` chooses what to predict in them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from pipeline.config.schema import Config
from pipeline.draws import derive_key
from pipeline.ragged import Columns, Ragged
from pipeline.samplers.layout import Rows, lay_out
from pipeline.samplers.masking import mask_tokens
from pipeline.shards.store import Store
from pipeline.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class Cuts:
    ranges: Ragged  # For each example, [ranges, 4] uint32: document, start, length, segment.
    cut_off: int  # tokens of the documents that these examples leave out
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # [examples] each; names end in `_label`


class Sampler(ABC):
    # Whether each range is a sequence of its own, or all of an example's ranges are one.
    ISOLATES_RANGES: ClassVar[bool]
    # Whether special tokens count in the length that the mask rate applies to.
    RATE_COUNTS_SPECIALS: ClassVar[bool]

    def __init__(self, config: Config, tokenizer: Tokenizer, dataset: str) -> None:
        self.config, self.tokenizer, self.dataset = config, tokenizer, dataset

    def key(self, purpose: str, pass_number: int, shard: str) -> int:
        """`shard` is the hash of a store shard's content, so nothing depends on where or when it was written."""
        return derive_key(self.config.seed, self.dataset, purpose, pass_number, shard)

    @abstractmethod
    def cut(self, store: Store, documents: np.ndarray, pass_number: int, shard: str) -> Cuts:
        """One pass over `documents`, which are ascending rows of `store`. No other row is used."""

    def shortcoming(self, documents: int, sentences: int) -> str | None:
        """Why a corpus of this many training documents and sentences cannot serve, if it cannot."""
        return None

    def lay_out(self, store: Store, ranges: Ragged) -> Rows:
        return lay_out(store, ranges, self.tokenizer.specials, self.ISOLATES_RANGES)

    def corrupt(self, rows: Rows, pass_number: int, shard: str, first_row: int = 0) -> Columns:
        """`rows` are consecutive examples from `first_row` on. Each gets the same result alone as in any company."""
        objective = self.config.objective
        rate = (self.dataset == "valid" and objective.valid_mask_rate) or objective.mask_rate
        key = self.key("corrupt", pass_number, shard)
        return mask_tokens(
            rows, self.tokenizer, rate, objective.max_predictions, self.RATE_COUNTS_SPECIALS, key, first_row
        )
