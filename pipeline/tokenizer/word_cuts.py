"""Where a text can be cut so that its parts have the ids of the whole, read from a tokenizer's own description."""

import re
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import tokenizers

HAN_CHARACTER = r"\p{Han}"
HAN_SPLIT = {"type": "Split", "pattern": {"Regex": HAN_CHARACTER}, "behavior": "Isolated", "invert": False}
METASPACE = "▁"
PLANE = 2**16  # The characters below this are examined one by one.

_CHARACTER_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}
_LOCAL_NORMALIZERS = _CHARACTER_NORMALIZERS | {"Nmt", "Precompiled", "Prepend", "Replace", "Strip"}
_DROP_WHITESPACE = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_LOCAL_SPLITTERS = _DROP_WHITESPACE | {"ByteLevel", "Digits", "Metaspace", "Punctuation", "Split"}
_matches_only_whitespace = re.compile(r"(?: |\\[snrt]|[\[\]+|]|\{[\d,]+\})+").fullmatch
_looks_back = re.compile(r"\(\?<[=!]|(?<![\[\\])\^|\\[AG]").search


@dataclass(frozen=True)
class WordCuts:
    """Text may be cut before one of `separators`, unless whitespace or one of `joiners` stands before that."""

    separators: bytes
    joiners: frozenset[str] = frozenset()
    # Whether a word's first token also covers any text that was dropped before it. Otherwise it starts where the
    # library says. Stored marks depend on this, so it must stay as it is for each tokenizer.
    covers_dropped: bool = False
    # Whether the library's offsets are wrong in a text, so that they cannot tell which tokens are whose.
    has_wrong_offsets: Callable[[bytes], bool] | None = None


