"""A block in which tokens and their linked entities inform each other.

T = tokens, H = their width, L = entity slots, E = their width, F = the feed-forward width.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from pipeline.config.model import TransformerConfig
from training.data.batch import Batch
from training.layers.attention import attend
from training.layers.block import ACTIVATIONS, Context, PlainBlock
from training.layers.dropout import dropout
from training.layers.visibility import Visibility


@dataclass(frozen=True)
class Slots:
    """Some tokens of each sequence, its first among them, as shorter sequences of their own."""

    tokens: Tensor  # [L] into T
    is_first: Tensor  # [L]
    visibility: Visibility

    @classmethod
    def at(cls, positions: Tensor, batch: Batch) -> Self:
        """`positions` [L] count within each sequence. No shape depends on their values, so a GPU need not wait."""
        is_first, count = positions == 0, len(batch.sequence_offsets) - 1
        sequences = is_first.cumsum(0) - 1
        offsets = torch.searchsorted(sequences, torch.arange(count + 1, device=positions.device))
        longest = min(batch.longest_row, len(positions) - count + 1)
        own = replace(
            batch, input_ids=positions, row_offsets=offsets, sequence_offsets=offsets.int(), longest_row=longest
        )
        return cls(batch.sequence_offsets[sequences] + positions, is_first, Visibility(own))


class EntityLayer(nn.Module):
    """The weights that a fusion block has beyond a plain one. Calling it is the attention among entities."""

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, width = config, config.entity_shape[0]
        # The first slot has no entity. A zero vector there would meet a norm of nothing, whose gradient is 1/√ε.
        self.start = nn.Parameter(torch.empty(1, width)) if layer == config.layers - config.fusion_layers else None
        self.qkv, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, config.norm_eps)
        self.ffn_in = nn.Linear(width, config.inner_width * (2 if config.gated else 1), bias=False)
        if layer < config.layers - 1:  # Nothing reads the entities' last states.
            self.ffn_out, self.ffn_norm = nn.Linear(config.inner_width, width), nn.LayerNorm(width, config.norm_eps)

    def forward(self, entities: Tensor, slots: Slots) -> Tensor:
        """[L, E] to [L, E]."""
        if self.start is not None:
            entities = torch.where(slots.is_first[:, None], self.start, entities)
        query, key, value = self.qkv(entities).unflatten(1, (3, self.config.entity_shape[1], -1)).unbind(1)
        rate = self.config.attention_dropout if self.training else 0.0
        mixed = attend(query, key, value, slots.visibility.of_tokens(None), rate).flatten(1)
        return self._join(self.attention_norm, entities, self.attention_out(mixed))

    def take_back(self, entities: Tensor, fused: Tensor) -> Tensor:
        """`fused` is [L, F]."""
        return self._join(self.ffn_norm, entities, self.ffn_out(fused))

    def _join(self, norm: nn.Module, entities: Tensor, branch: Tensor) -> Tensor:
        return norm(entities + dropout(branch, self.config.dropout, self.training))


class FusionBlock(PlainBlock):
    """At a token with no slot it is a plain block, under the same names, so it can start from BERT's."""

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.entities = EntityLayer(config, layer)

    def forward(  # type: ignore[override]
        self, states: Tensor, entities: Tensor, slots: Slots, context: Context, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """[T, H] and [L, E] to the same. The last block may give only the rows `wanted`."""
        mixed = self._attend_wanted(self._enter(self.attention_norm, states), context, wanted)
        entities = self.entities(entities, slots)
        if wanted is None:
            states = self._join(self.attention_norm, states, self.attention_out(mixed))
            inner = self.ffn_in(self._enter(self.ffn_norm, states))
            inner = inner.index_add(0, slots.tokens, self.entities.ffn_in(entities))
        else:
            by_token = entities.new_zeros(len(states), entities.shape[1]).index_copy(0, slots.tokens, entities)
            states = self._join(self.attention_norm, states.index_select(0, wanted), self.attention_out(mixed))
            inner = self.ffn_in(self._enter(self.ffn_norm, states))
            inner = inner + self.entities.ffn_in(by_token.index_select(0, wanted))
        fused = self._activate(inner)
        if self.layer < self.config.layers - 1:
            entities = self.entities.take_back(entities, fused.index_select(0, slots.tokens))
        return self._join(self.ffn_norm, states, self.ffn_out(fused)), entities

    def _activate(self, inner: Tensor) -> Tensor:
        activate = ACTIVATIONS[self.config.activation]
        if not self.config.gated:
            return activate(inner)
        inner, gate = inner.chunk(2, -1)
        return activate(inner) * gate
