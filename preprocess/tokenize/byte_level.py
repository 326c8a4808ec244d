"""Byte-level BPE through gigatoken, for the texts on which it is known to give the ids of `tokenizers`."""

import ctypes
import string
import unicodedata
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson
import psutil
import tokenizers
from numba import njit
from tokenizers import pre_tokenizers

from pipeline.ragged import Ragged, offsets_of
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from pipeline.tokenizer.word_cuts import HAN_CHARACTER, HAN_SPLIT, steps_of
from preprocess.tokenize.segment import character_at
from preprocess.tokenize.tokens import Tokens

# gigatoken remembers every word that it has seen. So it is loaded anew whenever the process is found too large.
_TEXT_BETWEEN_LOOKS, _MOST_MEMORY = 16_000_000, 900_000_000
_CUT = "\uffff"  # Unicode will never assign it, so no text that is encoded here has it.
_CUT_BYTES = np.frombuffer(_CUT.encode(), np.uint8)
_SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}
# What a character needs. A newer Unicode than that of `tokenizers` may call an unassigned one a letter.
_UNSEEN, _NOTHING, _ISOLATED, _UNASSIGNED = range(4)
_IS_UNASSIGNED = pre_tokenizers.Split(tokenizers.Regex(r"\p{Cn}"), "removed")
_HAN, _DIGITS = pre_tokenizers.Split(tokenizers.Regex(HAN_CHARACTER), "isolated"), pre_tokenizers.Digits(True)


