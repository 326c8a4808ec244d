"""A sampler is two pure, seeded functions: `cut` chooses ranges, and `corrupt` chooses what to predict in them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from pipeline.config.schema import Config, Objective
from pipeline.ragged import Columns, Ragged
from pipeline.rng import derive_key, permutation
from pipeline.sampling.example import Example
from pipeline.sampling.layout import BACKWARDS, Rows
from pipeline.shards.dataset import Dataset
from pipeline.shards.store import Store
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.spelling import spell_unknown

Settings = TypeVar("Settings", bound=Objective)
Plan = dict[str, Any]  # One example's stored columns.
Method = TypeVar("Method", bound=Callable[..., Any])


def for_many_rows(method: Method) -> Method:
    """Marks a `corrupt` that draws by `Rows.numbers`, or a `fill` that takes many examples end to end as if they were
    one, with their plans joined likewise. The loader is far faster for a sampler that has both."""
    vars(method)["for_many_rows"] = True
    return method


@dataclass(frozen=True)
class Cuts:
    """The examples that one pass cuts from a shard, as ranges of its documents, with their labels."""

    ranges: Ragged  # For each example, [ranges, 4] uint32: document, start, length, and segment with flags.
    cut_off: int  # tokens of the documents that these examples leave out
    labels: dict[str, np.ndarray] = field(
        default_factory=dict
    )  # a row for each example; those for a model end in `_label`


class Filler(ABC, Generic[Settings]):
    """The half of a sampler that turns stored examples into a model's inputs and targets."""

    # The layout flags that the first range of an example has, and that every range has, without their being stored.
    FIRST_RANGE: ClassVar[int] = 0
    EVERY_RANGE: ClassVar[int] = 0

    def __init__(self, config: Config, tokenizer: Tokenizer, dataset: Dataset) -> None:
        """`config` is that of the dataset's phase."""
        objective: Any = config.objective.for_validation() if dataset.split == "valid" else config.objective
        self.objective: Settings = objective
        self.seq_len, self.tokenizer = config.data.seq_len, tokenizer
        # Each phase trains on draws of its own. Validation draws alike in all, so that its curve is one curve.
        self._stem = config.seed, dataset.split if dataset.split == "valid" else str(dataset)

    def key(self, purpose: str, pass_number: int, shard: str) -> int:
        """Returns the random key for one purpose in one pass over a shard.

        `shard` is the hash of a store shard's content, so nothing depends on where or when it was written.
        """
        return derive_key(*self._stem, purpose, pass_number, shard)

    def lay_out(self, store: Store, ranges: Ragged) -> Rows:
        """Returns the tokens of the examples' ranges, with the method's special tokens around them."""
        return Rows(store, ranges, self.tokenizer.specials, self.FIRST_RANGE, self.EVERY_RANGE)

    def spellings(self, row: Rows) -> dict[str, np.ndarray]:
        """Returns an example's extras for a model that reads characters."""
        words = [
            word
            for document, start, length, flags in row.ranges.values.tolist()
            for word in row.store.unknown_words(document, start, length)[:: -1 if flags & BACKWARDS else 1]
        ]
        return {"spelling": spell_unknown(row.tokens, words, self.tokenizer)}

    @for_many_rows
    def corrupt(self, rows: Rows, pass_number: int, shard: str, first_row: int = 0) -> Columns:
        """Returns the columns that say what to predict in `rows`, such as their masks.

        `rows` are consecutive examples from `first_row` on. Each gets the same result alone as in any company.
        """
        return {}

    @abstractmethod
    def fill(self, row: Rows, plan: Plan) -> Example:
        """Returns the example that its stored columns make of its laid-out tokens."""

    @property
    def takes_many_rows(self) -> bool:
        """Whether `corrupt` and `fill` are both marked `for_many_rows`. An override does not inherit the mark."""
        return all(hasattr(method, "for_many_rows") for method in (self.corrupt, self.fill))

    @property
    def repeats_corruption(self) -> bool:
        """Whether passes beyond the stored ones repeat them whole."""
        return False


class Sampler(Filler[Settings]):
    """The maker of a method's examples: it cuts documents into ranges, and chooses what to predict in them."""

    def shuffled(self, documents: np.ndarray, pass_number: int, shard: str) -> np.ndarray:
        """Returns the documents in the random order of one pass."""
        return documents[permutation(self.key("cut", pass_number, shard), len(documents))]

    def with_first_phase_draws(self) -> Self:
        """Returns the sampler with the random draws of the first phase's training examples.

        Phases that cut with these meet the documents in one order, so each can go on where the last has stopped.
        """
        sampler = copy.copy(self)
        sampler._stem = self._stem[0], "train"  # noqa: SLF001
        return sampler

    def for_task(self, task: int) -> Self:
        """Returns the sampler for the shards of one task, in a method whose sources each serve one of its tasks."""
        return self

    @abstractmethod
    def cut(self, store: Store, documents: np.ndarray, pass_number: int, shard: str) -> Cuts:
        """Returns one pass's examples over `documents`, which are ascending rows of `store`. It uses no others."""

    def count_tokens(self, rows: Rows, columns: Columns) -> int:
        """Returns the number of input tokens that `fill` makes of `rows` and their stored columns."""
        return rows.total

    def count_subsampled(self, rows: Rows, corruption: Columns) -> int | None:
        """Returns the number of tokens in `rows` that `corrupt` has dropped, or None if the method drops none."""
        return None

    def shortcoming(self, documents: int, sentences: int) -> str | None:
        """Returns why a corpus of this many training documents and sentences cannot serve, if it cannot."""
        return None

    def remark(self, passes: list[Columns]) -> str | None:
        """Returns what the user should know of these stored examples, which are from all over the corpus."""
        return None

    def fewest_examples(self, tokens: int, sentences: int) -> float:
        """Returns a rough lower bound on the number of examples in a pass over this much text."""
        return tokens / self.seq_len
