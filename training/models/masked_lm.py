"""A Transformer that predicts masked tokens, and by choice whether a pair is random. M = targets, R = rows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.model import TransformerConfig
from training.data.batch import Batch
from training.layers.block import ACTIVATIONS, layer_norm
from training.layers.cross_entropy import vocabulary_loss
from training.models.base import Model
from training.models.transformer import Transformer, initialise


class MaskedLM(Model):
    def __init__(self, config: TransformerConfig, vocab_size: int, seq_len: int, pairs: bool) -> None:
        super().__init__()
        self.encoder = Transformer(config, vocab_size, seq_len)
        self.head_dense = nn.Linear(config.width, config.width, config.bias)
        self.head_norm = layer_norm(config)
        self.vocabulary_bias = nn.Parameter(torch.zeros(vocab_size))
        self.pair_head = (
            nn.Sequential(nn.Linear(config.width, config.width), nn.Tanh(), nn.Linear(config.width, 2))
            if pairs
            else None
        )
        initialise(self, config)

    def counts(self, batch: Batch) -> dict[str, int]:
        pairs = {} if self.pair_head is None else {"nsp_loss": len(batch.labels["pair_label"])}
        return {"mlm_loss": len(batch.target_ids), **pairs}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        target_states, pair_logits = self._encode(batch)
        losses = {
            "mlm_loss": vocabulary_loss(
                target_states, self.encoder.tokens.weight, self.vocabulary_bias, batch.target_ids
            )
        }
        if pair_logits is not None:
            losses["nsp_loss"] = F.cross_entropy(pair_logits.float(), batch.labels["pair_label"], reduction="sum")
        return losses

    def logits(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """[M, V] for the targets, and [R, 2] for the pairs."""
        target_states, pair_logits = self._encode(batch)
        return F.linear(target_states, self.encoder.tokens.weight, self.vocabulary_bias), pair_logits

    def _encode(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        targets = batch.target_indices
        states = self.encoder(
            batch, targets if self.pair_head is None else torch.cat([targets, batch.row_offsets[:-1]])
        )
        activate = ACTIVATIONS[self.encoder.config.activation]
        target_states = self.head_norm(activate(self.head_dense(states[: len(targets)])))
        return target_states, None if self.pair_head is None else self.pair_head(states[len(targets) :])
