"""A transformers checkpoint's config.json, in our terms. A key that it lacks has transformers' default."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic import ValidationError

from pipeline import recipes
from pipeline.config.schema import Config
from pipeline.config.tree import Settings, nest
from pipeline.errors import InputError
from pipeline.hub.model_files import ModelFiles

CONFIG_FILE = "config.json"
_TANH_FORMS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
_ACTIVATIONS = {"gelu": "gelu", "gelu_python": "gelu", "relu": "relu", "silu": "silu"}
_ACTIVATIONS |= dict.fromkeys(_TANH_FORMS, "gelu_tanh")
_LONGEST = 65536  # data.seq_len's limit
_DIALOGUE_SEGMENTS = 4


@dataclass(frozen=True)
class TheirConfig:
    title: str  # where it is, for messages
    written: dict[str, Any]

    def refuse(self, key: str, supported: str) -> NoReturn:
        raise InputError(
            f"{self.title} has {key}={json.dumps(self.written.get(key))}, which Maskwright cannot honour: "
            f"it supports {supported}. Choose another checkpoint."
        )

    def only(self, key: str, *accepted: Any) -> Any:
        """The first that is accepted is the default."""
        if (value := self.written.get(key, accepted[0])) not in accepted:
            self.refuse(key, " or ".join(json.dumps(one) for one in accepted))
        return value

    def whole(self, key: str, default: int, least: int = 1) -> int:
        value = self.written.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            self.refuse(key, f"whole numbers from {least}")
        return value

    def optional(self, key: str, default: int | None = None, least: int = 1) -> int | None:
        return None if self.written.get(key, default) is None else self.whole(key, default or 0, least)

    def number(self, key: str, default: float) -> float:
        value = self.written.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            self.refuse(key, "numbers from 0")
        return value

    def activation(self, key: str, default: str = "gelu") -> str:
        return _ACTIVATIONS[self.only(key, *dict.fromkeys([default, *_ACTIVATIONS]))]

    @property
    def model_type(self) -> str:
        if "model_type" in self.written:
            return self.only("model_type", *_READERS)
        # From before the key existed.
        keys, classes = self.written.keys(), str(self.written.get("architectures") or "").lower()
        for name in _READERS:
            if f"'{name.replace('-', '')}" in classes:
                return name
        if not classes and "n_embd" in keys:
            return "openai-gpt" if "afn" in keys else "gpt2"
        if not classes and "ff_activation" in keys:
            return "xlnet"
        if "hidden_size" in keys and (not classes or "'bert" in classes):
            return "roberta" if self.written.get("max_position_embeddings") == 514 else "bert"
        raise InputError(f"{self.title} has no model_type. Add one of {', '.join(_READERS)}.")

    @property
    def padding_id(self) -> int:
        """RoBERTa's, after which its positions begin."""
        return self.whole("pad_token_id", 1, least=0)


def read_their_config(files: ModelFiles) -> TheirConfig:
    if (written := files.read(CONFIG_FILE)) is None:
        raise InputError(f"{files.name} is not a local path, and the hub has no {CONFIG_FILE} for it. Check the name.")
    return TheirConfig(files.title(CONFIG_FILE), written)


def as_ours(theirs: TheirConfig, name: str) -> Config:
    read = _READERS[theirs.model_type]
    theirs.only("tie_word_embeddings", True)
    for key in ("is_decoder", "add_cross_attention", "is_encoder_decoder"):
        theirs.only(key, False, None)
    for key in ("pruned_heads", "quantization_config", "auto_map"):
        theirs.only(key, None, {})
    found: Settings = read(theirs) | {"model.init_std": theirs.number("initializer_range", 0.02) or 0.02}
    if found["model.ffn_width"] == 4 * found["model.width"]:
        found["model.ffn_width"] = None
    recipe = recipes.load(found["recipe"])
    size = nearest_size(recipe, found["model.layers"], found["model.width"])
    settings = {key: value for key, value in recipe.settings_at(size).items() if not key.startswith("tokenizer.")}
    settings |= found | {"model.size": size, "tokenizer.pretrained": name, "phases": []}
    settings["data.seq_len"] = min(settings["data.seq_len"], settings.get("model.max_positions") or _LONGEST)
    try:
        return Config.model_validate(nest(settings))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ').rstrip('.')}"
        raise InputError(f"{theirs.title} is no model that Maskwright can build ({problem}). Check it.") from None


def nearest_size(recipe: recipes.Recipe, layers: int, width: int) -> str:
    """By the number of weights."""

    def distance(size: str) -> float:
        sized = recipe.settings_at(size)
        return abs(math.log(sized["model.layers"] * sized["model.width"] ** 2 / (layers * width**2)))

    return min(recipe.sizes, key=distance)


