"""Word segmentation by ICU's dictionaries for Japanese, Thai, Lao, Khmer and Burmese, which write no spaces."""

import re
from functools import cache
from importlib import metadata

import numpy as np
from numba import njit

from pipeline.shards.marks import SENTENCE, WORD
from pipeline.tokenizer.slices import slices_of

_KANA = "\u3041-\u3096\u3099\u309a\u309d-\u309f\u30a1-\u30fa\u30fc-\u30ff"
_THAI_AND_LAO = "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece"
# Each of these characters takes three bytes. Han without any kana beside it is left to the Chinese segmenter.
_RUN = re.compile(
    f"[{_THAI_AND_LAO}]+|[\u1000-\u103f\u1050-\u108f]+|[\u1780-\u17d3\u17dc\u17dd]+|[{_KANA}々\u3400-\u9fff]+"
)
_ONLY_HAN = re.compile("[々\u3400-\u9fff]+")
_GAP = re.compile(f"(?<=[{_THAI_AND_LAO}])(?<![ๆໆฯ]) +(?=[{_THAI_AND_LAO}])(?![ๆໆฯ])")
# Thai ends a sentence with a space alone, but also puts one around names and between the items of a list.
_SHORTEST_SENTENCE = 40  # characters


@cache
def library_version() -> str:
    """The version of ICU's binding, which is part of a shard's key."""
    return metadata.version("icu4py")


def mark_unspaced(text: np.ndarray, offsets: np.ndarray, marks: np.ndarray) -> None:
    """Corrects `marks` in place with the words of these scripts, and the sentences of Thai and Lao."""
    for document in np.flatnonzero(_has_unspaced(text, offsets)):
        for part in slices_of(text, offsets[document], offsets[document + 1]):
            # Often a few names are all that a document has of them, so the other lines are left out.
            lines = np.concatenate([[0], np.flatnonzero(text[part] == ord("\n")) + 1, [part.stop - part.start]])
            wanted = _has_unspaced(text[part], lines).repeat(np.diff(lines))
            corrected = marks[part][wanted]
            _mark_lines(text[part][wanted], corrected)
            marks[part][wanted] = corrected


def _mark_lines(text: np.ndarray, marks: np.ndarray) -> None:
    from icu4py.breakers import WordBreaker  # Its dictionaries take 30 MB, which other text need not load.

    decoded, positions = text.tobytes().decode(), np.flatnonzero(text & 0xC0 != 0x80)
    runs = [run for run in _RUN.finditer(decoded) if not _ONLY_HAN.fullmatch(run[0])]
    if not runs:
        return
    # One call for them all, with a line to a run.
    joined = "".join(f"{run[0]}\n" for run in runs)
    lengths = np.array([len(run[0]) + 1 for run in runs])
    ends = np.cumsum(lengths)
    characters = np.arange(len(joined)) + np.repeat([run.start() for run in runs] - (ends - lengths), lengths)
    starts_word = np.zeros(len(joined), bool)
    starts_word[[start for start, _ in WordBreaker(joined, "en").segments()]] = True
    places, starts_word = positions[np.delete(characters, ends - 1)], np.delete(starts_word, ends - 1)
    marks[places[~starts_word]] &= ~np.uint8(WORD)
    marks[places[starts_word]] |= WORD
    marks[positions[[run.end() for run in runs if decoded[run.end() : run.end() + 1].isalnum()]]] |= WORD

    sentences = np.append(0, np.flatnonzero(marks[positions] & SENTENCE))
    last = 0
    for gap in _GAP.finditer(decoded):
        last = max(last, sentences[sentences.searchsorted(gap.end(), "right") - 1])
        if gap.start() - last >= _SHORTEST_SENTENCE:
            marks[positions[gap.end()]] |= SENTENCE
            last = gap.end()


@njit(cache=True)
def _has_unspaced(text: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """By the first two bytes of those scripts' characters."""
    found = np.zeros(len(offsets) - 1, np.bool_)
    for document in range(len(found)):
        part = text[offsets[document] : offsets[document + 1]]
        seen = False
        for position in range(len(part) - 1):
            first, second = part[position], part[position + 1]
            seen |= (first == 0xE0) & (second >= 0xB8) & (second <= 0xBB)
            seen |= (first == 0xE1) & ((second <= 0x82) | (second == 0x9E) | (second == 0x9F))
            seen |= (first == 0xE3) & (second >= 0x81) & (second <= 0x83)
        found[document] = seen
    return found
