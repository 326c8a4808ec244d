"""From ranges to tokens. A range's flags say which special tokens frame it, and which way it is read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import njit

from pipeline.ragged import Ragged
from pipeline.shards.marks import IN_ENTITY, IN_PHRASE, PARAGRAPH, SEPARATOR, SEQUENCE, SPECIAL, WORD
from pipeline.shards.store import Store
from pipeline.tokenizer.base import Specials

# A range's fourth number holds its segment in the low byte, and these above it.
SEGMENT = 0xFF
OPENS_DOCUMENT = 1 << 8  # The separator is at its start. Such a range may have no other token.
CLS_BEFORE = 1 << 9
SEP_AFTER = 1 << 10
CLS_AFTER = 1 << 11  # After the [SEP], in the next segment.
SEP_AFTER_LINES = 1 << 12
NEW_SEQUENCE = 1 << 13
BACKWARDS = 1 << 14
_ADD_ONE_TOKEN = OPENS_DOCUMENT | CLS_BEFORE | SEP_AFTER | CLS_AFTER

Range = tuple[int, int, int, int]

_NO_MARKS = np.frombuffer(b"", np.uint8)  # Read-only, as stored ones are, so that one compiled kernel serves both.


@dataclass(frozen=True)
class Rows:
    """Examples laid end to end, with the special tokens that their flags ask for.

    Their tokens are copied from the store when they are first used.
    """

    store: Store
    ranges: Ragged
    specials: Specials
    first_flags: int  # added to each example's first range
    every_flags: int  # added to every range
    picked: np.ndarray | None = None  # [examples]: their rows in the shard, unless they are consecutive

    @cached_property
    def _copied(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        marks = self.store.marks.values if self.store.has_marks else _NO_MARKS
        source = self.store.tokens.values, marks, self.store.tokens.offsets
        ids = self.specials.cls, self.specials.sep, self.specials.separator
        return _copy_ranges(*source, self.ranges.values, self.ranges.offsets, *ids, self.first_flags, self.every_flags)

    @property
    def tokens(self) -> np.ndarray:
        """The tokens' ids, [total]."""
        return self._copied[0]

    @property
    def marks(self) -> np.ndarray:
        """The tokens' marks, [total]."""
        return self._copied[1]

    @property
    def segments(self) -> np.ndarray:
        """The tokens' segment ids, [total]."""
        return self._copied[2]

    @property
    def offsets(self) -> np.ndarray:
        """The examples' boundaries among the tokens, [examples + 1]."""
        return self._copied[3]

    @property
    def total(self) -> int:
        """The number of tokens. The ranges alone tell it, unless a [SEP] follows each line."""
        if self.every_flags & SEP_AFTER_LINES:
            return len(self.tokens)
        flags = self.ranges.values[:, 3] | self.every_flags
        flags[self.ranges.offsets[:-1][self.ranges.lengths > 0]] |= self.first_flags
        return int(self.ranges.values[:, 2].sum() + np.bitwise_count(flags & _ADD_ONE_TOKEN).sum())

    def numbers(self, first_row: int) -> np.ndarray:
        """Returns each example's index in its shard, which keys its random draws."""
        return first_row + np.arange(len(self.ranges)) if self.picked is None else self.picked

    @property
    def places(self) -> np.ndarray:
        """Each token's position in its example, [total]."""
        return np.arange(len(self.tokens)) - self.offsets[:-1].repeat(np.diff(self.offsets))

    @property
    def are_reversed(self) -> np.ndarray:
        """Whether each example is read backwards, [examples]."""
        return self.ranges.values[self.ranges.offsets[:-1], 3] & BACKWARDS != 0


@njit(cache=True, inline="always")
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """This loop over two slices compiles to vector instructions, which numba's assignment to a slice does not."""
    for i in range(len(source)):
        target[i] = source[i]


