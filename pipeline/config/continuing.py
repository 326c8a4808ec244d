"""What `model.init_from` does to a config: what it fixes, and the defaults for going on with a trained model."""

import json
import math
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from pipeline import recipes
from pipeline.config import phases
from pipeline.config.compatibility import SEGMENTS_NEEDED
from pipeline.config.continual import TASKS, ContinualObjective
from pipeline.config.entities import EntityObjective
from pipeline.config.kinds import Objective
from pipeline.config.model import ModelConfig, TransformerConfig
from pipeline.config.objectives import (
    BaseObjective,
    FragmentObjective,
    MaskedObjective,
    NextTokenObjective,
    PermutationObjective,
    StreamObjective,
)
from pipeline.config.recurrent import BidirectionalObjective, TranslationObjective
from pipeline.config.schema import Config, TokenizerConfig
from pipeline.config.sentences import SentenceTasksObjective
from pipeline.config.tables import CooccurrenceObjective, ParagraphObjective, WindowObjective
from pipeline.config.tree import Settings, flatten, sections_in
from pipeline.errors import InputError
from pipeline.io.paths import place
from pipeline.io.storage import Marker, StoredFile

INITIAL_MARKER = "marker.json"

# They neither shape the weights nor change what they mean.
_FREE = {f"model.{name}" for name in ("init_std", "position_init_std", "memory", "locked_dropout", "samples")}
_FREE |= {*phases.DROPOUT_KEYS, "model.pair_dropout"}
_NO_FUSION: Settings = {"model.fusion_layers": 0, "model.entity_width": None, "model.entity_heads": None}
# Weights carry over among the methods of one family.
_FAMILIES: dict[type[BaseObjective], str] = {
    MaskedObjective: "fills in masked tokens",
    NextTokenObjective: "predicts the next token",
    SentenceTasksObjective: "gives a sentence one vector",
    PermutationObjective: "predicts tokens in a random order",
    FragmentObjective: "has an encoder and a decoder",
    BidirectionalObjective: "predicts words in both directions",
    TranslationObjective: "translates",
    WindowObjective: "predicts neighbouring words",
    ParagraphObjective: "gives each document a vector",
    CooccurrenceObjective: "fits counts of word pairs",
}
_SHARE_OF_STEPS, _FEWEST_STEPS, _MOST_STEPS = 0.1, 500, 10_000
_SHARE_OF_RATE, _HIGHEST_RATE = 0.2, 1e-4
_MOST_TOKENS_IN_A_BATCH = 32_768


class InitialMarker(Marker):
    """Of a run's own copy of `model.init_from`."""

    name: str
    config: Config  # the origin's
    weights: StoredFile
    missing: list[str] = []  # noqa: RUF012  Parameters that the origin never trained.


def settled_tokenizer(defaults: Settings, output: str | None) -> Settings:
    """A recipe's `defaults`, but for a run whose data is in `bpe`, as `modernbert`'s was by default."""
    from pipeline.config.load import read_yaml_file
    from pipeline.run.folder import RunFolder

    if not output or defaults.get("tokenizer.algorithm") != "byte_bpe":
        return defaults
    run = RunFolder(root := place(output), root, root)
    if not (run.manifest.is_file() and run.config.is_file()):
        return defaults
    was_bpe = flatten(read_yaml_file(run.config)).get("tokenizer.algorithm") == "bpe"
    return defaults | {"tokenizer.algorithm": "bpe"} if was_bpe else defaults


def origin_of(name: str, output: str | None) -> Config:
    """From the run's own copy once that is pinned, so that it resumes with neither the hub nor the original."""
    # Both read configs, and so import this module.
    from pipeline.hub.given_model import config_of
    from pipeline.run.folder import RunFolder

    if output:
        root = place(output)
        run = RunFolder(root, root, root)
        path, is_pinned = run.initial / INITIAL_MARKER, run.manifest.is_file() or run.checkpoints.is_dir()
        if is_pinned and path.is_file() and (marker := InitialMarker.load(path)).name == name:
            return marker.config
    return config_of(name)


def inherited(origin: Config, name: str, chosen: Settings) -> Settings:
    """The `model.` and `tokenizer.` settings that come with `origin`. `chosen` are the user's own."""
    settings: Settings = {f"model.{key}": value for key, value in origin.model.model_dump().items()}
    settings |= {f"tokenizer.{key}": None for key in TokenizerConfig.model_fields}
    settings |= {"model.init_from": name, "tokenizer.pretrained": name}
    if origin.model.kind == "transformer":
        settings["model.attention_dropout"] = 0.0
    if origin.model.positions == "learned":
        settings["model.max_positions"] = origin.context
    for key in sorted((settings.keys() & chosen.keys()) - _FREE - {"model.init_from"}):
        if not _agrees(key, chosen[key], settings[key], origin.model):
            fixed = "brings its own tokenizer" if key.startswith("tokenizer.") else f"has {key}={_show(settings[key])}"
            raise InputError(f"{key}={_show(chosen[key])} conflicts with {name}, which {fixed}. Remove it.")
    return settings


