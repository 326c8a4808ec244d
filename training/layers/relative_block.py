"""Transformer-XL's attention, with XLNet's relative segments and query stream.

T = tokens, M = targets, R = rows, Q = queries and K = keys in a row, P = distances, A = heads, D = head width.
"""

import torch
from torch import Tensor, nn

from pipeline.config.model import TransformerConfig
from training.layers.attention import attend
from training.layers.block import Block, Context, projection
from training.layers.distances import Stream


class RelativeBlock(Block):
    """Its states are [T, H], or [T + M, H] where a query stream follows the content stream."""

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.query, self.key_value = projection(config), projection(config, 2)
        self.distance = nn.Linear(config.width, config.width, bias=False)
        # Flat, as biases are, so that they do not decay.
        self.content_bias = nn.Parameter(torch.zeros(config.width))
        self.distance_bias = nn.Parameter(torch.zeros(config.width))
        if config.relative_segments:
            self.segment_bias = nn.Parameter(torch.zeros(config.width))
            self.segment_keys = nn.Parameter(torch.zeros(2, config.width))  # the same segment, and another

    def _attend(self, states: Tensor, context: Context, content_too: bool = True) -> Tensor:
        distances, grid, tokens = context.distances, context.visibility.grid, len(context.visibility.batch.input_ids)
        assert distances is not None
        content = grid.pad(states[:tokens])
        key, value = self._by_heads(
            self.key_value(context.memory.exchange(self.layer, content) if context.memory else content)
        )
        if context.cache:
            key, value = context.cache.extend(self, key, value)
        by_distance = distances.by_row(*self._by_heads(self.distance(distances.table) * self.config.head_width**-0.5))
        (query,) = self._by_heads(self.query(states if content_too else states[tokens:]))
        streams = [(query[:tokens], distances.of_content(self.reach, query.dtype))] if content_too else []
        if context.has_query_stream:
            streams.append((query[tokens:] if content_too else query, distances.of_targets(query.dtype)))
        mixed = [self._mix(part, key, value, by_distance, stream) for part, stream in streams]
        return torch.cat(mixed).flatten(1)

    def _attend_wanted(self, states: Tensor, context: Context, wanted: Tensor | None) -> Tensor:
        if wanted is not None and context.has_query_stream:
            return self._attend(states, context, content_too=False)
        return super()._attend_wanted(states, context, wanted)

    def _mix(self, query: Tensor, key: Tensor, value: Tensor, by_distance: Tensor, stream: Stream) -> Tensor:
        """`query` is [n, A, D], `key` and `value` [R, K, A, D], and `by_distance` [R or 1, A, P, D]."""
        grid, (_, heads, width) = stream.pattern.queries, query.shape

        def biased(bias: Tensor) -> Tensor:
            return query + bias.view(heads, width).to(query.dtype)

        bias = stream.score(grid.pad(biased(self.distance_bias)), by_distance)
        if stream.other_segment is not None:
            # A softmax feels only the difference between the two scores.
            gap = (self.segment_keys[1] - self.segment_keys[0]).view(heads, width) * width**-0.5
            penalty = grid.pad((biased(self.segment_bias) * gap.to(query.dtype)).sum(-1).to(bias.dtype))
            bias = bias + penalty.transpose(1, 2)[..., None] * stream.other_segment
        return attend(biased(self.content_bias), key, value, stream.pattern, self._attention_dropout, bias)