class ByteLevelEncoder:
    """Runs a byte-level BPE tokenizer in gigatoken, and hands the texts that it might get wrong to `fallback`.

    gigatoken knows the usual split patterns. It has no step that sets digits or Han characters apart, but it cuts a
    text at added tokens: so each ASCII digit is made one, and the others get one on each side, which is removed again.
    A text goes to `fallback` if it has an unassigned character, a byte without a token, or something for NFC to change.
    """

    def __init__(self, tokenizer: HuggingFaceTokenizer, fallback: Callable[[list[bytes], bool], Tokens]) -> None:
        """Raises ValueError for a tokenizer that gigatoken cannot run exactly."""
        spec, self._fallback, self._vocab_size = tokenizer.spec_as_run(), fallback, tokenizer.vocab_size
        splitters, normalizers = steps_of(spec["pre_tokenizer"]), steps_of(spec["normalizer"])
        self._needs_nfc, self._isolator = bool(normalizers), None
        if splitters[:1] in ([HAN_SPLIT], [_SINGLE_DIGITS]):
            self._isolator = _HAN if splitters.pop(0) == HAN_SPLIT else _DIGITS
        self._kinds = np.zeros(0x110000, np.uint8)
        added = tokenizer.matched_tokens
        if (
            normalizers not in ([], [{"type": "NFC"}])
            or not _is_plain_byte_level(spec["model"], splitters)
            or any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in added)
            or len({token["normalized"] for token in added}) > 1  # `tokenizers` matches one kind before the other.
            or _ISOLATED in self._kinds_of(np.array([ord(c) for token in added for c in token["content"]], np.int64))
        ):
            raise ValueError("It has a step or an added token that gigatoken would treat differently.")
        # gigatoken wants a token for each byte. The ids that make up for those missing give their texts away.
        vocabulary = spec["model"]["vocab"]
        missing = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - vocabulary.keys())
        self._pieces = vocabulary | {piece: self._vocab_size + number for number, piece in enumerate(missing)}
        self._added, self._lacks_bytes, self._cut = added, bool(missing), self._vocab_size + len(missing)
        cutting = {digit: self._pieces[digit] for digit in string.digits} if self._isolator is _DIGITS else {}
        cutting |= {_CUT: self._cut} if self._isolator else {}
        added = [*added, *({"id": token, "content": text, "special": False} for text, token in cutting.items())]
        splitter = splitters[0] if len(splitters) == 1 else {"type": "Sequence", "pretokenizers": splitters}
        model = spec["model"] | {"vocab": self._pieces, "type": "BPE"}
        self._json = orjson.dumps({"model": model, "pre_tokenizer": splitter, "added_tokens": added})
        self._id_type, self._bytes_since_look = np.min_scalar_type(max(self._cut, 256)), 0
        self._load()

    @classmethod
    def of(cls, tokenizer: Tokenizer, fallback: Callable[[list[bytes], bool], Tokens]) -> Self | None:
        """Returns the encoder of a tokenizer, or None if gigatoken does not serve it."""
        try:
            return cls(tokenizer, fallback) if isinstance(tokenizer, HuggingFaceTokenizer) else None
        except (ValueError, RuntimeError):  # The second is gigatoken's refusal, as of a pattern that it does not know.
            return None

    def _load(self) -> None:
        import gigatoken

        self._gigatoken = gigatoken.Tokenizer.from_json(self._json)

    def encode(self, texts: list[bytes], with_starts: bool) -> Tokens:
        """Returns the tokens of UTF-8 texts."""
        rows = Ragged.of_bytes(texts)
        positions, sizes, codes = _wide_characters(rows.values)
        kinds = self._kinds_of(codes)
        others = set(_rows_at(rows.offsets, positions[kinds == _UNASSIGNED]))
        if self._needs_nfc:
            wide = _rows_at(rows.offsets, positions[codes >= 0x300])  # NFC leaves everything below as it is.
            others.update(row for row in wide if not unicodedata.is_normalized("NFC", texts[row].decode()))
        is_isolated = kinds == _ISOLATED
        cuts = np.union1d(positions[is_isolated], (positions + sizes)[is_isolated])
        ids, offsets = self._encode_cut(texts, rows, cuts) if len(cuts) else self._encode(texts)
        if self._lacks_bytes and ids.max(initial=0) >= self._vocab_size:
            others.update(_rows_at(offsets, np.flatnonzero(ids >= self._vocab_size)))
        tokens = Tokens(ids, self._starts(ids, offsets, rows) if with_starts else None, offsets)
        if not others:
            return tokens
        return tokens.replacing(sorted(others), self._fallback([texts[row] for row in sorted(others)], with_starts))

    def _encode(self, texts: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and the texts' offsets among them."""
        self._bytes_since_look += sum(map(len, texts))
        if self._bytes_since_look > _TEXT_BETWEEN_LOOKS:
            self._bytes_since_look = 0
            if psutil.Process().memory_info().rss > _MOST_MEMORY:
                del self._gigatoken
                _return_free_memory()
                self._load()
        rows = list(map(self._gigatoken.encode, texts))
        return np.concatenate(rows, dtype=self._id_type, casting="unsafe"), offsets_of(list(map(len, rows)))

    def _encode_cut(self, texts: list[bytes], rows: Ragged, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `_encode`, where no token reaches across one of `cuts`."""
        texts = list(texts)
        for row in _rows_at(rows.offsets, cuts):
            own = cuts[slice(*cuts.searchsorted(rows.offsets[row : row + 2]))] - rows.offsets[row]
            texts[row] = np.insert(rows[row], own.repeat(len(_CUT_BYTES)), np.tile(_CUT_BYTES, len(own))).tobytes()
        ids, offsets = self._encode(texts)
        found = np.flatnonzero(ids == self._cut)
        return np.delete(ids, found), offsets - found.searchsorted(offsets)

    def _kinds_of(self, codes: np.ndarray) -> np.ndarray:
        """What each character needs. `tokenizers` itself is asked, the first time that one is seen."""
        for code in np.unique(codes[self._kinds[codes] == _UNSEEN]).tolist():
            character = chr(code)
            if unicodedata.category(character) == "Cn" or not _IS_UNASSIGNED.pre_tokenize_str(character):
                self._kinds[code] = _UNASSIGNED
            else:
                is_isolated = self._isolator and len(self._isolator.pre_tokenize_str(2 * character)) == 2
                self._kinds[code] = _ISOLATED if is_isolated else _NOTHING
        return self._kinds[codes]

    @cached_property
    def _token_sizes(self) -> np.ndarray:
        sizes = np.zeros(self._cut + 1, np.int32)
        sizes[list(self._pieces.values())] = list(map(len, self._pieces))  # A piece has a character for each byte.
        for token in self._added:
            sizes[token["id"]] = len(token["content"].encode())
        return sizes

    def _starts(self, ids: np.ndarray, offsets: np.ndarray, rows: Ragged) -> np.ndarray:
        """The tokens spell the text, so their sizes say where they are. One within a character starts with that."""
        sums, lengths = offsets_of(self._token_sizes[ids]), np.diff(offsets)
        starts = sums[:-1] - sums[offsets[:-1]].repeat(lengths)
        text_starts = rows.offsets[:-1].repeat(lengths)
        within = np.flatnonzero(rows.values[text_starts + starts] & 0xC0 == 0x80)
        while len(within):
            starts[within] -= 1
            within = within[rows.values[text_starts[within] + starts[within]] & 0xC0 == 0x80]
        return starts


def _return_free_memory() -> None:
    """glibc keeps what is freed, so the process would be found too large at every look from then on."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _is_plain_byte_level(model: dict[str, Any], splitters: list[dict[str, Any]]) -> bool:
    """Whether BPE runs on the parts of GPT-2's pattern or of `Split` patterns, with nothing added to them."""
    if not splitters or splitters[-1]["type"] != "ByteLevel" or "merges" not in model:
        return False
    *patterns, byte_level = splitters
    extras = ("dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
    return (
        not (byte_level["add_prefix_space"] or any(map(model.get, extras)))
        and byte_level.get("use_regex", True) != bool(patterns)
        and all(step["type"] == "Split" and _keeps_matches(step) for step in patterns)
    )


def _keeps_matches(split: dict[str, Any]) -> bool:
    """The usual patterns leave nothing between their matches, so removing that is the same as isolating them."""
    return "Regex" in split["pattern"] and (split["behavior"], split["invert"]) in (
        ("Isolated", False),
        ("Removed", True),
    )


@njit(cache=True)
def _wide_characters(text: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The position, size in bytes and code point of each character that is not ASCII."""
    found, count = np.empty((3, len(text) // 2), np.int32), 0
    eights = text[: len(text) // 8 * 8].view(np.uint64)
    for eight in range(len(eights) + 1):
        if eight == len(eights) or eights[eight] & np.uint64(0x8080808080808080):
            for position in range(8 * eight, min(8 * eight + 8, len(text))):
                if text[position] >= 0xC0:
                    found[0, count] = position
                    found[2, count], found[1, count] = character_at(text, position)
                    count += 1
    return found[0, :count], found[1, :count], found[2, :count]


def _rows_at(offsets: np.ndarray, positions: np.ndarray) -> list[int]:
    """The rows that hold any of the ascending `positions`."""
    return np.flatnonzero(np.diff(positions.searchsorted(offsets))).tolist()