def steps_of(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Returns the steps of a normaliser or pre-tokenizer in a tokenizer.json, however its sequences are nested."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    parts = component.get("normalizers", []) + component.get("pretokenizers", [])
    return [step for part in parts for step in steps_of(part)]


def joined_by_pieces(pieces: Iterable[str]) -> frozenset[str]:
    """Returns the characters that some piece has before a space, which it may spell as SentencePiece does."""
    return frozenset({METASPACE, *re.findall(f"(.)(?=[ {METASPACE}])", "\n".join(pieces))})


def joined_by_normalising(normalise: Callable[[str], str], joiners: frozenset[str]) -> frozenset[str]:
    """Returns `joiners`, with the characters that vanish or turn into one of them or into whitespace."""
    # Between two letters, a character is beyond the reach of what is done to a text's ends.
    frame = len(normalise("00")) - 1
    characters = [chr(code) for code in range(PLANE) if not 0xD800 <= code < 0xE000]
    endings = (normalise(f"0{character}0")[frame:-1][-1:] for character in characters)
    return joiners | {one for one, end in zip(characters, endings, strict=True) if end in joiners or not end.strip()}


def find_word_cuts(spec: dict[str, Any], added: list[dict[str, Any]], library: tokenizers.Tokenizer) -> WordCuts | None:
    """Returns the cuts of a tokenizer.json, or None if a word's ids may depend on other words.

    `added` are the added tokens that text can match.
    """
    normalizers, splitters, model = steps_of(spec["normalizer"]), steps_of(spec["pre_tokenizer"]), spec["model"]
    # These reach into the next word, or look back at the one before.
    if any(one["rstrip"] or re.search(r"\s" if one["single_word"] else r"\S\s", one["content"]) for one in added):
        return None
    if (
        model.get("dropout")
        or not all(map(_normalises_locally, normalizers))
        or not all(map(_splits_locally, splitters))
    ):
        return None
    normalises = {step["type"] for step in normalizers}
    # Setting single characters apart, as our own byte-level BPE does with Han, moves no other cut.
    first, *later = [step for step in splitters if step != HAN_SPLIT] or [{"type": None}]
    covers_dropped = not later or model.get("type") == "WordLevel"
    if first["type"] in _DROP_WHITESPACE and normalises <= _CHARACTER_NORMALIZERS:
        # BERT also cuts before punctuation, which leaves half as many distinct words.
        cuts_at_punctuation = first["type"] == "BertPreTokenizer" and not added
        separators = b" \t\n\r" + (string.punctuation.encode() if cuts_at_punctuation else b"")
        return WordCuts(separators, covers_dropped=covers_dropped)
    has_gpt2_pattern = first["type"] == "ByteLevel" and first.get("use_regex", True)
    if has_gpt2_pattern and not first["add_prefix_space"] and normalises <= {"NFC", "Lowercase"}:
        return WordCuts(b" \t\n\r", covers_dropped=covers_dropped)

    # The text after an added token is normalised as a text of its own.
    joiners = frozenset(one["content"][-1] for one in added)
    has_wrong_offsets = _opens_with_deleted(library, added) if "Precompiled" in normalises else None
    if first["type"] in _DROP_WHITESPACE:
        return WordCuts(b" ", joiners, has_wrong_offsets=has_wrong_offsets)
    pieces = [piece if isinstance(piece, str) else piece[0] for piece in model["vocab"]]
    if is_byte_level := any(step["type"] == "ByteLevel" for step in splitters):
        decode = tokenizers.decoders.ByteLevel().decode
        pieces = [decode([piece]) for piece in pieces if "Ġ" in piece[1:]]
    if not _cuts_before_spaces(library, "It is, a b. 1 2 ( ) 中 é  x\t"):
        # A pattern that runs on from word to word could end its parts anywhere.
        runs_on = any(step["type"] == "Split" for step in splitters) and not _cuts_before_spaces(library, "a bc d")
        if runs_on or not _merges_alike_anywhere(library, is_byte_level):
            return None
    joiners |= joined_by_pieces(pieces)
    if library.normalizer:
        joiners = joined_by_normalising(library.normalizer.normalize_str, joiners)
    return WordCuts(b" ", joiners, has_wrong_offsets=has_wrong_offsets)


def _opens_with_deleted(library: tokenizers.Tokenizer, added: list[dict[str, Any]]) -> Callable[[bytes], bool]:
    """Where `Precompiled` deletes the start of a text, or of what follows an added token, it shifts all offsets."""
    normalise = library.normalizer.normalize_str
    is_deleted = cache(lambda character: normalise(f"0{character}0") == normalise("00"))
    endings = re.escape(bytes({one["content"].encode()[-1] for one in added if not one["normalized"]}))
    after_added = re.compile(rb"[%s](?= *[^ -~])" % endings) if endings else None

    def holds(text: bytes) -> bool:
        starts = [0, *(found.end() for found in after_added.finditer(text))] if after_added else [0]
        heads = (text[start : start + 256].decode(errors="ignore") for start in starts)
        # An earlier step may strip whitespace.
        return any(any(map(is_deleted, head[: len(head) - len(head.lstrip()) + 1])) for head in heads)

    return holds


def _normalises_locally(step: dict[str, Any]) -> bool:
    if step["type"] != "Replace":
        return step["type"] in _LOCAL_NORMALIZERS
    if "Regex" in step["pattern"]:
        return bool(_matches_only_whitespace(step["pattern"]["Regex"])) and step["content"] in (" ", METASPACE)
    return not re.search(r"\S\s", step["pattern"]["String"]) and bool(step["content"])


def _splits_locally(step: dict[str, Any]) -> bool:
    return step["type"] in _LOCAL_SPLITTERS and not _looks_back(step.get("pattern", {}).get("Regex", ""))


def _cuts_before_spaces(library: tokenizers.Tokenizer, text: str) -> bool:
    if not library.pre_tokenizer:
        return False
    text = library.normalizer.normalize_str(text) if library.normalizer else text
    parts = (text[start:end] for _, (start, end) in library.pre_tokenizer.pre_tokenize_str(text))
    return not any(re.search(rf"[^\s{METASPACE}][ {METASPACE}]", part) for part in parts)


def _merges_alike_anywhere(library: tokenizers.Tokenizer, is_byte_level: bool) -> bool:
    """Plain BPE joins two words only by a piece that spans them, so it needs no pre-tokenizer to cut them apart."""
    model: Any = library.model
    if not isinstance(model, tokenizers.models.BPE):
        return False
    has_bytes = is_byte_level and None not in map(model.token_to_id, tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # Otherwise it drops the characters that it lacks, and the offsets of all later tokens are wrong.
    keeps_all = model.unk_token or model.byte_fallback or has_bytes
    return bool(keeps_all) and not (model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix)
