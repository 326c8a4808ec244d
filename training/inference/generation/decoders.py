"""How each kind of model writes: it reads a prompt once, and then a token at a time, with a key-value cache.

R = hypotheses, V = vocabulary.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.config.objectives import NextTokenObjective, SummaryObjective, UnifiedObjective
from pipeline.config.recurrent import SentenceObjective
from pipeline.errors import InputError
from pipeline.samplers.example import Example
from pipeline.samplers.unified import SEQUENCE_TO_SEQUENCE, SOURCE_SEGMENT, TARGET_SEGMENT
from training.data.batch import Batch
from training.inference.load_model import Trained
from training.layers.state import Cache
from training.models.encoder_decoder import EncoderDecoder
from training.models.transformer_lm import TransformerLM
from training.models.translator import Translator


class Writer(ABC):
    stop: int | None  # The token that ends a text.
    room: int | None  # Most tokens that it can write.

    def __init__(self, trained: Trained, prompt: list[int]) -> None:
        self.model, self.config, self.specials = trained.model, trained.config, trained.tokenizer.specials
        self.device = trained.device
        self.cache = Cache()
        self.position = 0
        # The prompt's tokens on either side of what is written. A source text is on neither.
        self.before: list[int] = []
        self.after: list[int] = []
        self.unread = self._open(prompt)

    @abstractmethod
    def _open(self, prompt: list[int]) -> list[int]:
        """Sets `stop` and `room`, and returns the tokens that come before the first one written."""

    def first_logits(self) -> Tensor:
        """[1, V]."""
        return self._read(torch.tensor([self.unread], device=self.device))

    def next_logits(self, tokens: Tensor, parents: Tensor | None = None) -> Tensor:
        """[R, V], once each hypothesis is the earlier one that `parents` [R] names, with one of `tokens` [R] added."""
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


class CausalWriter(Writer):
    """Continues the prompt. A model of summaries or translations takes it as the source."""

    def _open(self, prompt: list[int]) -> list[int]:
        self.stop = self.specials.separator
        is_summary = isinstance(self.config.objective, SummaryObjective) or self.config.writes_translations
        opening = [self.specials.cls, *prompt, self.specials.sep] if is_summary else prompt or [self.stop]
        opening = prompt if self.config.writes_translations else opening  # Its tokenizer has framed it.
        if isinstance(self.config.objective, SentenceObjective) and not is_summary:
            opening = [self.stop, *prompt]
        self._summary_from = len(opening) if is_summary else None
        self.before = [] if is_summary else prompt
        self._slides = self.config.model.positions == "relative"
        self.room = None if self._slides else self._room_after(len(opening)) + 1
        return opening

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


class ClozeWriter(Writer):
    """UniLM: the prompt is the source, and each token of the target is predicted at a mask put after the last."""

    def _open(self, prompt: list[int]) -> list[int]:
        if self.config.model.relative_segments:
            raise InputError("A `unified` model with model.relative_segments cannot generate.")
        objectives = (phase.objective for phase in self.config.in_phases)
        if not any(one.mode_weights[SEQUENCE_TO_SEQUENCE] for one in objectives if isinstance(one, UnifiedObjective)):
            raise InputError("This model was not trained to write: the last of its objective.mode_weights is 0.")
        self._source_length = len(prompt)
        self.stop, self.room = self.specials.sep, self._room_after(len(prompt) + 1) + 1
        return prompt

    def _logits(self, ids: Tensor) -> Tensor:
        batch = Batch.of_grid(torch.cat([ids, torch.full_like(ids[:, :1], self.specials.mask)], 1), self.position)
        in_target = batch.positions >= self._source_length
        segments = torch.where(in_target, TARGET_SEGMENT, SOURCE_SEGMENT)
        logits = self.model.logits(
            replace(batch, segment_ids=segments, levels=batch.positions * in_target), cache=self.cache
        )
        self.cache.keep(tokens=slice(-1))
        return logits


class DecoderWriter(Writer):
    """MASS: fills the prompt's run of masks, or else writes a whole sentence from the prompt."""

    def _open(self, prompt: list[int]) -> list[int]:
        self._room_after(len(prompt))
        masks = np.flatnonzero(np.array(prompt) == self.specials.mask)
        if len(masks) and masks[-1] - masks[0] >= len(masks):
            raise InputError("This model fills one fragment. Put all of the prompt's masks side by side.")
        assert isinstance(self.model, EncoderDecoder)
        example = Example.of(np.array(prompt), np.arange(0), self.specials.mask)
        self._source = self.model.encode(Batch.of([example]).to(self.device))
        self.stop, self.room = self.specials.sep, self.config.context - 1
        if len(masks):
            self.before, self.after = prompt[1 : masks[0]], prompt[masks[-1] + 1 : -1]
            self.position, self.stop, self.room = len(self.before), None, len(masks)
        return [prompt[self.position]]

    def _logits(self, ids: Tensor) -> Tensor:
        assert isinstance(self.model, EncoderDecoder)
        return self.model.token_logits(self.model.decode(Batch.of_grid(ids, self.position), self._source, self.cache))


class TranslationWriter(Writer):
    def _open(self, prompt: list[int]) -> list[int]:
        assert isinstance(self.model, Translator)
        ids = torch.tensor([prompt], device=self.device)
        self._source = self.model.encode(ids, ids.new_tensor([len(prompt)]))
        self.stop, self.room = self.specials.sep, None
        return [self.specials.cls]

    def _logits(self, ids: Tensor) -> Tensor:
        assert isinstance(self.model, Translator)
        return self.model.token_logits(self.model.decoder(ids, self._source, self.cache)[:, -1])


def start_writing(trained: Trained, text: str | list[int]) -> Writer:
    """From a prompt, or its ids as the tokenizer frames them."""
    objective, prompt = trained.config.objective, trained.read_prompt(text).ids if isinstance(text, str) else text
    if isinstance(trained.model, EncoderDecoder):
        return DecoderWriter(trained, prompt)
    if isinstance(trained.model, Translator):
        return TranslationWriter(trained, prompt)
    if isinstance(objective, UnifiedObjective):
        return ClozeWriter(trained, prompt)
    if isinstance(objective, NextTokenObjective):
        return CausalWriter(trained, prompt)
    other = "fill-mask" if trained.config.model.kind == "transformer" else "embed"
    raise InputError(f"A `{trained.config.recipe}` model does not write from left to right. Use `maskwright {other}`.")
