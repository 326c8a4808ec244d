"""Finding where words, sentences and paragraphs start. The marks come from the text, so they suit every tokenizer."""

import re
import unicodedata
from functools import cache
from itertools import repeat

import numpy as np
from numba import njit

from pipeline.shards.marks import PARAGRAPH, SENTENCE, UPPERCASE, WORD
from preprocess.tokenize.unspaced import mark_unspaced

# Part of a store shard's key: raise it with any change to the rules.
SEGMENTER_VERSION = 3

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # For a regular expression's brackets.

SPACE = 128  # On every byte of a whitespace character. Never reaches a token.

# Classes of character. From _IDEOGRAPH on, each character is a word by itself.
_BLANK, _NEWLINE, _JOINER, _LETTER, _LOWER, _UPPER = range(6)
_IDEOGRAPH, _SYMBOL, _CONTINUER, _CLOSER, _PERIOD, _STOP, _FULL_STOP = range(6, 13)
_LAST_CLASSIFIED = 0x20000  # From here on there are mostly ideographs.
_BY_CATEGORY = {  # Unicode's general categories. Any other is a _LETTER.
    **dict.fromkeys(["Pc", "Pd", "Ps", "Pi", "Po", "Sm", "Sc", "Sk", "So"], _SYMBOL),
    **dict.fromkeys(["Mn", "Mc", "Me", "Cc", "Cf"], _JOINER),
    **dict.fromkeys(["Pe", "Pf"], _CLOSER),
    **dict.fromkeys(["Lu", "Lt"], _UPPER),
    "Ll": _LOWER,
}
_MEMBERS = {
    _NEWLINE: "\n\r\x0b\x0c\x85\u2028\u2029",
    _CONTINUER: "，、；：》〉",  # The stop before one of these ended a quotation or a title, not the sentence.
    _CLOSER: "\"'",
    _PERIOD: ".",
    _STOP: "!?…‼⁇⁈⁉।॥؟۔։።፧\u037e།༎။។៕᠃᙮．",
    _FULL_STOP: "。！？｡",
}
_NOT_PLAIN = 255
_ABBREVIATIONS = (
    "mr mrs ms dr prof st mt ft jr sr rev hon gen col lt capt sgt maj gov sen rep messrs mme mlle "
    "vs cf al ca approx no vol pp fig figs eq sec ch ed eds jan feb aug sept oct nov dec inc ltd co corp dept"
)


