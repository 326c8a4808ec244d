"""Tokenizers that the `tokenizers` library runs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import tokenizers

from pipeline.tokenizer.base import Encoded, Specials, Tokenizer
from pipeline.tokenizer.chat import ChatTemplate
from pipeline.tokenizer.word_cuts import HAN_SPLIT, WordCuts, find_word_cuts

# A number, a word with its inner hyphens and apostrophes, or any other character. Han and kana stand alone.
_LETTER = r"[\w&&[^\p{Han}\p{Hiragana}\p{Katakana}]]"
WORD_PATTERN = rf"\d+(?:[.,]\d+)+|{_LETTER}+(?:[-'’]{_LETTER}+)*|\S"
_WORD_SPLITS: list[dict[str, Any]] = [{"type": "WhitespaceSplit"}, HAN_SPLIT | {"pattern": {"Regex": WORD_PATTERN}}]


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer that the `tokenizers` library runs from a tokenizer.json."""

    FILE_NAME = "tokenizer.json"

    def __init__(
        self,
        serialized: bytes,
        specials: Specials,
        chat_template: ChatTemplate | None = None,
        control_tokens: bool = False,
    ) -> None:
        self.serialized, self.specials, self.chat_template = serialized, specials, chat_template
        spec = orjson.loads(serialized)
        special_ids = {*specials.ids, *(token["id"] for token in spec["added_tokens"] if token["special"])}
        self.control_ids = sorted(special_ids - {specials.unk} | {specials.separator})
        # The added tokens that text can match.
        self.matched_tokens = [one for one in spec["added_tokens"] if control_tokens or one["id"] not in special_ids]
        self.has_whole_words = _splits_into_words(spec)
        self._control_tokens, self._added = control_tokens, {one["id"]: one["content"] for one in spec["added_tokens"]}
        vocabulary = spec["model"]["vocab"]
        last = max(vocabulary.values(), default=0) if isinstance(vocabulary, dict) else len(vocabulary) - 1
        self.vocab_size = max([last, *self._added]) + 1

    def spec_as_run(self) -> dict[str, Any]:
        """Returns the tokenizer.json that texts are encoded by, in which no text spells a special token."""
        return orjson.loads(self._json_as_run)

    @cached_property
    def _json_as_run(self) -> bytes:
        if self._control_tokens:
            return self.serialized
        return orjson.dumps(_hide_specials(orjson.loads(self.serialized), self.specials))

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        encoder = tokenizers.Tokenizer.from_buffer(self._json_as_run)
        encoder.encode_special_tokens = not self._control_tokens
        return encoder

    def word_cuts(self) -> WordCuts | None:
        return find_word_cuts(self.spec_as_run(), self.matched_tokens, self._encoder)

    @cached_property
    def _original(self) -> tokenizers.Tokenizer:
        return self.to_huggingface()

    def _encode(self, texts: list[bytes]) -> Encoded:
        strings = [text.decode() for text in texts]
        rows = self._encoder.encode_batch(strings, add_special_tokens=False)
        encoded = Encoded.gather(list(map(len, strings)), [row.ids for row in rows], (row.offsets for row in rows))
        # The library counts characters. Each starts at a byte that is not a UTF-8 continuation.
        character_starts = np.flatnonzero(np.frombuffer(b"".join([*texts, b"\0"]), np.uint8) & 0xC0 != 0x80)
        return Encoded(encoded.ids, character_starts[encoded.spans], encoded.offsets)

    def _encode_ids(self, texts: list[bytes]) -> list[list[int]]:
        rows = self._encoder.encode_batch_fast([text.decode() for text in texts], add_special_tokens=False)
        return [row.ids for row in rows]

    def decode(self, ids: Sequence[int]) -> str:
        return self._original.decode(list(ids), skip_special_tokens=False)

    def normalise(self, text: str) -> str:
        return self._encoder.normalizer.normalize_str(text) if self._encoder.normalizer else text

    def piece(self, token: int) -> str:
        return self._added.get(token) or self._original.id_to_token(token) or ""

    def to_huggingface(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.serialized.decode())

    def with_control_tokens(self) -> Tokenizer:
        return HuggingFaceTokenizer(self.serialized, self.specials, self.chat_template, control_tokens=True)


def _hide_specials(spec: dict[str, Any], specials: Specials) -> dict[str, Any]:
    """Respells the special tokens so that no text matches them.

    The library's own switch is not enough: a unigram or word-level model finds them in its vocabulary all the same.
    """
    hidden = {
        token["content"]: f"\uffff special {token['id']}\uffff"
        for token in spec["added_tokens"]
        if token["special"] or token["id"] in specials.ids
    }
    model = dict(spec["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(text, text): token for text, token in model["vocab"].items()}
    else:
        model["vocab"] = [(hidden.get(text, text), score) for text, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [(a, b) for a, b in pairs if not (a in hidden or b in hidden or a + b in hidden)]
    added = [token | {"content": hidden.get(token["content"], token["content"])} for token in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added}


def _splits_into_words(spec: dict[str, Any]) -> bool:
    return (
        spec["model"].get("type") == "WordLevel" and (spec["pre_tokenizer"] or {}).get("pretokenizers") == _WORD_SPLITS
    )
