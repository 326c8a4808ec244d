"""Adapting a trained model's tokenizer to a run that goes on from it."""

import json
from dataclasses import replace
from typing import Any

from pipeline.tokenizer.base import SPECIAL_NAMES, Tokenizer
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer


def with_real_specials(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with a new token, at the end of the vocabulary, for each role that borrowed one."""
    names = {role: SPECIAL_NAMES[role][0] for role in tokenizer.specials.stand_ins}
    if not names:
        return tokenizer
    theirs = tokenizer.with_control_tokens().to_huggingface()
    theirs.add_special_tokens(list(names.values()))
    ids = theirs.get_vocab()
    specials = replace(tokenizer.specials, **{role: ids[name] for role, name in names.items()})
    return HuggingFaceTokenizer(theirs.to_str().encode(), specials, tokenizer.chat_template)


def with_lowercasing(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a tokenizer that lower-cases each text first, unless this one already ignores case."""
    if tokenizer.normalise("AÉ") == tokenizer.normalise("aé"):
        return tokenizer
    spec = json.loads(tokenizer.with_control_tokens().to_huggingface().to_str())
    return _normalising(tokenizer, spec, [{"type": "Lowercase"}, spec["normalizer"]])


def with_leading_space(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a tokenizer that puts a space before each text, if that changes its ids.

    Taggers are given one word at a time, which byte-level BPE would take for the rest of a longer word.
    """
    bare, spaced = (tokenizer.encode([text]).ids.tolist() for text in (b"a", b" a"))
    if bare == spaced or tokenizer.decode(bare) != "a" or not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    spec = json.loads(tokenizer.serialized)
    return _normalising(tokenizer, spec, [spec["normalizer"], {"type": "Prepend", "prepend": " "}])


def _normalising(tokenizer: Tokenizer, spec: dict[str, Any], steps: list[dict[str, Any] | None]) -> Tokenizer:
    spec["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
    return HuggingFaceTokenizer(
        json.dumps(spec, ensure_ascii=False).encode(), tokenizer.specials, tokenizer.chat_template
    )
