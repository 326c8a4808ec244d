"""A model whose method says how a whole text becomes one vector. R = texts, D = that vector's width."""

from abc import ABC, abstractmethod

from torch import Tensor

from pipeline.tokenizer.base import Tokenizer


class TextEncoder(ABC):
    @property
    @abstractmethod
    def vector_width(self) -> int: ...

    def knows(self, word: bytes, tokenizer: Tokenizer) -> bool:
        """Whether it can tell the word from others."""
        ids = tokenizer.encode([word]).ids.tolist()
        return bool(ids) and tokenizer.specials.unk not in ids

    @abstractmethod
    def text_vectors(self, texts: list[bytes], tokenizer: Tokenizer) -> Tensor:
        """[R, D], finite for any text, even an empty one. A text's vector does not depend on the others."""