def _encoder_shape(theirs: TheirConfig, layers: int, inner_width: int) -> Settings:
    return {
        "model.layers": theirs.whole("num_hidden_layers", layers),
        "model.width": theirs.whole("hidden_size", 768),
        "model.heads": theirs.whole("num_attention_heads", 12),
        "model.ffn_width": theirs.whole("intermediate_size", inner_width),
    }


def _bert(theirs: TheirConfig) -> Settings:
    shape = _encoder_shape(theirs, 12, 3072)
    theirs.only("position_embedding_type", "absolute", None)
    theirs.only("embedding_size", shape["model.width"], None)
    return (
        shape
        | {
            "recipe": "bert",
            "model.activation": theirs.activation("hidden_act"),
            "model.norm_eps": theirs.number("layer_norm_eps", 1e-12),
            "model.max_positions": theirs.whole("max_position_embeddings", 512),
            "model.segments": theirs.whole("type_vocab_size", 2),
            "model.dropout": theirs.number("hidden_dropout_prob", 0.1),
        }
        | ({} if theirs.whole("type_vocab_size", 2) > 1 else {"recipe": "roberta"})
    )  # One segment cannot hold a pair.


def _roberta(theirs: TheirConfig) -> Settings:
    found = _bert(theirs)
    return found | {"recipe": "roberta", "model.max_positions": found["model.max_positions"] - theirs.padding_id - 1}


def _ernie(theirs: TheirConfig) -> Settings:
    """Without segments for dialogues it is BERT in all but name."""
    found = _bert(theirs)
    theirs.only("use_task_id", False, True)
    return found | ({"recipe": "ernie"} if found["model.segments"] >= _DIALOGUE_SEGMENTS else {})


def _modernbert(theirs: TheirConfig) -> Settings:
    shape, bias = _encoder_shape(theirs, 22, 1152), theirs.only("norm_bias", False, True)
    for key in ("attention_bias", "mlp_bias", "classifier_bias"):
        if theirs.only(key, False, True) != bias:
            theirs.refuse(key, "only the same value as norm_bias")
    activation = theirs.activation("hidden_activation")
    if theirs.activation("classifier_activation") != activation:
        theirs.refuse("classifier_activation", "only the same value as hidden_activation")
    theirs.only("decoder_bias", True, False)
    period = _global_period(theirs, shape["model.layers"])
    is_local = period > 1 and shape["model.layers"] > 1
    base = _rotary_base(theirs, "full_attention", "global_rope_theta", 160_000)
    return shape | {
        "recipe": "modernbert",
        "data.seq_len": theirs.whole("max_position_embeddings", 8192),
        "model.activation": activation,
        "model.bias": bias,
        "model.norm_eps": theirs.number("norm_eps", 1e-5),
        "model.dropout": theirs.number("mlp_dropout", 0),
        "model.rotary_base": base,
        "model.local_window": theirs.whole("local_attention", 128, least=2) // 2 * 2 if is_local else None,
        "model.global_every": period if is_local else None,
        "model.local_rotary_base": _rotary_base(theirs, "sliding_attention", "local_rope_theta", 10_000)
        if is_local
        else None,
    }


def _global_period(theirs: TheirConfig, layers: int) -> int:
    stated = theirs.whole("global_attn_every_n_layers", 3)
    if (listed := theirs.written.get("layer_types")) is None:
        return stated
    for period in (stated, *range(1, layers + 1)):
        if listed == ["sliding_attention" if layer % period else "full_attention" for layer in range(layers)]:
            return period
    return theirs.refuse("layer_types", "full attention in layers 0, n, 2n…")


def _rotary_base(theirs: TheirConfig, layer_type: str, old_key: str, default: float) -> float:
    by_type = theirs.written.get("rope_parameters") or {}
    is_by_type = isinstance(by_type, dict) and by_type.keys() <= {"full_attention", "sliding_attention"}
    parameters = by_type.get(layer_type) or {} if is_by_type else None
    return _unscaled_base(theirs, parameters, old_key, default)


def _unscaled_base(theirs: TheirConfig, parameters: Any, old_key: str, default: float) -> float:
    """`parameters` are the part of rope_parameters that applies."""
    theirs.only("rope_scaling", None, {})
    if not isinstance(parameters, dict) or parameters.keys() - {"rope_type", "rope_theta"}:
        theirs.refuse("rope_parameters", "a rope_theta, with no scaling")
    inner = TheirConfig(theirs.title, parameters)
    inner.only("rope_type", "default")
    return inner.number("rope_theta", 0) if "rope_theta" in parameters else theirs.number(old_key, default)


