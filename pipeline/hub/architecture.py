"""The description of a transformers architecture, from which both its import and its export are derived."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, TypeAlias

from pipeline.config.schema import Config, Objective
from pipeline.config.tree import Settings
from pipeline.hub.config_keys import Derived, Key, Only, TokenId, Whole
from pipeline.hub.their_config import TheirConfig
from pipeline.methods.registry import families, unique
from pipeline.tokenizer.base import Tokenizer

Tensor: TypeAlias = Any  # torch's. This package must not import torch, so a description calls only a tensor's methods.
Names: TypeAlias = Mapping[str, Sequence[str]]

_COMMON_KEYS: dict[str, Key] = {
    "tie_word_embeddings": Only(True, written=True),
    **dict.fromkeys(["is_decoder", "add_cross_attention", "is_encoder_decoder"], Only(False, None)),
    **dict.fromkeys(["pruned_heads", "quantization_config", "auto_map"], Only(None, {})),
    "initializer_range": Derived(
        lambda config, _: config.transformer.init_std,
        lambda theirs, _: {"model.init_std": theirs.number("initializer_range", 0.02) or 0.02},
    ),
    "vocab_size": Derived(lambda _, tokenizer: tokenizer.vocab_size),
    "pad_token_id": TokenId("pad"),
    "dtype": Derived(lambda *_: "float32"),
}
# The Transformer's options that few architectures have, each with the value that turns it off.
_PLAIN: dict[str, Any] = {
    **dict.fromkeys(["kv_heads", "head_width", "sliding_window"]),
    **dict.fromkeys(["qk_norm", "qkv_bias", "mean_pooling"], False),
    "pooler_activation": "tanh",
    "tie_embeddings": True,
    "rotary_scaling.kind": "none",
}
# transformers has several spellings of the rotary settings, some of which overrule others.
_ROTARY_KEYS = {"rope_parameters", "rope_scaling", "rope_theta", "global_rope_theta", "local_rope_theta"}
_ROTARY_KEYS |= {"original_max_position_embeddings"}


class TaskHead(NamedTuple):
    """The head of a transformers class for one kind of task."""

    modules: Mapping[str, str]
    """Their names for those of the head's modules `dense`, `norm` and `out` that it has."""
    class_name: str | None = None
    """The class, if it is not named in the usual way."""
    root: str | None = None
    """What this class calls the body, if the language model calls it otherwise."""
    settings: Mapping[str, Any] = {}
    """The keys of config.json that choose what this head computes, with the values at which it computes ours."""


class Splitting(NamedTuple):
    """How a tokenizer.json divides a text into words."""

    normalizer: dict[str, Any] | None
    patterns: list[dict[str, str] | None]
    """That of each step of its pre-tokenizer."""


# The heads that most architectures have for the tasks that are answered at each token.
TOKEN_HEADS = {"tag": TaskHead({"out": "classifier"}), "span": TaskHead({"out": "qa_outputs"})}


