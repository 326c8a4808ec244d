"""What every Transformer method shares: it predicts tokens through its own embeddings. M = targets, H = width."""

from abc import abstractmethod
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.schema import Config
from training.data.batch import Batch
from training.layers.cross_entropy import Score, vocabulary_loss
from training.layers.state import Cache, Carried, Memory
from training.models.base import Model
from training.models.transformer import Transformer


class LanguageModel(Model):
    TERM: ClassVar[str]  # the name of the loss on tokens
    CAUSAL: ClassVar[bool] = False

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__()
        self.encoder = Transformer(config.model, config.context, vocab_size, self.CAUSAL)
        self.vocabulary_bias = nn.Parameter(torch.zeros(vocab_size)) if config.model.output_bias else None
        self.memory_size = config.model.memory  # Evaluation may raise it.
        self.advance = config.data.seq_len  # tokens from one segment of a stream to the next

    @abstractmethod
    def predict(self, batch: Batch, memory: Memory | None, cache: Cache | None) -> Tensor:
        """[M, H]: the state from which each target is predicted."""

    def states(self, batch: Batch, wanted: Tensor | None = None, layers: list[Tensor] | None = None) -> Tensor:
        """The encoder's final states [T, H], or those of the tokens `wanted`. `layers` is as for the encoder."""
        return self.encoder(batch, wanted, layers=layers)

    def layer_states(self, batch: Batch) -> list[Tensor]:
        """[T, H] each: the embeddings, and then each block's output, as transformers' `hidden_states`."""
        layers: list[Tensor] = []
        last = self.states(batch, layers=layers)
        return [*layers, last]

    def counts(self, batch: Batch) -> dict[str, int]:
        return {self.TERM: len(batch.target_ids)}

    def forward(self, batch: Batch, carried: Carried | None = None) -> dict[str, Score]:
        return {self.TERM: self.score_targets(self.predict(batch, self._memory(batch, carried), None), batch)}

    def score_targets(self, states: Tensor, batch: Batch) -> Score:
        score = self.token_loss(states, batch.target_ids)
        if batch.shown is None:
            return score
        return score._replace(guesses=self.token_logits(states[batch.shown]).argmax(1))

    def logits(self, batch: Batch, carried: Carried | None = None, cache: Cache | None = None) -> Tensor:
        """[M, V]."""
        return self.token_logits(self.predict(batch, self._memory(batch, carried), cache))

    def token_loss(self, states: Tensor, targets: Tensor) -> Score:
        return vocabulary_loss(states, self.embeddings, self.vocabulary_bias, targets)

    def token_logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.embeddings, self.vocabulary_bias)

    @property
    def embeddings(self) -> Tensor:
        return self.encoder.tokens.weight

    def _memory(self, batch: Batch, carried: Carried | None) -> Memory | None:
        return (
            Memory(carried, batch.continues, self.memory_size, self.advance) if carried and self.memory_size else None
        )
