"""The transformers classes that our Transformer can be, and what they call its settings and weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.tokenizer.base import Tokenizer

_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu"}


@dataclass(frozen=True)
class Architecture:
    name: str
    requires: dict[str, Any]  # values of `model.` keys
    # From our module's name, with its layer as {}, to theirs. A fused matrix becomes several.
    modules: dict[str, tuple[str, ...]]
    settings: Callable[[Config, Tokenizer], dict[str, Any]]

    def names_for(self, ours: str) -> list[str]:
        """Their names for one of our parameters; none if they have no place for it."""
        if ours == "vocabulary_bias":
            return list(self.modules[ours])
        module, _, kind = ours.rpartition(".")
        layer = re.search(r"(?<=blocks\.)\d+", module)
        pattern = module.replace(layer[0], "{}") if layer else module
        return [f"{theirs.format(layer and layer[0])}.{kind}" for theirs in self.modules[pattern]]

    def convert(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        converted: dict[str, Tensor] = {}
        for ours, weight in weights.items():
            if names := self.names_for(ours):
                converted |= {name: part.clone() for name, part in zip(names, weight.chunk(len(names)), strict=True)}
        return converted

    def restore(self, ours: str, weights: dict[str, Tensor]) -> Tensor:
        return torch.cat([weights[name] for name in self.names_for(ours)])


def _shared_settings(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    model = config.model
    return {
        "vocab_size": tokenizer.vocab_size,
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "intermediate_size": model.inner_width,
        "max_position_embeddings": config.data.seq_len,
        "initializer_range": model.init_std,
        "pad_token_id": tokenizer.specials.pad,
        "tie_word_embeddings": True,
        "dtype": "float32",
    }


def _bert_settings(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    model = config.model
    return _shared_settings(config, tokenizer) | {
        "architectures": ["BertForPreTraining" if config.objective.kind == "mlm_nsp" else "BertForMaskedLM"],
        "model_type": "bert",
        "hidden_act": _ACTIVATIONS[model.activation],
        "hidden_dropout_prob": model.dropout,
        "attention_probs_dropout_prob": model.attention_dropout,
        "layer_norm_eps": model.norm_eps,
        "type_vocab_size": model.segments,
    }


def _modernbert_settings(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    model, specials = config.model, tokenizer.specials
    return _shared_settings(config, tokenizer) | {
        "architectures": ["ModernBertForMaskedLM"],
        "model_type": "modernbert",
        **dict.fromkeys(["hidden_activation", "classifier_activation"], _ACTIVATIONS[model.activation]),
        **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], model.bias),
        **dict.fromkeys(["embedding_dropout", "mlp_dropout"], model.dropout),
        **dict.fromkeys(["cls_token_id", "bos_token_id"], specials.cls),
        **dict.fromkeys(["sep_token_id", "eos_token_id"], specials.sep),
        "attention_dropout": model.attention_dropout,
        "decoder_bias": True,
        "norm_eps": model.norm_eps,
        # The spelling that both transformers 4 and 5 read.
        "local_attention": model.local_window or 2 * config.data.seq_len,
        "global_attn_every_n_layers": model.global_period,
        "global_rope_theta": model.rotary_base_of(local=False),
        "local_rope_theta": model.rotary_base_of(local=True),
    }


_BERT = Architecture(
    "BERT",
    {"norm": "post", "positions": "learned", "gated": False, "bias": True, "local_window": None, "segments": 2},
    {
        "encoder.tokens": ("bert.embeddings.word_embeddings",),
        "encoder.positions": ("bert.embeddings.position_embeddings",),
        "encoder.segments": ("bert.embeddings.token_type_embeddings",),
        "encoder.embedding_norm": ("bert.embeddings.LayerNorm",),
        "encoder.blocks.{}.qkv": tuple(
            f"bert.encoder.layer.{{}}.attention.self.{part}" for part in ("query", "key", "value")
        ),
        "encoder.blocks.{}.attention_out": ("bert.encoder.layer.{}.attention.output.dense",),
        "encoder.blocks.{}.attention_norm": ("bert.encoder.layer.{}.attention.output.LayerNorm",),
        "encoder.blocks.{}.ffn_in": ("bert.encoder.layer.{}.intermediate.dense",),
        "encoder.blocks.{}.ffn_out": ("bert.encoder.layer.{}.output.dense",),
        "encoder.blocks.{}.ffn_norm": ("bert.encoder.layer.{}.output.LayerNorm",),
        "head_dense": ("cls.predictions.transform.dense",),
        "head_norm": ("cls.predictions.transform.LayerNorm",),
        "vocabulary_bias": ("cls.predictions.bias",),
        "pair_head.0": ("bert.pooler.dense",),
        "pair_head.2": ("cls.seq_relationship",),
    },
    _bert_settings,
)

_MODERNBERT = Architecture(
    "ModernBERT",
    {"norm": "pre", "positions": "rotary", "gated": True, "segments": 0},
    {
        "encoder.tokens": ("model.embeddings.tok_embeddings",),
        "encoder.embedding_norm": ("model.embeddings.norm",),
        "encoder.blocks.{}.qkv": ("model.layers.{}.attn.Wqkv",),
        "encoder.blocks.{}.attention_out": ("model.layers.{}.attn.Wo",),
        "encoder.blocks.{}.attention_norm": ("model.layers.{}.attn_norm",),
        "encoder.blocks.{}.ffn_in": ("model.layers.{}.mlp.Wi",),
        "encoder.blocks.{}.ffn_out": ("model.layers.{}.mlp.Wo",),
        "encoder.blocks.{}.ffn_norm": ("model.layers.{}.mlp_norm",),
        "encoder.final_norm": ("model.final_norm",),
        "head_dense": ("head.dense",),
        "head_norm": ("head.norm",),
        "vocabulary_bias": ("decoder.bias",),
        "pair_head.0": (),
        "pair_head.2": (),
    },
    _modernbert_settings,
)


def architecture_of(config: Config) -> Architecture:
    def mismatches(architecture: Architecture) -> list[str]:
        required = architecture.requires.items()
        return [f"model.{key}={value}" for key, value in required if getattr(config.model, key) != value]

    nearest = min((_BERT, _MODERNBERT), key=lambda architecture: len(mismatches(architecture)))
    if needed := mismatches(nearest):
        raise InputError(
            f"No transformers class fits this model, so it cannot be exported: "
            f"{nearest.name} needs {', '.join(needed)}. The run folder itself works as a MODEL."
        )
    return nearest
