"""What the descriptions of masked encoders share, across families."""

from typing import Any, ClassVar, cast

from pipeline.config.objectives import MaskedObjective
from pipeline.config.schema import Config, Objective
from pipeline.hub.architecture import TOKEN_HEADS, Architecture, TaskHead, Tensor
from pipeline.hub.config_keys import Implied, Key, Number, Only, Whole, Written, activation


class Encoder(Architecture):
    """The base of the architectures that fill in masked tokens."""

    REQUIRES: ClassVar[dict[str, Any]] = {
        "norm_kind": "layer",
        "embedding_norm": True,
        "scale_embeddings": False,
        "attention_bias": True,
        "output_bias": True,
        "task_types": 0,
    }

    def serves(self, objective: Objective) -> bool:
        return objective.is_encoder


class PostNormEncoder(Encoder):
    """The base of the encoders with learned positions, segment embeddings and a norm after each residual sum."""

    REQUIRES = Encoder.REQUIRES | {
        "norm": "post",
        "positions": "learned",
        "gated": False,
        "bias": True,
        "local_window": None,
        "segments": range(2, 256),
    }
    KEYS: ClassVar[dict[str, Key]] = {
        "num_hidden_layers": Whole("model.layers", 12),
        "hidden_size": Whole("model.width", 768),
        "num_attention_heads": Whole("model.heads", 12),
        "intermediate_size": Whole("model.ffn_width", 3072),
        "position_embedding_type": Only("absolute", None),
        "embedding_size": Implied(lambda found: found["model.width"]),
        "hidden_act": activation("gelu"),
        "layer_norm_eps": Number("model.norm_eps", 1e-12),
        "max_position_embeddings": Whole("model.max_positions", 512),
        "type_vocab_size": Whole("model.segments", 2),
        "hidden_dropout_prob": Number("model.dropout", 0.1),
        "attention_probs_dropout_prob": Written("model.attention_dropout"),
    }
    SPARE = (r"\.pooler\.", r"^cls\.seq_relationship\.")


class PairEncoder(PostNormEncoder):
    """The base of those that also have a class for pretraining, which adds a classifier of pairs."""

    OUTPUTS = ("cls.predictions.decoder",)

    def lm_class(self, objective: Objective) -> str:
        if any(head.module == "pair_head" for head in cast(MaskedObjective, objective).LABEL_HEADS):
            return f"{self.CLASS_PREFIX}ForPreTraining"
        return self.LM_CLASS

    def lm_classes(self) -> set[str]:
        return {self.LM_CLASS, f"{self.CLASS_PREFIX}ForPreTraining"}

    def to_theirs(self, name: str, weight: Tensor, config: Config, settings: dict[str, Any]) -> Tensor:
        """Returns the pair's classifier with transformers' labels, in which 0 is the true pair."""
        return weight.flip(0) if "seq_relationship" in name and config.objective.RANDOM_PAIR_LABEL == 0 else weight

    to_ours = to_theirs


def body_weights(root: str) -> dict[str, list[str]]:
    """Returns the names of a `PostNormEncoder`'s weights, without its heads."""
    layer = f"{root}.encoder.layer.{{}}"
    return {
        "encoder.tokens": [f"{root}.embeddings.word_embeddings"],
        "encoder.positions": [f"{root}.embeddings.position_embeddings"],
        "encoder.segments": [f"{root}.embeddings.token_type_embeddings"],
        "encoder.embedding_norm": [f"{root}.embeddings.LayerNorm"],
        "encoder.blocks.{}.qkv": [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")],
        "encoder.blocks.{}.attention_out": [f"{layer}.attention.output.dense"],
        "encoder.blocks.{}.attention_norm": [f"{layer}.attention.output.LayerNorm"],
        "encoder.blocks.{}.ffn_in": [f"{layer}.intermediate.dense"],
        "encoder.blocks.{}.ffn_out": [f"{layer}.output.dense"],
        "encoder.blocks.{}.ffn_norm": [f"{layer}.output.LayerNorm"],
    }


def pair_encoder_weights(root: str) -> dict[str, list[str]]:
    """Returns the names of a `PairEncoder`'s weights, with its heads for pretraining."""
    return body_weights(root) | {
        "head_dense": ["cls.predictions.transform.dense"],
        "head_norm": ["cls.predictions.transform.LayerNorm"],
        "vocabulary_bias": ["cls.predictions.bias"],
        "pair_head.0": [f"{root}.pooler.dense"],
        "pair_head.2": ["cls.seq_relationship"],
    }


def pooler_heads(root: str) -> dict[str, TaskHead]:
    """Returns the task heads of an encoder that reads a whole text through its pooler."""
    pooled = TaskHead({"dense": f"{root}.pooler.dense", "out": "classifier"})
    return TOKEN_HEADS | {"text": pooled, "choice": pooled}
