"""The special tokens that a tokenizer.json puts around a text."""

import json
from typing import Any

import tokenizers

_NO_TOKEN = 2**31


def framer_of(spec: dict[str, Any]) -> tokenizers.Tokenizer:
    """Returns a tokenizer with no vocabulary, and the post-processor of a tokenizer.json if that has one."""
    empty = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
    return tokenizers.Tokenizer.from_str(json.dumps(empty | {"post_processor": spec.get("post_processor")}))


def placeholder() -> tokenizers.Encoding:
    """Returns a text of one token that no vocabulary has."""
    text = tokenizers.Encoding()
    text.pad(1, pad_id=_NO_TOKEN)
    return text


def frame_of(spec: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Returns the ids that a tokenizer.json puts before a text, and those that it puts after."""
    ids = framer_of(spec).post_process(placeholder()).ids
    place = ids.index(_NO_TOKEN)
    return ids[:place], ids[place + 1 :]
