"""Text as hashes of its words and of their runs, whatever its case, spacing, punctuation and tokenizer."""

import unicodedata
from functools import cache

import numpy as np
from numba import njit

SPACE, SYMBOL, LETTER, WORD_BY_ITSELF = range(4)

_TABLE_SIZE = 0x1FB00  # Beyond it lie ideographs, and a few tags and selectors.
# Thai and Lao, Myanmar, Khmer, kana and Han. They have no spaces, so a character stands for a word.
_UNSPACED = ((0x0E00, 0x0F00), (0x1000, 0x10A0), (0x1780, 0x1800), (0x3040, 0xA000), (0xF900, 0xFB00))
_ODD = np.uint64(0x9E3779B97F4A7C15)


@cache
def _characters() -> tuple[np.ndarray, np.ndarray]:
    """By code point: its kind, and its small form."""
    characters = list(map(chr, range(_TABLE_SIZE)))
    kinds = [SPACE if c.isspace() else LETTER if unicodedata.category(c)[0] in "LMN" else SYMBOL for c in characters]
    table = np.array(kinds, np.uint8)
    for start, end in _UNSPACED:
        table[start:end][table[start:end] == LETTER] = WORD_BY_ITSELF
    return table, np.array([ord(c.lower()[0]) for c in characters], np.uint32)


def read_words(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """A hash for each word, and [4] counts of the characters by kind."""
    return _read_words(np.frombuffer(text, np.uint8), *_characters())


@njit(cache=True, nogil=True)
def mix(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return value ^ (value >> np.uint64(32))


@njit(cache=True, nogil=True)
def _read_words(text: np.ndarray, kinds: np.ndarray, small: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    words, counts = np.empty(len(text) // 2 + 1, np.uint64), np.zeros(4, np.int64)
    count, place, word, in_word = 0, 0, np.uint64(0), False
    while place < len(text):
        code = np.int64(text[place])
        size = 1 if code < 0x80 else 2 if code < 0xE0 else 3 if code < 0xF0 else 4
        if size > 1:
            code &= 0x7F >> size
            for following in text[place + 1 : place + size]:
                code = code << 6 | following & 0x3F
        place += size
        kind = kinds[code] if code < len(kinds) else WORD_BY_ITSELF
        counts[kind] += 1
        if in_word and kind != LETTER:
            words[count], count, word, in_word = mix(word), count + 1, np.uint64(0), False
        if kind == LETTER:
            word, in_word = (word + np.uint64(small[code])) * _ODD, True
        elif kind == WORD_BY_ITSELF:
            words[count], count = mix(np.uint64(code)), count + 1
    if in_word:
        words[count], count = mix(word), count + 1
    return words[:count], counts


@njit(cache=True, nogil=True)
def runs_of(words: np.ndarray, length: int) -> np.ndarray:
    """A hash for each run of `length` words."""
    runs, rolling, leaving = np.empty(max(0, len(words) - length + 1), np.uint64), np.uint64(0), np.uint64(1)
    for _ in range(length):
        leaving *= _ODD
    for end in range(len(words)):
        rolling = rolling * _ODD + words[end]
        if end >= length:
            rolling -= words[end - length] * leaving
        if end >= length - 1:
            runs[end - length + 1] = mix(rolling)
    return runs
