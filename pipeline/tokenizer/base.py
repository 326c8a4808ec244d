"""What the pipeline asks of a tokenizer."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import ClassVar

import numpy as np
import tokenizers

from pipeline.ragged import Ragged, offsets_of
from pipeline.tokenizer.chat import ChatTemplate
from pipeline.tokenizer.windows import WINDOW_SIZE, encode_in_windows
from pipeline.tokenizer.word_cuts import WordCuts

# For each role, the spellings that public tokenizers use. The first is ours.
SPECIAL_NAMES = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "eod": ("[EOD]", "<eod>", "<|endoftext|>", "<|end_of_text|>", "<|eod|>", "<eos>", "[EOS]"),
}


@dataclass(frozen=True)
class Specials:
    """The ids of the special tokens, by role."""

    pad: int
    cls: int
    sep: int
    mask: int
    unk: int | None = None  # Some byte-level tokenizers have none.
    eod: int | None = None  # Not every given tokenizer has a token for the end of a document.
    bos: int | None = None  # What a decoder's tokenizer puts before each text, as Llama's does with <s>.

    @property
    def ids(self) -> list[int]:
        return [token for token in astuple(self) if token is not None]

    @property
    def separator(self) -> int:
        """The token between joined documents."""
        return self.sep if self.eod is None else self.eod

    @property
    def opening(self) -> int:
        """The token that a causal model reads before a document."""
        return self.separator if self.bos is None else self.bos

    @property
    def stand_ins(self) -> list[str]:
        """The roles that borrow another's token. An imported GPT-2 has only its end of text, for all of them."""
        ids = [self.eod, self.unk, self.sep, self.cls, self.mask, self.pad]
        borrowed = {role for index, role in enumerate(("sep", "cls", "mask", "pad"), 2) if ids[index] in ids[:index]}
        return [role for role in SPECIAL_NAMES if role in borrowed]


@dataclass(frozen=True)
class Encoded:
    """The tokens of several texts."""

    ids: np.ndarray  # [tokens]
    spans: np.ndarray  # [tokens, 2]: start and end, in bytes of the texts laid end to end
    offsets: np.ndarray  # [texts + 1]

    @classmethod
    def gather(
        cls, text_lengths: Sequence[int], ids: list[list[int]], spans: Iterable[list[tuple[int, int]]]
    ) -> "Encoded":
        """Returns the tokens from a list for each text, whose spans count from that text's start."""
        chain = itertools.chain.from_iterable
        offsets = offsets_of([len(row) for row in ids])
        flat_spans = np.fromiter(chain(chain(spans)), np.int64, 2 * offsets[-1]).reshape(-1, 2)
        flat_spans += np.repeat(offsets_of(text_lengths)[:-1], np.diff(offsets))[:, None]
        return cls(np.fromiter(chain(ids), np.int32, offsets[-1]), flat_spans, offsets)


class Tokenizer(ABC):
    """Turns users' text into ids. No text yields a special token, whatever it spells."""

    FILE_NAME: ClassVar[str]

    serialized: bytes
    specials: Specials
    chat_template: ChatTemplate | None
    vocab_size: int
    control_ids: list[int]  # All special tokens but the unknown one, whether or not they have a role in `specials`.
    has_whole_words = False  # Whether it is one of tokenizer.algorithm=words.

    @abstractmethod
    def __init__(self, serialized: bytes, specials: Specials, chat_template: ChatTemplate | None = None) -> None: ...

    @abstractmethod
    def _encode(self, texts: list[bytes]) -> Encoded:
        """In one call of the library."""

    @abstractmethod
    def _encode_ids(self, texts: list[bytes]) -> Sequence[Sequence[int] | np.ndarray]:
        """In one call of the library, without the tokens' places."""

    @abstractmethod
    def word_cuts(self) -> WordCuts | None:
        """Returns where a text can be cut without changing its ids, or None unless that is certain."""

    def encode_ids(self, texts: list[bytes]) -> Ragged:
        """Returns the ids that `encode` gives, in less time."""
        if max(map(len, texts), default=WINDOW_SIZE) >= WINDOW_SIZE:
            encoded = self.encode(texts)
            return Ragged(encoded.ids, encoded.offsets)
        rows = [np.asarray(row, np.int32) for row in self._encode_ids(texts)]
        return Ragged(np.concatenate(rows), offsets_of(list(map(len, rows))))

    def encode(self, texts: list[bytes]) -> Encoded:
        """Returns the tokens of UTF-8 texts. However long they are, the library sees only a little at a time."""
        text_offsets = offsets_of(list(map(len, texts)))
        if text_offsets[-1] <= WINDOW_SIZE:
            return self._encode(texts)
        # These grow in place, where joining arrays would need the memory twice.
        ids, spans, lengths = bytearray(), bytearray(), np.zeros(len(texts), np.int64)
        span_type = np.int32 if text_offsets[-1] < 2**31 else np.int64
        for first, part in self._encode_in_parts(texts, text_offsets):
            ids += part.ids.tobytes()
            spans += (part.spans + text_offsets[first]).astype(span_type).tobytes()
            lengths[first : first + len(part.offsets) - 1] += np.diff(part.offsets)
        return Encoded(
            np.frombuffer(ids, np.int32), np.frombuffer(spans, span_type).reshape(-1, 2), offsets_of(lengths)
        )

    def _encode_in_parts(self, texts: list[bytes], text_offsets: np.ndarray) -> Iterator[tuple[int, Encoded]]:
        """Several short texts or part of a long one, with the number of the first."""
        first = 0
        while first < len(texts):
            after = int(text_offsets.searchsorted(text_offsets[first] + WINDOW_SIZE, "right")) - 1
            if after > first:
                yield first, self._encode(texts[first:after])
            else:
                for rows in self.encode_long(texts[first]):
                    yield first, Encoded(rows[:, 0].astype(np.int32), rows[:, 1:], np.array([0, len(rows)]))
            first = max(after, first + 1)

    def encode_long(self, text: bytes) -> Iterator[np.ndarray]:
        """Yields one text's tokens in parts, each [tokens, 3]: the id, the start and the end."""

        def rows(window: bytes) -> np.ndarray:
            encoded = self._encode([window])
            return np.column_stack([encoded.ids, encoded.spans])

        return encode_in_windows(rows, text)

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def piece(self, token: int) -> str: ...

    @abstractmethod
    def to_huggingface(self) -> tokenizers.Tokenizer:
        """Returns a new, equivalent tokenizer in the form that transformers loads."""

    @abstractmethod
    def with_control_tokens(self) -> "Tokenizer":
        """Returns a copy that encodes a special token's spelling as that token."""

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides its ids."""
        return hashlib.sha256(self.serialized + repr(self.specials.ids).encode()).hexdigest()

    @property
    def end_of_text(self) -> str | None:
        """The spelling of the token that ends a document. BERT's [SEP] is none: it also divides a pair."""
        name = self.piece(self.specials.separator)
        return name if self.specials.eod is not None or name == "</s>" else None

    def normalise(self, text: str) -> str:
        """Returns the text as a vocabulary of whole words would spell it."""
        return text

    @property
    def id_type(self) -> type[np.unsignedinteger]:
        """The type in which token ids are stored."""
        return np.uint16 if self.vocab_size <= 2**16 else np.uint32
