"""A transformers class that our Transformer can be, and what it calls our settings and weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.config.schema import Config
from pipeline.tokenizer.base import Tokenizer

ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu", "silu": "silu"}
# An imported RoBERTa's rows for the positions before its first. No text reads them, but its export gives them back.
UNREAD_POSITIONS = "unread_positions"

# Takes one of their names, the tensor, and their settings.
Reshape = Callable[[str, Tensor, dict[str, Any]], Tensor]


def _as_it_is(name: str, weight: Tensor, settings: dict[str, Any]) -> Tensor:
    return weight


@dataclass(frozen=True)
class Architecture:
    name: str
    objective: type
    requires: Mapping[str, Any]  # for some `model.` keys, the value, or a tuple or range of values
    # From the name of our module or parameter, with its layer as {}, to theirs. A fused matrix becomes several.
    names: Mapping[str, Sequence[str]]
    settings: Callable[[Config, Tokenizer], dict[str, Any]]
    to_theirs: Reshape = _as_it_is
    to_ours: Reshape = _as_it_is

    def mismatches(self, config: Config) -> list[str]:
        accepted = {
            key: value if isinstance(value, tuple | range) else (value,) for key, value in self.requires.items()
        }
        return [
            f"model.{key}={values[0]}"
            for key, values in accepted.items()
            if getattr(config.transformer, key) not in values
        ]

    def names_for(self, ours: str) -> list[str]:
        """Their names for one of our parameters; none if they have no place for it."""
        layer = re.search(r"(?<=blocks\.)\d+", ours)
        pattern = ours.replace(layer[0], "{}") if layer else ours
        module, _, kind = pattern.rpartition(".")
        patterns = self.names.get(pattern) or [f"{theirs}.{kind}" for theirs in self.names.get(module, ())]
        return [theirs.format(layer and layer[0]) for theirs in patterns]

    def convert(self, weights: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
        converted = {}
        for ours, weight in weights.items():
            names = [] if ours == UNREAD_POSITIONS else self.names_for(ours)
            for name, part in zip(names, weight.chunk(len(names) or 1), strict=False):
                converted[name] = self.to_theirs(name, part, settings).clone(memory_format=torch.contiguous_format)
        if (unread := weights.get(UNREAD_POSITIONS)) is not None:
            converted[self.names_for(UNREAD_POSITIONS)[0]][: len(unread)] = unread
        return converted

    def restore(self, ours: str, weights: dict[str, Tensor], settings: dict[str, Any]) -> Tensor:
        return torch.cat([self.to_ours(name, weights[name], settings) for name in self.names_for(ours)])


def shared_settings(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "vocab_size": tokenizer.vocab_size,
        "initializer_range": config.transformer.init_std,
        "pad_token_id": tokenizer.specials.pad,
        "tie_word_embeddings": True,
        "dtype": "float32",
    }
