"""Decoding: a model reads a prompt once, and then a token at a time, with a key-value cache.

R = hypotheses, V = vocabulary.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import dropwhile
from pkgutil import resolve_name
from typing import cast

import torch
from torch import Tensor

from pipeline.errors import InputError
from pipeline.tasks.framing import CausalFraming, framing_of
from training.data.batch import Batch
from training.inference.load_model import Trained
from training.layers.state import Cache
from training.models.transformer_lm import TransformerLM


class Decoder(ABC):
    """The state of one prompt's generation, which gives the logits of each next token."""

    stops: list[int]  # The tokens that end a text.
    room: int | None  # Most tokens that it can write.

    def __init__(self, trained: Trained, prompt: list[int]) -> None:
        self.model, self.config, self.specials = trained.model, trained.config, trained.tokenizer.specials
        self.device, self.stops = trained.device, trained.stop_tokens
        self.cache = Cache()
        self.position = 0
        # The prompt's tokens on either side of what is written. A source text is on neither.
        self.before: list[int] = []
        self.after: list[int] = []
        self.unread = self._open(prompt)

    @abstractmethod
    def _open(self, prompt: list[int]) -> list[int]:
        """Sets `room`, and `stops` if it has its own. Returns the tokens that come before the first one written."""

    def first_logits(self) -> Tensor:
        """Reads the prompt, and returns the logits of the first token to generate, [1, V]."""
        return self._read(torch.tensor([self.unread], device=self.device))

    def next_logits(self, tokens: Tensor, parents: Tensor | None = None) -> Tensor:
        """Returns the next token's logits, [R, V].

        Each hypothesis is the earlier one that `parents` [R] names, with one of `tokens` [R] added.
        """
        if parents is not None:
            self.cache.keep(rows=parents)
        return self._read(tokens[:, None])

    def _read(self, ids: Tensor) -> Tensor:
        logits = self._logits(ids)
        self.position += ids.shape[1]
        return logits

    @abstractmethod
    def _logits(self, ids: Tensor) -> Tensor:
        """[R, V] after `ids` [R, new tokens], which start at `position`."""

    def _room_after(self, length: int) -> int:
        if length > self.config.context:
            raise InputError(f"The prompt takes {length} tokens, and the model has {self.config.context}. Shorten it.")
        return self.config.context - length


class CausalDecoder(Decoder):
    """Continues the prompt. A model that is fine-tuned with task=seq2seq takes it as the source."""

    def _open(self, prompt: list[int]) -> list[int]:
        if self.config.objective.READS_BOS and not self.config.writes_translations:
            # The tokenizer has put it there, and a chat's prompt spells it too.
            prompt = list(dropwhile(lambda token: token == self.specials.bos, prompt))
        source, framing = self._source(prompt), cast(CausalFraming, framing_of(self.config))
        opening = source or [*framing.before_prompt(self.specials, is_empty=not prompt), *prompt]
        self._summary_from = len(source) or None
        self.before = [] if source else prompt
        self._slides = self.config.model.positions == "relative"
        self.room = None if self._slides else self._room_after(len(opening)) + 1
        return opening

    def _source(self, prompt: list[int]) -> list[int]:
        """The framed source text, or nothing if the prompt is to be continued. A translator's tokenizer frames it."""
        return prompt if self.config.writes_translations else []

    def first_logits(self) -> Tensor:
        size = self.config.context if self._slides else len(self.unread)
        for segment in torch.tensor([self.unread], device=self.device).split(size, 1):
            logits = self._read(segment)
        return logits

    def _logits(self, ids: Tensor) -> Tensor:
        if self._slides:  # No key lies further back than any did in training.
            assert isinstance(self.model, TransformerLM)
            cached, farthest = self.cache.length(self.model.encoder.blocks[0]), self.model.encoder.farthest
            self.cache.keep(tokens=slice(max(0, cached + ids.shape[1] - 1 - farthest), None))
        batch = Batch.of_grid(ids, self.position)
        if self._summary_from is not None:
            batch = replace(batch, segment_ids=(batch.positions >= self._summary_from).long())
        return self.model.logits(batch, cache=self.cache)


def start_decoding(trained: Trained, text: str | list[int]) -> Decoder:
    """Returns the method's decoder for a prompt, or for its ids as the tokenizer frames them."""
    config, prompt = trained.config, trained.read_prompt(text).ids if isinstance(text, str) else text
    if config.method.decoder:
        return resolve_name(config.method.decoder)(trained, prompt)
    if config.objective.IS_CAUSAL:
        return CausalDecoder(trained, prompt)
    other = "fill-mask" if config.objective.FILLS_MASKS else "embed"
    raise InputError(f"A `{trained.config.recipe}` model does not write from left to right. Use `maskwright {other}`.")
