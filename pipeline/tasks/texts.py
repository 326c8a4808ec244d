"""A task's texts as a token store. One that comes many times, such as a passage, is stored once."""

from collections.abc import Sequence

import numpy as np

from pipeline.marks import SENTENCE, WORD
from pipeline.ragged import Ragged, offsets_of
from pipeline.shards.arrow_file import Strings
from pipeline.shards.store import Store
from pipeline.spelling import spelling_columns
from pipeline.tasks.framing import Part
from pipeline.tokenizer.base import Tokenizer

_TEXTS_AT_ONCE = 8192


class Texts:
    def __init__(self, named: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> None:
        """`named` has each text with where it comes from."""
        places = dict(reversed(named))
        self._numbers = {text: number for number, text in enumerate(dict.fromkeys(text for text, _ in named))}
        texts = [text.encode(errors="replace") for text in self._numbers]
        ids, spans, marks, lengths = [], [], [], []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            chunk = texts[start : start + _TEXTS_AT_ONCE]
            encoded, counts = tokenizer.encode(chunk), offsets_of(list(map(len, chunk)))
            is_space = np.frombuffer(b"".join([*chunk, b" "]), np.uint8) <= ord(" ")
            own = np.where(is_space[encoded.spans[:, 0]] | is_space[encoded.spans[:, 0] - 1], WORD, 0).astype(np.uint8)
            own[encoded.offsets[:-1][np.diff(encoded.offsets) > 0]] = WORD | SENTENCE
            ids.append(encoded.ids.astype(tokenizer.id_type))
            spans.append(encoded.spans - np.repeat(counts[:-1], np.diff(encoded.offsets))[:, None])
            marks.append(own)
            lengths += np.diff(encoded.offsets).tolist()
        offsets = offsets_of(lengths).astype(np.int32)
        self._lengths = lengths
        self.spans = Ragged(np.concatenate(spans), offsets)  # [tokens, 2]: start and end, in bytes of the text
        tokens = Ragged(np.concatenate(ids), offsets)
        self.store = Store(
            id=Strings.of_bytes([places[text].encode(errors="replace") for text in self._numbers]),
            bytes=np.array(list(map(len, texts)), np.uint32),
            text_hash=np.ones(len(texts), np.uint64),  # Nothing is held out by it.
            tokens=tokens,
            marks=Ragged(np.concatenate(marks), offsets),
            **spelling_columns(texts, tokens, Ragged(self.spans.values[:, 0], offsets), tokenizer),
        )

    def whole(self, text: str) -> Part:
        number = self._numbers[text]
        return Part(number, 0, self._lengths[number])
