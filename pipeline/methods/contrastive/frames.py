"""The special tokens and the prefixes around an example's texts, which are those that `embed` puts there."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.ragged import offsets_of
from pipeline.sampling.layout import Rows
from pipeline.shards.marks import SEQUENCE, SPECIAL, WORD
from pipeline.tasks.embedded_texts import TextFramer
from pipeline.tasks.framing import framing_of
from pipeline.tokenizer.base import Tokenizer

UNPOOLED = 1 << 15  # The mark of a token that the pooling leaves out.
_PROBES = (b"word", b"Word", b"(1)")
_REMEMBERED_WORDS = 2**16


class Frame:
    """What surrounds a query, or what surrounds a passage."""

    def __init__(self, config: Config, tokenizer: Tokenizer, prompt: str) -> None:
        self._tokenizer, self._prefix, self._longest = tokenizer, config.embedding.prefix(prompt), config.data.seq_len
        before, after = framing_of(config).around_text(tokenizer.specials, is_empty=False)
        self._before, self._after = np.array(before, np.int64), np.array(after, np.int64)
        self._skipped, self.joins_words = 0, False
        if self._prefix:
            self._framer = TextFramer(config, tokenizer)
            self._before, self._skipped = self._opening(b""), self._framer.skipped(self._prefix)
            # In byte-level BPE, for one, a prefix's last space becomes part of the text's first word.
            self.joins_words = any(
                self._opening(word).tolist() != [*self._before, *tokenizer.encode([word]).ids] for word in _PROBES
            )
        self.size = len(self._before) + len(self._after)  # Exact, unless it joins words.
        self.room = self._longest - self.size  # for the text's own tokens
        if self.room < 1:
            raise InputError(
                f"The {prompt} prompt leaves no room for a text in data.seq_len={self._longest}. Raise it."
            )
        self._joined = lru_cache(_REMEMBERED_WORDS)(self._join)

    def around(self, tokens: np.ndarray, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens and the marks of a text as the model reads it."""
        before, own = self._before, 0
        if self.joins_words:
            later = np.flatnonzero(marks[1:] & WORD)
            length = 1 + later[0] if len(later) else len(tokens)
            before, own = self._joined(tuple(tokens[:length].tolist()))
            tokens, marks = tokens[length:], marks[length:]
        end = min(len(before) + len(tokens), self._longest - len(self._after))
        framed = np.concatenate([np.concatenate([before, tokens])[:end], self._after])
        new_marks = np.full(len(framed), SPECIAL | WORD, np.uint16)
        new_marks[len(before) - own : end] = 0
        new_marks[len(before) : end] = marks[: max(0, end - len(before))]
        new_marks[len(before) - own : end][:1] |= WORD
        new_marks[: self._skipped] |= UNPOOLED
        new_marks[0] |= SEQUENCE
        return framed, new_marks

    def _opening(self, word: bytes) -> np.ndarray:
        """The tokens up to the end of a text's first word."""
        tokens = self._framer.examples([word], self._prefix)[0].tokens
        return tokens[: len(tokens) - len(self._after)]

    def _join(self, word: tuple[int, ...]) -> tuple[np.ndarray, int]:
        """The `_opening` for a word's tokens, and how many at its end are not the prefix's alone."""
        tokens = self._opening(self._tokenizer.decode(list(word)).lstrip().encode())
        common = min(len(tokens), len(self._before))
        return tokens, len(tokens) - int(np.cumprod(tokens[:common] == self._before[:common]).sum())


@dataclass(frozen=True, kw_only=True)
class FramedRows(Rows):
    """Examples whose every range is a sequence of its own: a query, and then its passages."""

    query: Frame
    passage: Frame

    @cached_property
    def _copied(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        stored, stored_marks = self.store.tokens, self.store.marks.values
        documents, starts, lengths, _ = self.ranges.values.astype(np.int64).T
        starts, queries = starts + stored.offsets[documents], set(self.ranges.offsets.tolist())
        texts = [
            (self.query if index in queries else self.passage).around(stored.values[span], stored_marks[span])
            for index, span in enumerate(map(slice, starts.tolist(), (starts + lengths).tolist()))
        ]
        tokens = np.concatenate([stored.values[:0], *(one for one, _ in texts)]).astype(stored.values.dtype)
        marks = np.concatenate([np.zeros(0, np.uint16), *(one for _, one in texts)])
        offsets = offsets_of([len(one) for one, _ in texts])[self.ranges.offsets]
        return tokens, marks, np.zeros(len(tokens), np.uint8), offsets

    @property
    def total(self) -> int:
        if self.query.joins_words or self.passage.joins_words:
            return len(self.tokens)
        queries, passages = len(self.ranges), len(self.ranges.values) - len(self.ranges)
        return int(self.ranges.values[:, 2].sum()) + queries * self.query.size + passages * self.passage.size
