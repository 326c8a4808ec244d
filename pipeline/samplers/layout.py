"""From ranges to tokens: `[CLS] A [SEP] B [SEP]`, or `[CLS] A [SEP] [CLS] B [SEP]` where ranges are isolated."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from pipeline.marks import SEQUENCE, SPECIAL, WORD
from pipeline.ragged import Ragged
from pipeline.shards.store import Store
from pipeline.tokenizer.base import Specials


@dataclass(frozen=True)
class Rows:
    """Examples laid end to end."""

    tokens: np.ndarray  # [total]
    marks: np.ndarray  # [total]
    segments: np.ndarray  # [total]
    offsets: np.ndarray  # [examples + 1]


def lay_out(store: Store, ranges: Ragged, specials: Specials, isolate: bool) -> Rows:
    source = store.tokens.values, store.marks.values, store.tokens.offsets
    return Rows(*_copy_ranges(*source, ranges.values, ranges.offsets, specials.cls, specials.sep, isolate))


@njit(cache=True, nogil=True)
def _copy_ranges(
    stored_tokens: np.ndarray,
    stored_marks: np.ndarray,
    document_offsets: np.ndarray,
    ranges: np.ndarray,
    range_offsets: np.ndarray,
    cls: int,
    sep: int,
    isolate: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    num_examples = len(range_offsets) - 1
    total = np.int64(ranges[:, 2].sum()) + len(ranges) + (len(ranges) if isolate else num_examples)
    tokens = np.empty(total, stored_tokens.dtype)
    marks = np.empty(total, np.uint16)
    segments = np.empty(total, np.uint8)
    offsets = np.zeros(num_examples + 1, np.int64)
    end = 0
    for example in range(num_examples):
        for index in range(range_offsets[example], range_offsets[example + 1]):
            document, start, length, segment = ranges[index]
            begin = end
            if isolate or index == range_offsets[example]:
                tokens[end], marks[end] = cls, SPECIAL | SEQUENCE | WORD
                end += 1
            source = np.int64(document_offsets[document]) + np.int64(start)
            _copy(stored_tokens[source:], tokens[end : end + length])
            _copy(stored_marks[source:], marks[end : end + length])
            marks[end] |= WORD  # A range that starts inside a word must not join the word before it.
            end += length
            tokens[end], marks[end] = sep, SPECIAL | WORD
            end += 1
            segments[begin:end] = segment
        offsets[example + 1] = end
    return tokens, marks, segments, offsets


@njit(cache=True, inline="always")
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    # Several times as fast as numba's slice assignment.
    for i in range(len(target)):
        target[i] = source[i]