def _classify() -> np.ndarray:
    """The class of each code point."""
    characters = np.arange(_LAST_CLASSIFIED + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    categories = map(unicodedata.category, characters)
    classes = np.frombuffer(bytearray(map(_BY_CATEGORY.get, categories, repeat(_LETTER))), np.uint8)
    # Unicode calls Georgian's letters small, but sentences start with them.
    for members, old, new in ((HAN, _LETTER, _IDEOGRAPH), ("\u10d0-\u10ff", _LOWER, _LETTER)):
        for run in re.finditer(f"[{members}]+", characters):
            part = classes[run.start() : run.end()]
            part[part == old] = new
    classes[[space.start() for space in re.finditer(r"\s", characters)]] = _BLANK
    for kind, members in _MEMBERS.items():
        classes[list(map(ord, members))] = kind
    return classes


def _plain_marks(classes: np.ndarray) -> np.ndarray:
    """[the byte before, a byte]: its marks inside a sentence, or _NOT_PLAIN where those two do not tell them."""
    before, kind = classes[:0x80, None], classes[:0x80]
    marks = WORD * ((before == _BLANK) | (np.maximum(before, kind) >= _IDEOGRAPH)) | UPPERCASE * (kind == _UPPER)
    is_plain = (before != _JOINER) & (kind != _JOINER) & (kind != _NEWLINE) & (kind < _PERIOD)
    table = np.full((256, 256), _NOT_PLAIN, np.uint8)
    table[:0x80, :0x80] = np.where(is_plain, np.where(kind == _BLANK, SPACE, marks), _NOT_PLAIN)
    return table


@cache
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    classes, abbreviations = _classify(), [int.from_bytes(word.encode()) for word in _ABBREVIATIONS.split()]
    return classes, _plain_marks(classes), np.array(abbreviations, np.int64)


def mark_text(text: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Marks the starts of words, sentences and paragraphs in the UTF-8 documents `text[offsets[i]:offsets[i + 1]]`.

    It returns a mark for each byte.
    """
    marks = _mark_documents(text, offsets, *_tables())
    mark_unspaced(text, offsets, marks)
    return marks


def han_runs(text: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the runs of Han characters: their code points, a line to a run, and the byte at which each stands.

    A run takes in the ASCII letters and digits that touch it, as words such as T恤 do.
    """
    leads = np.flatnonzero(text >= 0xE3)  # No Han character starts with a lower byte.
    return _find_han_runs(text, offsets, leads, _tables()[0]) if len(leads) else (leads, leads)


@njit(cache=True, inline="always")
def character_at(text: np.ndarray, position: int) -> tuple[int, int]:
    """Its code point, and its size in bytes."""
    code, size = int(np.int64(text[position])), 1
    if code >= 0x80:
        size = 2 if code < 0xE0 else 3 if code < 0xF0 else 4
        code &= 0xFF >> (size + 1)
        for k in range(1, size):
            code = code << 6 | text[position + k] & 0x3F
    return code, size


@njit(cache=True)
def _is_alphanumeric(code: int, classes: np.ndarray) -> bool:
    return code < 0x80 and _LETTER <= classes[code] <= _UPPER


@njit(cache=True)
def _find_han_runs(
    text: np.ndarray, offsets: np.ndarray, leads: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    codes, positions = np.empty(len(text), np.uint32), np.empty(len(text), np.int32)
    count = position = document = 0
    for lead in leads:
        if lead < position or classes[min(character_at(text, lead)[0], _LAST_CLASSIFIED)] != _IDEOGRAPH:
            continue
        while offsets[document + 1] <= lead:
            document += 1
        position = int(lead)
        while position > offsets[document] and _is_alphanumeric(text[position - 1], classes):
            position -= 1
        while position < offsets[document + 1]:
            code, size = character_at(text, position)
            if not (classes[min(code, _LAST_CLASSIFIED)] == _IDEOGRAPH or _is_alphanumeric(code, classes)):
                break
            codes[count], positions[count] = code, position
            count += 1
            position += size
        codes[count], positions[count] = 0x0A, position
        count += 1
    return codes[:count], positions[:count]


@njit(cache=True)
def _mark_documents(
    text: np.ndarray, offsets: np.ndarray, classes: np.ndarray, plain: np.ndarray, abbreviations: np.ndarray
) -> np.ndarray:
    marks = np.zeros(len(text), np.uint8)
    for i in range(len(offsets) - 1):
        document, document_marks = text[offsets[i] : offsets[i + 1]], marks[offsets[i] : offsets[i + 1]]
        # In text that was lower-cased, a small letter after a stop is no sign that the sentence goes on.
        if not _mark_document(document, document_marks, classes, plain, abbreviations, True):
            _mark_document(document, document_marks, classes, plain, abbreviations, False)
    return marks


@njit(cache=True)
def _mark_document(
    text: np.ndarray,
    marks: np.ndarray,
    classes: np.ndarray,
    plain: np.ndarray,
    abbreviations: np.ndarray,
    trust_case: bool,
) -> bool:
    """Returns whether the text has a capital letter."""
    previous, ending = _BLANK, _NEWLINE  # `ending` is the newline or stop that is yet to start a sentence, or 0.
    has_capital = False
    position = word_start = 0
    while position < len(text):
        code, size = character_at(text, position)
        kind = classes[min(code, _LAST_CLASSIFIED)]
        if kind <= _NEWLINE:
            for k in range(size):
                marks[position + k] = SPACE
            previous, ending = _BLANK, _NEWLINE if kind == _NEWLINE else ending
        elif previous == _BLANK or (kind != _JOINER and max(kind, previous) >= _IDEOGRAPH):
            mark = WORD
            if ending == _NEWLINE:
                mark, ending = WORD | SENTENCE | PARAGRAPH, 0
            elif ending and not (kind >= _PERIOD or (kind == _CLOSER and previous != _BLANK)):
                spaced = previous == _BLANK and not (trust_case and kind == _LOWER)
                ends = (spaced or ending == _FULL_STOP) and kind != _CONTINUER
                mark, ending = WORD | SENTENCE if ends else WORD, 0
            if kind > _PERIOD or (
                kind == _PERIOD
                and not (_LOWER <= previous <= _UPPER and _is_abbreviation(text, word_start, position, abbreviations))
            ):
                ending = kind
            marks[position], previous, word_start = mark, kind, position
        if kind == _UPPER:
            marks[position] |= UPPERCASE
            has_capital = True
        position += size
        if code < 0x80 and not ending:  # Most of English goes by here, with no branch between one word and the next.
            end, seen = _mark_plain(text, marks, position, plain)
            has_capital |= seen & UPPERCASE != 0
            if seen & (WORD | SPACE):
                word_start = end - 1
                while not marks[word_start] & (WORD | SPACE):
                    word_start -= 1
                previous = classes[text[word_start]]
            position = end
    return has_capital


@njit(cache=True)
def _mark_plain(text: np.ndarray, marks: np.ndarray, start: int, plain: np.ndarray) -> tuple[int, int]:
    """Marks from `start` for as long as the table `plain` serves. Returns where it stopped, and all marks made."""
    before, seen = text[start - 1], 0
    for position in range(np.uint64(start), np.uint64(len(text))):  # An unsigned index is not tested for its sign.
        byte = text[position]
        mark = plain[before, byte]
        if mark == _NOT_PLAIN:
            return int(np.int64(position)), seen
        marks[position], before = mark, byte
        seen |= mark
    return len(text), seen


@njit(cache=True)
def _is_abbreviation(text: np.ndarray, start: int, end: int, abbreviations: np.ndarray) -> bool:
    if end - start == (1 if text[start] < 0x80 else 2):
        # An initial, unless it ends a word such as "don't" (' is 0x27, and ’ ends in 0x99).
        return start == 0 or (text[start - 1] != 0x27 and text[start - 1] != 0x99)
    if end - start > 7:
        return False
    spelling = 0
    for position in range(start, end):
        spelling = spelling << 8 | text[position] | 0x20
    return spelling in abbreviations
