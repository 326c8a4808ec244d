"""The tokens that a text embedding model reads of a text: the same that sentence-transformers gives its export."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from pipeline.config.schema import Config
from pipeline.sampling.example import Example
from pipeline.tasks.framing import framing_of
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.checkpoint import with_lowercasing


class TextFramer:
    """Makes examples of texts by `config.embedding`: a prefix and a text, truncated, within the special tokens."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._settings, self._framing = config.embedding, framing_of(config)
        self._tokenizer = _as_exported(tokenizer, config.embedding.lowercase)
        self._max_length = config.embedding.max_length or config.context

    def examples(self, texts: list[bytes], prefix: str = "") -> list[Example]:
        """Returns an example of one sequence for each text, with its first token as the only target.

        The prefix and the text are tokenised as one string.
        """
        ids = self._tokenizer.encode_ids([prefix.encode() + text for text in texts])
        framed = (self._framed(ids[row]) for row in range(len(texts)))
        first = np.zeros(1, np.int64)
        return [replace(Example.of(one, first), segment_ids=self._framing.segments_of_text(len(one))) for one in framed]

    def skipped(self, prefix: str) -> int:
        """Returns how many tokens the pooling leaves out at the start of each example with this prefix."""
        if self._settings.include_prompt or not prefix:
            return 0
        alone = self.examples([b""], prefix)[0].tokens
        return len(alone) - (int(alone[-1]) in (*self._tokenizer.control_ids, self._tokenizer.specials.unk))

    def _framed(self, ids: np.ndarray) -> np.ndarray:
        before, after = self._framing.around_text(self._tokenizer.specials, is_empty=not len(ids))
        return np.concatenate([before, ids[: self._max_length - len(before + after)], after]).astype(np.int64)


@lru_cache(maxsize=1)
def _as_exported(tokenizer: Tokenizer, lowercase: bool) -> Tokenizer:
    """It reads a special token's spelling as that token, on which prompts and models such as SPECTER rely."""
    return (with_lowercasing(tokenizer) if lowercase else tokenizer).with_control_tokens()