def _causal(theirs: TheirConfig, positions: int) -> Settings:
    def whole(key: str, alias: str, default: int) -> int:
        return theirs.whole(alias if alias in theirs.written else key, default)

    return {
        "model.layers": whole("n_layer", "num_hidden_layers", 12),
        "model.width": whole("n_embd", "hidden_size", 768),
        "model.heads": whole("n_head", "num_attention_heads", 12),
        "model.max_positions": whole("n_positions", "max_position_embeddings", positions),
        "model.norm_eps": theirs.number("layer_norm_epsilon", 1e-5),
        "model.dropout": theirs.number("resid_pdrop", 0.1),
    }


def _gpt(theirs: TheirConfig) -> Settings:
    activation = {"gelu": "gelu_tanh", "relu": "relu"}[theirs.only("afn", "gelu", "relu")]
    return _causal(theirs, 512) | {"recipe": "gpt", "model.ffn_width": None, "model.activation": activation}


def _gpt2(theirs: TheirConfig) -> Settings:
    theirs.only("scale_attn_weights", True)
    theirs.only("scale_attn_by_inverse_layer_idx", False)
    return _causal(theirs, 1024) | {
        "recipe": "gpt2",
        "model.ffn_width": theirs.optional("n_inner"),
        "model.activation": theirs.activation("activation_function", "gelu_new"),
    }


def _llama(theirs: TheirConfig) -> Settings:
    width, heads = theirs.whole("hidden_size", 4096), theirs.whole("num_attention_heads", 32)
    if not theirs.written.get("tie_word_embeddings"):
        theirs.refuse("tie_word_embeddings", "only true, which a Llama must state")
    if heads % (theirs.optional("num_key_value_heads") or heads):
        theirs.refuse("num_key_value_heads", "divisors of num_attention_heads")
    theirs.only("head_dim", width // heads, None)
    theirs.only("partial_rotary_factor", 1, None)
    bias, attention_bias = theirs.only("mlp_bias", False, True), theirs.only("attention_bias", False, True)
    if attention_bias and not bias:
        theirs.refuse("attention_bias", "true only with mlp_bias=true")
    return {
        "recipe": "llama",
        "data.seq_len": min(theirs.whole("max_position_embeddings", 2048), _LONGEST),
        "model.layers": theirs.whole("num_hidden_layers", 32),
        "model.width": width,
        "model.heads": heads,
        "model.ffn_width": theirs.whole("intermediate_size", 11008),
        "model.activation": theirs.activation("hidden_act", "silu"),
        "model.bias": bias,
        "model.attention_bias": attention_bias == bias,
        "model.norm_eps": theirs.number("rms_norm_eps", 1e-6),
        "model.rotary_base": _unscaled_base(theirs, theirs.written.get("rope_parameters") or {}, "rope_theta", 10_000),
    }


def _xlnet(theirs: TheirConfig) -> Settings:
    width, heads = theirs.whole("d_model", 1024), theirs.whole("n_head", 16)
    theirs.only("attn_type", "bi")
    theirs.only("d_head", width // heads, None)
    memory, lengths = theirs.optional("mem_len", 512, least=0), {"data.seq_len": 512}
    if (clamp := theirs.whole("clamp_len", -1, least=-1)) > 0:
        # Our distances stop at the longest that a segment and its memory have, so those two must add up to it.
        memory = memory if memory and clamp + 1 - memory >= 16 else 0
        if (length := clamp + 1 - memory) < 16:
            theirs.refuse("clamp_len", "-1, or at least 15")
        lengths = {"data.seq_len": length}
    return (
        lengths
        | ({} if memory is None else {"model.memory": memory})
        | {
            "recipe": "xlnet",
            "model.layers": theirs.whole("n_layer", 24),
            "model.width": width,
            "model.heads": heads,
            "model.ffn_width": theirs.whole("d_inner", 4096),
            "model.activation": theirs.activation("ff_activation"),
            "model.norm_eps": theirs.number("layer_norm_eps", 1e-12),
            "model.dropout": theirs.number("dropout", 0.1),
        }
    )


_READERS: dict[str, Callable[[TheirConfig], Settings]] = {
    "bert": _bert,
    "roberta": _roberta,
    "ernie": _ernie,
    "modernbert": _modernbert,
    "openai-gpt": _gpt,
    "gpt2": _gpt2,
    "llama": _llama,
    "xlnet": _xlnet,
}