def continuing_defaults(defaults: Settings, origin: Config, name: str, chosen: Settings) -> Settings:
    """`defaults` are a pretraining recipe's, at the origin's size."""
    kind = str(chosen.get("objective.kind", defaults["objective.kind"]))
    objective = _objective_of(kind) or type(origin.objective)  # The schema refuses an unknown kind.
    _check_method(origin, name, objective, f"`{chosen['recipe']}`" if "recipe" in chosen else "this recipe", kind)
    settings = defaults | _with_fusion_as_needed(origin, name, chosen, objective)
    if origin.model.segments:
        settings["model.segments"] = max(origin.model.segments, SEGMENTS_NEEDED.get(kind, 1))
    if issubclass(objective, ContinualObjective):
        settings["model.task_types"] = origin.transformer.task_types or len(TASKS)
    if origin.model.memory and not issubclass(objective, StreamObjective):
        settings["model.memory"] = 0
    if not origin.model.layers:  # Tables of vectors go on for the recipe's epochs, more gently.
        return settings | {"train.lr": float(f"{_SHARE_OF_RATE * defaults['train.lr']:.3g}")}
    highest = _HIGHEST_RATE if origin.model.kind == "transformer" else math.inf
    length = min(defaults["data.seq_len"], settings.get("model.max_positions") or defaults["data.seq_len"])
    listed = defaults.get("phases") or []
    if defaults.get("model.fusion_layers"):  # That recipe's own schedule is for going on from BERT.
        return settings | {"data.seq_len": length, "train.optimizer.bias_correction": True}
    return settings | {
        # Phases that change the objective are the method itself, as ERNIE's are. The others only save time.
        "phases": phases.without(listed, [key for key in phases.keys_of(listed) if not key.startswith("objective.")]),
        "data.seq_len": length,
        "train.steps": min(max(round(_SHARE_OF_STEPS * defaults["train.steps"]), _FEWEST_STEPS), _MOST_STEPS),
        "train.batch_size": min(defaults["train.batch_size"], _batch_that_fits(length)),
        "train.lr": min(float(f"{_SHARE_OF_RATE * defaults['train.lr']:.3g}"), highest),
        "train.warmup": 0.1,
        "train.schedule": "linear",
        # Without it Adam's first steps are several times the rate, which a trained model can only lose by.
        "train.optimizer.bias_correction": True,
    }


def _with_fusion_as_needed(origin: Config, name: str, chosen: Settings, objective: type) -> Settings:
    """As `inherited`, but fusion layers come and go with the method. New ones are the upper half, as in the paper."""
    had, has = isinstance(origin.objective, EntityObjective), objective is EntityObjective
    if had == has:
        return inherited(origin, name, chosen)
    settings = inherited(origin, name, {key: value for key, value in chosen.items() if key not in _NO_FUSION})
    return settings | _NO_FUSION | {"model.fusion_layers": max(1, origin.model.layers // 2) * has}


def _batch_that_fits(length: int) -> int:
    """A power of two, which divides among any usual number of processes."""
    return 1 << max(0, (_MOST_TOKENS_IN_A_BATCH // length).bit_length() - 1)


def _objective_of(kind: str) -> type | None:
    sections = sections_in(Objective)
    return next((one for one in sections if kind in get_args(one.model_fields["kind"].annotation)), None)


def _check_method(origin: Config, name: str, objective: type, method: str, kind: str) -> None:
    family = next(family for family in _FAMILIES if isinstance(origin.objective, family))

    def suits(other: type | None) -> bool:
        if other is None or not issubclass(other, family) or origin.model.kind != other.MODEL:
            return False
        return origin.model.positions in ("relative", None) or not issubclass(other, StreamObjective)

    if suits(objective):
        return
    if issubclass(objective, family) and origin.model.kind != objective.MODEL:
        problem = f"has model.kind={origin.model.kind}, and {method} ({kind}) needs {objective.MODEL}"
    elif issubclass(objective, family):
        problem = f"has {origin.model.positions} positions, and {method} ({kind}) needs relative ones for its memory"
    else:
        wanted = next(does for other, does in _FAMILIES.items() if issubclass(objective, other))
        problem = f"{_FAMILIES[family]}, and {method} ({kind}) trains a model that {wanted}"
    kinds = {one: recipes.load(one).settings["objective.kind"] for one in recipes.names()}
    suited = [one for one, its_kind in kinds.items() if suits(_objective_of(its_kind))]
    raise InputError(f"model.init_from: {name} {problem}. Continue it with one of {', '.join(suited)}.")


def _agrees(key: str, written: Any, fixed: Any, model: ModelConfig) -> bool:
    section, _, field = key.partition(".")
    form: Any = (type(model) if section == "model" else TokenizerConfig).model_fields[field].annotation
    try:
        value = TypeAdapter(form).validate_python(written)  # Arguments arrive as text.
    except ValidationError:
        return False
    if key == "model.ffn_width" and isinstance(model, TransformerConfig):
        return (value or 4 * model.width) == model.inner_width
    if key == "model.segments" and fixed:
        return value >= fixed  # The table may grow.
    return value == fixed or (key == "model.task_types" and not fixed)  # Task embeddings may be added.


def _show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