@njit(cache=True, nogil=True)
def _copy_ranges(
    stored_tokens: np.ndarray,
    stored_marks: np.ndarray,
    document_offsets: np.ndarray,
    ranges: np.ndarray,
    range_offsets: np.ndarray,
    cls: int,
    sep: int,
    separator: int,
    first_flags: int,
    every_flags: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    most = np.int64(ranges[:, 2].sum()) * (2 if every_flags & SEP_AFTER_LINES else 1) + 4 * len(ranges)
    tokens, marks = np.empty(most, stored_tokens.dtype), np.empty(most, np.uint16)
    segments = np.empty(most, np.uint8)
    offsets = np.zeros(len(range_offsets), np.int64)
    end = 0
    for example in range(len(range_offsets) - 1):
        for index in range(range_offsets[example], range_offsets[example + 1]):
            flags = np.int64(ranges[index, 3]) | every_flags
            if index == range_offsets[example]:
                flags |= first_flags | NEW_SEQUENCE
            source = np.int64(document_offsets[ranges[index, 0]]) + np.int64(ranges[index, 1])
            text_tokens = stored_tokens[source : source + np.int64(ranges[index, 2])]
            text_marks = stored_marks[source : source + len(text_tokens)]
            begin = end
            if flags & CLS_BEFORE:
                tokens[end], marks[end] = cls, SPECIAL | WORD
                end += 1
            opening = end
            if flags & OPENS_DOCUMENT:
                tokens[end], marks[end] = separator, SPECIAL | SEPARATOR | WORD
                end += 1
            first = end
            while len(text_tokens):
                if end > first:
                    tokens[end], marks[end] = sep, SPECIAL | WORD
                    end += 1
                length = _line_length(text_marks) if flags & SEP_AFTER_LINES else len(text_tokens)
                _copy(text_tokens[:length], tokens[end:])
                if len(text_marks):
                    _copy(text_marks[:length], marks[end:])
                else:
                    marks[end : end + length] = 0
                text_tokens, text_marks, end = text_tokens[length:], text_marks[length:], end + length
            if end > first:  # A range that starts inside a word or unit must not join what comes before it.
                marks[first] = (marks[first] | WORD) & ~(IN_PHRASE | IN_ENTITY)
            if flags & BACKWARDS:
                for i in range((end - opening) // 2):
                    tokens[opening + i], tokens[end - 1 - i] = tokens[end - 1 - i], tokens[opening + i]
                    marks[opening + i], marks[end - 1 - i] = marks[end - 1 - i], marks[opening + i]
            if flags & SEP_AFTER:
                tokens[end], marks[end] = sep, SPECIAL | WORD
                end += 1
            segments[begin:end] = flags & SEGMENT
            if flags & CLS_AFTER:
                tokens[end], marks[end], segments[end] = cls, SPECIAL | WORD, (flags & SEGMENT) + 1
                end += 1
            if flags & NEW_SEQUENCE:
                marks[begin] |= SEQUENCE
        offsets[example + 1] = end
    return tokens[:end], marks[:end], segments[:end], offsets


@njit(cache=True)
def _line_length(marks: np.ndarray) -> int:
    if not len(marks):
        raise ValueError("SEP_AFTER_LINES reads the store's marks, so the method must return True from `needs_marks`.")
    for position in range(1, len(marks)):
        if marks[position] & PARAGRAPH:
            return position
    return len(marks)


@njit(cache=True)
def new_ranges() -> list[Range]:
    """Returns an empty list of the right type, for a kernel to append to."""
    return [(0, 0, 0, 0)][:0]


@njit(cache=True)
def as_arrays(ranges: list[Range], offsets: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns a kernel's lists of ranges and offsets as the arrays of a `Ragged`."""
    values = np.empty((len(ranges), 4), np.uint32)
    for index, (document, start, length, flags) in enumerate(ranges):
        values[index, 0], values[index, 1], values[index, 2], values[index, 3] = document, start, length, flags
    return values, np.array(offsets)
