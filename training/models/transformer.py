"""The one Transformer: BERT's or ModernBERT's by its settings. T = tokens, H = width."""

from torch import Tensor, nn

from pipeline.config.model import TransformerConfig
from training.data.batch import Batch
from training.layers.attention import Visibility
from training.layers.block import Block, layer_norm
from training.layers.dropout import dropout
from training.layers.rotary import Rotation


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, vocab_size: int, seq_len: int) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(vocab_size, config.width)
        self.positions = nn.Embedding(seq_len, config.width) if config.positions == "learned" else None
        self.segments = nn.Embedding(config.segments, config.width) if config.segments else None
        self.embedding_norm = layer_norm(config)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.final_norm = layer_norm(config) if config.norm == "pre" else nn.Identity()

    def forward(self, batch: Batch, wanted: Tensor | None = None) -> Tensor:
        """Final states [T, H], or only those of the tokens `wanted`."""
        config = self.config
        states = self.tokens(batch.input_ids)
        if self.positions is not None:
            states = states + self.positions(batch.positions)
        if self.segments is not None:
            states = states + self.segments(batch.segment_ids)
        states = dropout(self.embedding_norm(states), config.dropout, self.training)
        visibility = Visibility(batch)
        bases = [config.rotary_base_of(config.is_local(layer)) for layer in range(config.layers)]
        rotations = {
            base: Rotation(batch.positions, config.head_width, base)
            for base in set(bases)
            if config.positions == "rotary"
        }
        for block, base in zip(self.blocks, bases, strict=True):
            states = block(states, visibility, rotations.get(base), wanted if block is self.blocks[-1] else None)
        return self.final_norm(states)


def initialise(model: nn.Module, config: TransformerConfig) -> None:
    """Normal weights cut at two deviations, and zero biases."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            joins_residual = config.norm == "pre" and name.endswith("_out")
            std = config.init_std / (2 * config.layers) ** 0.5 if joins_residual else config.init_std
            nn.init.trunc_normal_(module.weight, std=std, a=-2 * std, b=2 * std)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
