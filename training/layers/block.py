"""A Transformer block over unpadded tokens. T = tokens, H = width."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.model import TransformerConfig
from training.layers.attention import Visibility, attend
from training.layers.dropout import dropout
from training.layers.rotary import Rotation

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def layer_norm(config: TransformerConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.reach = (config.local_window or 0) // 2 if config.is_local(layer) else None
        width, inner = config.width, config.inner_width
        self.qkv = nn.Linear(width, 3 * width, config.bias)
        self.attention_out = nn.Linear(width, width, config.bias)
        # The embeddings have just been normalised, so a first pre-norm would repeat that.
        self.attention_norm = nn.Identity() if config.norm == "pre" and layer == 0 else layer_norm(config)
        self.ffn_in = nn.Linear(width, 2 * inner if config.gated else inner, config.bias)
        self.ffn_out = nn.Linear(inner, width, config.bias)
        self.ffn_norm = layer_norm(config)

    def forward(self, states: Tensor, visibility: Visibility, rotate: Rotation | None, wanted: Tensor | None) -> Tensor:
        """[T, H] to [T, H], or to the rows `wanted`: after attention, the others need no more work."""
        pre_norm = self.config.norm == "pre"
        mixed = self._attend(self.attention_norm(states) if pre_norm else states, visibility, rotate)
        if wanted is not None:
            states, mixed = states.index_select(0, wanted), mixed.index_select(0, wanted)
        states = states + dropout(self.attention_out(mixed), self.config.dropout, self.training)
        if pre_norm:
            return states + self._feed_forward(self.ffn_norm(states))
        states = self.attention_norm(states)
        return self.ffn_norm(states + self._feed_forward(states))

    def _attend(self, states: Tensor, visibility: Visibility, rotate: Rotation | None) -> Tensor:
        query, key, value = self.qkv(states).unflatten(1, (3, self.config.heads, -1)).unbind(1)
        if rotate:
            query, key = rotate(query), rotate(key)
        rate = self.config.attention_dropout if self.training else 0.0
        return attend(query, key, value, visibility, self.reach, rate).flatten(1)

    def _feed_forward(self, states: Tensor) -> Tensor:
        inner, activate = self.ffn_in(states), ACTIVATIONS[self.config.activation]
        if self.config.gated:
            inner, gate = inner.chunk(2, -1)
            inner = activate(inner) * gate
        else:
            inner = activate(inner)
        return dropout(self.ffn_out(inner), self.config.dropout, self.training)