class Architecture(ABC):
    """A transformers architecture that our Transformer can be, with what it calls our settings and weights.

    A subclass fills in the tables, and overrides a hook only for what they cannot say.
    """

    NAME: ClassVar[str]
    """What messages call it."""
    MODEL_TYPE: ClassVar[str]
    """Its `model_type` in config.json."""
    CLASS_PREFIX: ClassVar[str]
    """How the names of its classes begin."""
    LM_CLASS: ClassVar[str]
    """The class of its language model."""
    RECIPE: ClassVar[str]
    """The recipe that a checkpoint is imported as."""
    IMPOSED_SPLITTING: ClassVar[Splitting | None] = None
    """Set where `AutoTokenizer` builds its tokenizer anew around the vocabulary, whatever class the files name."""
    REQUIRES: ClassVar[dict[str, Any]]
    """The `model` settings that it fixes, each with its value or with a tuple or range of values."""
    OPTIONS: ClassVar[frozenset[str]] = frozenset()
    """The rarer `model` settings that it can vary, such as `kv_heads`. An export needs the others turned off."""
    KEYS: ClassVar[dict[str, Key]]
    """The keys of its config.json, apart from those that all share. Two that give the same setting must agree."""
    WEIGHTS: ClassVar[Names]
    """Their names for each of our modules or parameters, with {} for the layer. A fused matrix may become several."""
    OUTPUTS: ClassVar[tuple[str, ...]]
    """Their names for the output layer, whose matrix is the embedding table again unless the two are untied."""
    IDLE: ClassVar[tuple[str, ...]] = ("position_ids", "token_type_ids", "inv_freq")
    """Patterns for the tensors that an import leaves out without a notice, such as constants of older versions."""
    SPARE: ClassVar[tuple[str, ...]] = ()
    """Patterns for the tensors that a run may not train, and that the language model's export then gives back."""
    TASK_HEADS: ClassVar[dict[str, TaskHead]] = {}
    """Its heads for `choice`, `tag` and `span` tasks, and under `text` the one that labels or scores a whole text."""

    @abstractmethod
    def serves(self, objective: Objective) -> bool:
        """Returns whether an objective trains the kind of language model that this architecture is."""

    def requirements(self, objective: Objective) -> dict[str, Any]:
        """Returns what an export requires of the `model` settings."""
        return self.REQUIRES

    def lm_class(self, objective: Objective) -> str:
        """Returns the class as which a pretrained model is exported."""
        return self.LM_CLASS

    @property
    def body_class(self) -> str:
        """The class of its body with no head."""
        return f"{self.CLASS_PREFIX}Model"

    def lm_classes(self) -> set[str]:
        """Returns all of its classes that are language models."""
        return {self.LM_CLASS}

    def recipe(self, found: Settings) -> str:
        """Returns the recipe for a checkpoint with these settings."""
        return self.RECIPE

    def recognises(self, theirs: TheirConfig) -> bool:
        """Returns whether a config.json that names neither its type nor its class is of this architecture."""
        return False

    def to_theirs(self, name: str, weight: Tensor, config: Config, settings: dict[str, Any]) -> Tensor:
        """Returns one of our weights in their shape. `name` is theirs, and `settings` is their config.json."""
        return weight

    def to_ours(self, name: str, weight: Tensor, config: Config, settings: dict[str, Any]) -> Tensor:
        """Returns one of their weights in our shape, which undoes `to_theirs`."""
        return weight

    def zero_biases(self, config: Config) -> dict[str, int]:
        """Returns the length of each bias that it needs and the model lacks, by our name. An export writes zeros."""
        return {}

    def is_spare(self, name: str) -> bool:
        """Returns whether one of their tensors is among the `SPARE` ones."""
        return any(re.search(pattern, name) for pattern in self.SPARE)

    def unread_positions(self, settings: dict[str, Any]) -> int:
        """Returns how many rows of their position table come before the first position, given their config.json."""
        return 0

    def keeps_tokenizer(self, spec: dict[str, Any]) -> bool:
        """Returns whether `AutoTokenizer` takes this tokenizer.json as it is, beside a model of this architecture."""
        steps = (spec["pre_tokenizer"] or {}).get("pretokenizers", [])
        return self.IMPOSED_SPLITTING in (None, Splitting(spec["normalizer"], [step.get("pattern") for step in steps]))

    def read(self, theirs: TheirConfig) -> Settings:
        """Returns the recipe and the settings that a config.json stands for, by dotted name."""
        found: Settings = {}
        given_by: dict[str, str] = {}
        for key, row in (_COMMON_KEYS | self.KEYS).items():
            for ours, value in row.read(key, theirs, found).items():
                if found.setdefault(ours, value) != value:
                    theirs.refuse(key, f"only the same value as {given_by[ours]}")
                given_by.setdefault(ours, key)
        fixed = {f"model.{key}": value for key, value in self.REQUIRES.items() if not isinstance(value, tuple | range)}
        return fixed | found | {"recipe": self.recipe(found)}

    def settings(self, config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
        """Returns the config.json of a pretrained model's export."""
        values = {key: row.write(config, tokenizer) for key, row in (_COMMON_KEYS | self.KEYS).items()}
        stated = {key: value for key, value in values.items() if value is not None}
        name = self.lm_class(config.objective) if config.objective.HAS_VOCABULARY_HEAD else self.body_class
        return stated | {"model_type": self.MODEL_TYPE, "architectures": [name]}

    def revised(self, written: dict[str, Any], before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
        """Returns a checkpoint's config.json with only the changes that lead from the settings `before` to `now`."""
        changed = {key for key in before | now if before.get(key, ...) != now.get(key, ...)}
        # A scaling may take its original length from the context length.
        if changed & _ROTARY_KEYS or ("max_position_embeddings" in changed and now.get("rope_scaling")):
            changed |= _ROTARY_KEYS
        changed |= {
            row.alias for key, row in self.KEYS.items() if key in changed and isinstance(row, Whole) and row.alias
        }
        kept = {key: value for key, value in written.items() if key not in changed}
        return kept | {key: value for key, value in now.items() if key in changed}

    def mismatches(self, config: Config) -> list[str]:
        """Returns the settings that a model would need in order to be exported as this architecture."""
        unmet = self._unmet(self.requirements(config.objective), config)
        return [f"model.{key}={needed}" for key, needed in unmet.items()]

    def still_fits(self, config: Config, imported: Config) -> bool:
        """Returns whether a model that was `imported` from this architecture can go back to it.

        A checkpoint may have settings for which a new model is exported as another, as a BERT with one segment has.
        """
        settings = map(attrgetter, self._unmet(self.REQUIRES, config))
        return self.serves(config.objective) and all(of(config.model) == of(imported.model) for of in settings)

    def _unmet(self, required: dict[str, Any], config: Config) -> dict[str, Any]:
        """The settings that do not have a required value in every phase, each with such a value."""
        unmet, models = {}, [phase.transformer for phase in config.in_phases]
        plain = {key: value for key, value in _PLAIN.items() if key not in self.OPTIONS}
        for key, value in (plain | required).items():
            accepted = value if isinstance(value, tuple | range) else (value,)
            if any(attrgetter(key)(model) not in accepted for model in models):
                unmet[key] = accepted[0]
        return unmet


@cache
def architectures() -> dict[str, Architecture]:
    """Returns the architectures of all families, by `model_type`."""
    classes = (resolve_name(name) for family in families() for name in family.architectures)
    by_type = unique("model_type", ((described.MODEL_TYPE, described) for described in classes))
    return {model_type: described() for model_type, described in by_type.items()}
