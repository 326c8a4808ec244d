"""Finding a list's entries in a shard, by a table of the hashes of their prefixes."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from pipeline.marks import IN_ENTITY, IN_PHRASE, SENTENCE, UPPERCASE, WORD
from pipeline.ragged import Ragged, offsets_of
from pipeline.tokenizer.base import Tokenizer
from preprocess.reduce import Counts
from preprocess.units.mentions import KINDS, Mentions
from preprocess.units.words import UNKNOWN, Words, extended

# The table holds bits for each key: that a longer entry begins so, and the kinds of the entries that end there.
# Shifted by _CAPITALISED, those hold only for text with a capital after its first word: "The Who", but not "the who".
_GOES_ON = 1
_CAPITALISED = 2
_ENDS = IN_PHRASE | IN_ENTITY

_ENTRIES_AT_ONCE = 100_000  # It bounds the memory that the tokenizer's Python objects take.


def build_table(entries: Iterable[tuple[str, int]], tokenizer: Tokenizer, spellings: Ragged) -> tuple[Counts, int]:
    """Also returns the number of entries, of which those that the tokenizer spells alike count once."""
    entries = iter(entries)
    keys, bits = [], []
    unspellable = 0
    while block := list(islice(entries, _ENTRIES_AT_ONCE)):
        parts = _spell([text for text, _ in block], tokenizer, spellings)
        bounds = np.searchsorted(parts.starts, parts.documents)
        usable = (np.diff(bounds) > 0) & (np.diff(offsets_of(parts.have(UNKNOWN))[bounds]) == 0)
        unspellable += int(np.count_nonzero(~usable))
        kinds = np.array([kind << _CAPITALISED * _has_later_capital(text) for text, kind in block], np.uint8)[usable]
        at, ends = bounds[:-1][usable], bounds[1:][usable]
        key = np.zeros(len(at), np.uint64)
        while len(at):
            key, goes_on = extended(key, parts.keys[at]), at + 1 < ends
            keys.append(key)
            bits.append(np.where(goes_on, _GOES_ON, kinds))
            key, at, ends, kinds = key[goes_on], at[goes_on] + 1, ends[goes_on], kinds[goes_on]
    table = _merge(np.concatenate([np.zeros(0, np.uint64), *keys]), np.concatenate([np.zeros(0, np.uint8), *bits]))
    return table, int(np.count_nonzero(table.counts > _GOES_ON)) + unspellable


def _has_later_capital(text: str) -> bool:
    rest = text.partition(" ")[2]
    return rest != rest.lower()


def _spell(texts: list[str], tokenizer: Tokenizer, spellings: Ragged) -> Words:
    """By way of the tokenizer, so that entries lose the same accents and variants of characters as the corpus did."""
    numbers: dict[str, int] = {}
    rows = [[numbers.setdefault(word, len(numbers)) for word in text.split()] for text in texts]
    encoded = tokenizer.encode([word.encode() for word in numbers])
    words = np.array([number for row in rows for number in row], np.int64)
    lengths = np.diff(encoded.offsets)[words]
    offsets = offsets_of(lengths)
    tokens = encoded.ids[np.arange(offsets[-1]) + np.repeat(encoded.offsets[words] - offsets[:-1], lengths)]
    marks = np.zeros(len(tokens), np.uint8)
    marks[offsets[:-1][lengths > 0]] = WORD
    return Words.read(Ragged(tokens, offsets[offsets_of(list(map(len, rows)))]), marks, spellings, split=True)


def _merge(keys: np.ndarray, bits: np.ndarray) -> Counts:
    order = np.argsort(keys)
    distinct, starts = np.unique(keys[order], return_index=True)
    return Counts(distinct, np.bitwise_or.reduceat(bits[order], starts))


def match(parts: Words, table: Counts) -> tuple[dict[str, Mentions], np.ndarray]:
    """The mentions of each kind, and the keys of the entries that occur. `parts` are split words."""
    ends_word = np.append(parts.have(WORD)[1:], True)
    ends_sentence = np.append(parts.have(SENTENCE)[1:], True)
    lengths = {kind: np.zeros(len(parts), np.int32) for kind in KINDS}
    found = [np.zeros(0, np.uint64)]
    at = np.flatnonzero(parts.have(WORD))
    key, capitalised, length = parts.keys[at], ~parts.in_cased_document[at], 1
    while len(at):
        bits = table[key]
        kinds = (bits | (bits >> _CAPITALISED) * capitalised) * ends_word[at] & _ENDS
        hits = np.flatnonzero(kinds)
        found.append(key[hits])
        for kind, mark in KINDS.items():
            lengths[kind][at[hits[kinds[hits] & mark != 0]] - (length - 1)] = length
        alive = np.flatnonzero((bits & _GOES_ON != 0) & ~ends_sentence[at])
        at, length = at[alive] + 1, length + 1
        key = extended(key[alive], parts.keys[at])
        capitalised = capitalised[alive] | (parts.traits[at] & UPPERCASE != 0)
    return {kind: Mentions.leftmost(lengths[kind]) for kind in KINDS}, Counts.of(np.concatenate(found)).keys
