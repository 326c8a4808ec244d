"""Words as ELMo's characters, and the spellings that a vocabulary of whole words would lose."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.ragged import Ragged, offsets_of
from pipeline.tokenizer.base import Tokenizer

MOST_BYTES = 48
WORD_LENGTH = MOST_BYTES + 2
# After the 256 bytes.
BEGIN_SENTENCE, END_SENTENCE, BEGIN_WORD, END_WORD, PADDING, CHARACTERS = range(256, 262)


def spell(words: Sequence[bytes]) -> np.ndarray:
    """[words, WORD_LENGTH]: begin-word, the first bytes, end-word, and padding."""
    lengths = np.fromiter((min(len(word), MOST_BYTES) for word in words), np.int64, len(words))
    spelled = np.full((len(words), WORD_LENGTH), PADDING, np.int16)
    inside = np.arange(MOST_BYTES) < lengths[:, None]
    spelled[:, 1:-1][inside] = np.frombuffer(b"".join(word[:MOST_BYTES] for word in words), np.uint8)
    spelled[:, 0], spelled[np.arange(len(words)), lengths + 1] = BEGIN_WORD, END_WORD
    return spelled


def spell_vocabulary(tokenizer: Tokenizer) -> np.ndarray:
    spelled = spell([tokenizer.piece(token).encode() for token in range(tokenizer.vocab_size)])
    for token, character in ((tokenizer.specials.cls, BEGIN_SENTENCE), (tokenizer.specials.sep, END_SENTENCE)):
        spelled[token] = spell([b" "])[0]
        spelled[token, 1] = character
    return spelled


def spell_unknown(tokens: np.ndarray, words: Sequence[bytes], tokenizer: Tokenizer) -> np.ndarray:
    """[tokens, WORD_LENGTH], from the unknown tokens' `words`, if those were kept. Any other token has zeros."""
    spelled = np.zeros((len(tokens), WORD_LENGTH), np.int16)
    if words:
        spelled[tokens == tokenizer.specials.unk] = spell(words)
    return spelled


def unknown_words(text: bytes, ids: np.ndarray, starts: np.ndarray, tokenizer: Tokenizer) -> list[bytes]:
    """`starts` are those of the tokens `ids` in `text`. Each reaches to the next, but for the spaces."""
    places = np.flatnonzero(ids == tokenizer.specials.unk) if tokenizer.has_whole_words else ids[:0]
    spans = zip(starts[places].tolist(), np.append(starts[1:], len(text))[places].tolist(), strict=True)
    return [tokenizer.normalise(text[start:end].decode().strip()).encode()[:MOST_BYTES] for start, end in spans]


def spelling_columns(texts: Sequence[bytes], ids: Ragged, starts: Ragged, tokenizer: Tokenizer) -> dict[str, Any]:
    """A store's `unknown_at` and `spellings`, if its tokens are whole words. `starts` count from each text's start."""
    if not tokenizer.has_whole_words:
        return {}
    places = [np.flatnonzero(ids[row] == tokenizer.specials.unk) for row in range(len(texts))]
    spelled = [
        b"".join(word + b"\n" for word in unknown_words(text, ids[row], starts[row], tokenizer)) if len(own) else b""
        for row, (text, own) in enumerate(zip(texts, places, strict=True))
    ]
    return {
        "unknown_at": Ragged(np.concatenate([[], *places]).astype(np.uint32), offsets_of(list(map(len, places)))),
        "spellings": Ragged.of_bytes(spelled),
    }
