"""GPT and GPT-2 in transformers, and what all decoders share."""

from typing import Any, ClassVar

from pipeline.config.schema import Config, Objective
from pipeline.hub.architecture import TOKEN_HEADS, Architecture, TaskHead, Tensor
from pipeline.hub.config_keys import (
    Choice,
    Key,
    Number,
    Only,
    TokenId,
    Whole,
    Written,
    activation,
)
from pipeline.hub.their_config import TheirConfig

SCORE = TaskHead({"out": "score"})
_SUMMARY: dict[str, Any] = {"summary_type": "cls_index", "summary_activation": None}
_SUMMARY |= dict.fromkeys(["summary_use_proj", "summary_proj_to_labels"], True)
_CHOICE = TaskHead({"out": "multiple_choice_head.summary"}, settings=_SUMMARY)


class Decoder(Architecture):
    """The base of the architectures that predict the next token."""

    REQUIRES: ClassVar[dict[str, Any]] = {
        "embedding_norm": False,
        "scale_embeddings": False,
        "segments": 0,
        "output_bias": False,
        "adaptive_cutoffs": [],
        **dict.fromkeys(["local_window", "block_size", "compression"]),
    }
    KEYS: ClassVar[dict[str, Key]] = {"bos_token_id": TokenId("opening"), "eos_token_id": TokenId("separator")}
    OUTPUTS = ("lm_head", "lm_head.decoder")  # The second is from the first versions.
    IDLE = (*Architecture.IDLE, r"\.attn\.(masked_)?bias$")

    def serves(self, objective: Objective) -> bool:
        return objective.is_decoder


class _GptLike(Decoder):
    """What GPT and GPT-2 share."""

    REQUIRES = Decoder.REQUIRES | {
        "norm_kind": "layer",
        "gated": False,
        "bias": True,
        "positions": "learned",
        "attention_bias": True,
    }
    KEYS = Decoder.KEYS | {
        "n_layer": Whole("model.layers", 12, alias="num_hidden_layers"),
        "n_embd": Whole("model.width", 768, alias="hidden_size"),
        "n_head": Whole("model.heads", 12, alias="num_attention_heads"),
        "layer_norm_epsilon": Number("model.norm_eps", 1e-5),
        "resid_pdrop": Number("model.dropout", 0.1),
        "embd_pdrop": Written("model.dropout"),
        "attn_pdrop": Written("model.attention_dropout"),
    }
    WEIGHTS: ClassVar = {
        "encoder.blocks.{}.qkv": ["transformer.h.{}.attn.c_attn"],
        "encoder.blocks.{}.attention_out": ["transformer.h.{}.attn.c_proj"],
        "encoder.blocks.{}.attention_norm": ["transformer.h.{}.ln_1"],
        "encoder.blocks.{}.ffn_in": ["transformer.h.{}.mlp.c_fc"],
        "encoder.blocks.{}.ffn_out": ["transformer.h.{}.mlp.c_proj"],
        "encoder.blocks.{}.ffn_norm": ["transformer.h.{}.ln_2"],
    }

    def to_theirs(self, name: str, weight: Tensor, config: Config, settings: dict[str, Any]) -> Tensor:
        """Returns a linear layer's matrix transposed, as their `Conv1D` has it."""
        return weight.t() if ".c_" in name else weight

    to_ours = to_theirs


class Gpt(_GptLike):
    """GPT in transformers."""

    NAME = "GPT"
    MODEL_TYPE = "openai-gpt"
    CLASS_PREFIX = "OpenAIGPT"
    LM_CLASS = "OpenAIGPTLMHeadModel"
    RECIPE = "gpt"
    REQUIRES = _GptLike.REQUIRES | {"norm": "post", "ffn_width": None, "activation": ("gelu_tanh", "relu")}
    KEYS = _GptLike.KEYS | {
        "n_positions": Whole("model.max_positions", 512, alias="max_position_embeddings"),
        "afn": Choice("model.activation", "gelu", {"gelu": "gelu_tanh", "relu": "relu"}),
    }
    WEIGHTS: ClassVar = {
        **_GptLike.WEIGHTS,
        "encoder.tokens": ["transformer.tokens_embed"],
        "encoder.positions": ["transformer.positions_embed"],
    }
    TASK_HEADS: ClassVar = {"text": SCORE, "choice": _CHOICE._replace(class_name="OpenAIGPTDoubleHeadsModel")}

    def recognises(self, theirs: TheirConfig) -> bool:
        return "n_embd" in theirs.written and "afn" in theirs.written


class Gpt2(_GptLike):
    """GPT-2 in transformers."""

    NAME = "GPT-2"
    MODEL_TYPE = RECIPE = "gpt2"
    CLASS_PREFIX = "GPT2"
    LM_CLASS = "GPT2LMHeadModel"
    REQUIRES = _GptLike.REQUIRES | {"norm": "pre"}
    KEYS = _GptLike.KEYS | {
        "n_positions": Whole("model.max_positions", 1024, alias="max_position_embeddings"),
        "n_inner": Whole("model.ffn_width", None),
        "activation_function": activation("gelu_new"),
        "scale_attn_weights": Only(True),
        "scale_attn_by_inverse_layer_idx": Only(False),
    }
    WEIGHTS: ClassVar = {
        **_GptLike.WEIGHTS,
        "encoder.tokens": ["transformer.wte"],
        "encoder.positions": ["transformer.wpe"],
        "encoder.final_norm": ["transformer.ln_f"],
    }
    TASK_HEADS = TOKEN_HEADS | {"text": SCORE, "choice": _CHOICE._replace(class_name="GPT2DoubleHeadsModel")}

    def recognises(self, theirs: TheirConfig) -> bool:
        return "n_embd" in theirs.written and "afn" not in theirs.written
