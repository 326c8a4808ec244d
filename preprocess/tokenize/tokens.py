"""What every way of tokenising returns."""

from typing import NamedTuple, Self

import numpy as np

from pipeline.ragged import offsets_of
from pipeline.tokenizer.base import Tokenizer


class Tokens(NamedTuple):
    """The tokens of several texts."""

    ids: np.ndarray  # [tokens]
    starts: np.ndarray | None  # [tokens]: the byte of its own text at which each begins, if that was asked for
    offsets: np.ndarray  # [texts + 1]

    @classmethod
    def by_library(cls, tokenizer: Tokenizer, texts: list[bytes], with_starts: bool) -> Self:
        """Returns the tokens that the tokenizer's own library gives for UTF-8 texts."""
        if not with_starts:
            ids = tokenizer.encode_ids(texts)
            return cls(ids.values, None, ids.offsets)
        encoded = tokenizer.encode(texts)
        text_starts = offsets_of(list(map(len, texts)))[:-1].repeat(np.diff(encoded.offsets))
        return cls(encoded.ids, encoded.spans[:, 0] - text_starts, encoded.offsets)

    @classmethod
    def of_rows(cls, rows: list[tuple[np.ndarray, np.ndarray | None]]) -> Self:
        """Joins the ids and starts of one or more texts."""
        ids, starts = zip(*rows, strict=True)
        joined = None if starts[0] is None else np.concatenate(starts)
        return cls(np.concatenate(ids), joined, offsets_of(list(map(len, ids))))

    def row(self, number: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the ids and starts of one text."""
        own = slice(self.offsets[number], self.offsets[number + 1])
        return self.ids[own], None if self.starts is None else self.starts[own]

    def replacing(self, rows: list[int], others: "Tokens") -> "Tokens":
        """Returns a copy with the texts of `others` in place of `rows`."""
        given = {row: others.row(number) for number, row in enumerate(rows)}
        return Tokens.of_rows([given.get(row) or self.row(row) for row in range(len(self.offsets) - 1)])
