"""From a recipe or YAML file and `key=value` arguments to a checked config."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from pipeline import recipes
from pipeline.config import phases
from pipeline.config.compatibility import check_compatibility
from pipeline.config.finetuning import finetuning_defaults, gather_tasks, with_task_prefixes
from pipeline.config.kinds import SIDE_FILE_KEYS, Objective
from pipeline.config.relocation import relocated
from pipeline.config.schema import Config
from pipeline.config.sentences import ENCODER_SHAPES
from pipeline.config.source import as_sources
from pipeline.config.suggestions import did_you_mean
from pipeline.config.tree import (
    MAPPING_KEYS,
    SOURCE_KEYS,
    Settings,
    flatten,
    nest,
    schema_fields,
    sections_in,
    settings_of,
)
from pipeline.config.withheld import PRIVATE_KEYS, recall, refuse_passwords
from pipeline.errors import InputError
from pipeline.hub.model_files import is_hub_name
from pipeline.io.nested import MOST_CHARACTERS, TooLarge, parse_yaml
from pipeline.io.paths import is_remote, place, read_range
from pipeline.io.storage import check_format_version

FORMAT_VERSION = 1
_LOCAL_KEYS = (*SIDE_FILE_KEYS, "objective.expansion", "launch.hostfile")
PATH_KEYS = ("output", "fork_from", "data.dir", *_LOCAL_KEYS)

_KEYS_OF_TEXT = r"launch\.(?!.*(pod_patch|tolerations))|(tasks\.)?(labels|name|columns)"
_SAMPLE_SIZE = "64MB"
_LONGEST_SHOWN = 200
_ADAM_KEYS = {f"train.optimizer.{name}" for name in ("betas", "eps", "bias_correction")}
_SITE_KEYS = ("launch.", "preprocess.", "wandb.", "data.dir")

# Where the user sets a key on the left, the recipe's values on the right give way.
_DISPLACES: dict[str, Settings] = {
    "tokenizer.pretrained": dict.fromkeys(
        f"tokenizer.{name}" for name in ("vocab_size", "algorithm", "lowercase", "sample_size", "min_count")
    ),
    "train.epochs": {"train.steps": None},
    "train.steps": {"train.epochs": None},
    "objective.masking": {"objective.valid_masking": None},
    "objective.fragment_tokens": {"objective.fragment_rate": None},
    "objective.vectors": {"model.fixed_vectors": True},
    "data.valid": {"data.valid_fraction": 0},
}
DISPLACED_KEYS = {key for displaced in _DISPLACES.values() for key in displaced}


def load_config(name: str | None, overrides: Sequence[str] = ()) -> Config:
    """`name` is a recipe or a YAML file. Without one, `model.init_from` brings its own recipe."""
    is_recipe = name in recipes.names() + recipes.finetuning_names()
    written: Settings = {"recipe": name} if is_recipe or not name else _read_file(place(name))
    given = parse_overrides(overrides)
    check_keys(given, "")
    is_resolved = written.pop("format_version", None) is not None
    if name and is_resolved:
        written = relocated(written, place(name), has_other_output="output" in given)
    layers = _with_withheld(_with_profile(written), _with_profile(given))
    refuse_passwords(layers)
    chosen = gather_tasks(layers, _absolute)
    if chosen.get("model.init_from") and (not is_resolved or "model.init_from" in given):
        defaults, chosen = _from_origin(chosen)
    else:
        defaults = _from_recipe(name or "The command", chosen, written, given)
    settings = _resolve_places(_override(defaults, chosen))
    config = _validate(settings)
    _check_phases(settings)
    _refuse_overruled(settings, defaults)
    check_compatibility(config)
    # A resolved config records the passes that `auto` chose, so there both keys stand.
    if (
        config.data.passes != "auto"
        and "data.max_passes" in chosen
        and not is_resolved
        and config.data.max_passes != defaults["data.max_passes"]
    ):
        raise InputError("data.max_passes has no effect unless data.passes=auto. Remove one of them.")
    return config


def _from_recipe(name: str, chosen: Settings, written: Settings, given: Settings) -> Settings:
    is_finetuning = chosen["tasks"] or chosen.get("recipe") in recipes.finetuning_names()
    if is_finetuning and not chosen.get("model.init_from"):
        raise InputError("Fine-tuning needs a model. Use `maskwright finetune MODEL`, or add model.init_from=MODEL.")
    if not chosen.get("recipe"):
        raise InputError(f"{name} names no recipe. Begin it with `recipe: NAME`, one of {', '.join(recipes.names())}.")
    recipe = recipes.load(str(chosen["recipe"]))
    size = chosen.get("model.size", recipe.settings["model.size"])
    if written.get("model.size", size) != size and (fixed := sorted(recipe.sized_keys & (written.keys() - given))):
        raise InputError(f"model.size={size} cannot take effect, as {name} sets {', '.join(fixed)}. Remove those.")
    settings = _for_objective(recipe.settings_at(str(size)), chosen)
    if (own := settings.get("model.encoder")) and (encoder := chosen.get("model.encoder", own)) != own:
        settings |= ENCODER_SHAPES.get(str(encoder), {})
    from pipeline.config.continuing import settled_tokenizer

    return settled_tokenizer(settings, chosen.get("output") and _absolute("output", chosen["output"]))


def _from_origin(chosen: Settings) -> tuple[Settings, Settings]:
    """The defaults for a run that starts from `model.init_from`, and the user's settings with its recipe."""
    from pipeline.config.continuing import continuing_defaults, inherited, origin_of

    name = str(chosen["model.init_from"])
    name = name if is_hub_name(name) else _absolute("model.init_from", name)
    origin = origin_of(name, chosen.get("output") and _absolute("output", chosen["output"]))
    preset = chosen["recipe"] if chosen.get("recipe") in recipes.finetuning_names() else None
    recipe = recipes.load(str((not preset and chosen.get("recipe")) or origin.recipe))
    chosen = chosen | {"recipe": recipe.name, "model.init_from": name}
    if preset and not chosen["tasks"]:
        raise InputError("Say what to learn: task=… train_file=…, or for several, tasks=[{task: …, train_file: …}, …].")
    if chosen["tasks"] and recipe.name == origin.recipe:
        defaults = settings_of(origin) | inherited(origin, name, chosen)
    else:
        size = origin.model.size if origin.model.size in recipe.sizes else recipe.settings["model.size"]
        defaults = continuing_defaults(_for_objective(recipe.settings_at(size), chosen), origin, name, chosen)
    if chosen["tasks"]:
        defaults = finetuning_defaults(defaults, preset or "finetune", origin, chosen)
    return defaults, chosen


def _with_profile(layer: Settings) -> Settings:
    """A profile lies just beneath the layer that names it. Its values are copied, so a job needs no such file."""
    if not (name := layer.get("launch.profile")):
        return layer
    if not (path := place(str(name))).is_file():
        raise InputError(f"launch.profile={name} is not a file. Give the path of a YAML file.")
    profile = _read_file(path)
    for key in profile:
        if not key.startswith(_SITE_KEYS) or key == "launch.profile":
            raise InputError(f"{path} is a profile, and cannot set `{key}`. Move that into the run's config.")
    return _override(profile, layer) | {"launch.profile": None}


def _with_withheld(written: Settings, given: Settings) -> Settings:
    """Both layers, over the values that a run's config withholds. One that is replaced is no longer missing."""
    beneath = recall(written)
    # A mapping's entries only add to those beneath.
    replaced = {
        key for key, value in (written | given).items() if not (key in MAPPING_KEYS and isinstance(value, dict))
    }
    references = {key: name for key, name in beneath.pop("launch.withheld", {}).items() if key not in replaced}
    if isinstance(written.get("launch.withheld"), dict):
        written = written | {"launch.withheld": references}
    return _override(_override(beneath, written) if beneath else written, given)


def _override(base: Settings, changes: Settings) -> Settings:
    settings = dict(base)
    both = [key for key in MAPPING_KEYS if isinstance(base.get(key), dict) and isinstance(changes.get(key), dict)]
    changes = changes | {key: base[key] | changes[key] for key in both}
    for key, displaced in _DISPLACES.items():
        if changes.get(key):
            settings |= {name: value for name, value in displaced.items() if name in settings or value is not None}
    if algorithm := changes.get("tokenizer.algorithm"):  # Words are counted in all the text, and the rest in a sample.
        size = settings.get("tokenizer.sample_size") or _SAMPLE_SIZE
        settings["tokenizer.sample_size"] = None if algorithm == "words" else size
        settings["tokenizer.min_count"] = settings.get("tokenizer.min_count") if algorithm == "words" else None
    if changes.get("train.optimizer.kind") in ("adagrad", "asgd"):  # A recipe's settings for Adam give way.
        settings = {key: value for key, value in settings.items() if key not in _ADAM_KEYS}
    if changes.get("train.optimizer.kind", "muon") != "muon":
        settings.pop("train.optimizer.muon_factor", None)
    if "phases" in changes:
        return settings | changes | {"phases": phases.read_phases(changes["phases"] or [])}
    if settings.get("phases"):
        settings["phases"] = phases.overruled(phases.read_phases(settings["phases"]), changes)
    return settings | changes


def _for_objective(settings: Settings, chosen: Settings) -> Settings:
    """Without the keys that only other kinds of objective than the chosen one have."""
    if (kind := chosen.get("objective.kind", settings["objective.kind"])) == settings["objective.kind"]:
        return settings
    keys = {key for key, _ in schema_fields() if key.startswith("objective.")}
    for section in sections_in(Objective):
        if kind in get_args(section.model_fields["kind"].annotation):
            keys -= {f"objective.{name}" for name in section.model_fields}
    kept = {key: value for key, value in settings.items() if key not in keys}
    return kept | {"phases": phases.without(settings.get("phases", []), keys)}


def _check_phases(settings: Settings) -> None:
    for number, phase in enumerate(settings.get("phases", []), 1):
        check_keys(phases.keys_of([phase]), f" in phase {number}")
        try:
            _validate(settings | {key: phase[key] for key in phases.keys_of([phase])})
        except InputError as error:
            raise InputError(f"Phase {number}: {error}") from None


def _refuse_overruled(settings: Settings, defaults: Settings) -> None:
    """A resolved config has every key, so only a value other than the recipe's counts as set."""
    listed = settings.get("phases", [])
    for key in sorted(key for key in phases.keys_of(listed) if all(key in phase for phase in listed)):
        unset = {name: value for name, value in settings.items() if name != key}
        unset |= {key: defaults[key]} if key in defaults else {}
        if settings_of(_validate(unset)).get(key) != settings_of(_validate(settings)).get(key):
            raise InputError(f"{key}={settings[key]} has no effect, as every phase sets it. Change it in `phases`.")


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys, silently dropping a whole section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _TextLoader(yaml.SafeLoader):
    """Leaves each scalar as it is written, and still merges at `<<`."""

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012


def _read_yaml(source: str | bytes, key: str = "") -> Any:
    def as_written(key: str, value: Any, text: Any) -> Any:
        """To YAML the account `0123` is 83, the label `12.10` is 12.1, and `OFF` is false."""
        if isinstance(value, dict) and isinstance(text, dict) and len(value) == len(text):
            both = zip(value.values(), text.items(), strict=True)
            return {word: as_written(f"{key}.{word}".lstrip("."), one, own) for one, (word, own) in both}
        if isinstance(value, list) and isinstance(text, list):
            return [as_written(key, *both) for both in zip(value, text, strict=True)]
        return text if value is not None and isinstance(text, str) and re.match(_KEYS_OF_TEXT, key) else value

    return as_written(key, parse_yaml(source, _UniqueKeyLoader), yaml.load(source, _TextLoader))


def _first_bytes(path: Path) -> bytes:
    """Enough to tell that it is too large, as when a corpus is given in a config's place."""
    if is_remote(path):  # Its size and its bytes may be of two versions, so a small one is fetched whole.
        return path.read_bytes() if path.stat().st_size <= MOST_CHARACTERS else read_range(path, 0, MOST_CHARACTERS + 1)
    with path.open("rb") as file:
        return file.read(MOST_CHARACTERS + 1)


def read_yaml_file(path: Path) -> dict[str, Any]:
    try:
        tree = _read_yaml(_first_bytes(path))
    except TooLarge as error:
        raise InputError(f"{path} is beyond the limits of a config: {error}. Make it smaller.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}. Fix the YAML there.") from None
    except (yaml.YAMLError, ValueError, OSError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold settings, each as `key: value`. See `maskwright recipes bert`.")
    return tree


def _read_file(path: Path) -> Settings:
    if not path.is_file():
        hint = f"A run's config is {path / 'config.yaml'}." if path.is_dir() else ""
        raise InputError(f"{path} is neither a recipe ({', '.join(recipes.names())}) nor a YAML file. {hint}".strip())
    tree = read_yaml_file(path)
    check_format_version(tree.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    # A section whose keys are all commented out reads as null.
    sections = {key.rpartition(".")[0] for key, _ in schema_fields()}
    settings = {key: value for key, value in flatten(tree).items() if value is not None or key not in sections}
    settings = with_task_prefixes(settings)
    check_keys(settings.keys() - {"format_version"}, f" in {path}")
    return settings


def parse_overrides(arguments: Sequence[str]) -> Settings:
    given: Settings = {}
    for key, value in map(_parse_override, arguments):
        mapping = next((name for name in MAPPING_KEYS if key.startswith(f"{name}.")), None)
        if mapping and isinstance(given.setdefault(mapping, {}), dict):
            given[mapping][key.removeprefix(f"{mapping}.")] = value
        else:
            given[key] = value
    return with_task_prefixes(given)


def _parse_override(argument: str) -> tuple[str, Any]:
    key, equals, text = argument.partition("=")
    if not equals:
        raise InputError(f"Expected key=value, but got `{argument}`. Quote a glob, so that the shell leaves it whole.")
    # Scalars stay text for the schema to convert, so that YAML cannot mistake a path for a date or an alias.
    if text.startswith(("[", "{")):
        try:
            return key, _read_yaml(text, key)
        except TooLarge as error:
            raise InputError(f"{key} is beyond the limits of a setting: {error}. Make it smaller.") from None
        except (yaml.YAMLError, ValueError):
            pass  # A glob, say.
    return key, None if text == "null" else text


def check_keys(keys: Iterable[str], where: str) -> None:
    known = list(dict(schema_fields()))
    for key in sorted(keys):
        if key in known:
            continue
        if inside := [name for name in known if name.startswith(f"{key}.")]:
            raise InputError(f"`{key}`{where} is a section. Set one of its keys: {', '.join(inside)}.")
        # A source's keys are the same in all three places, and `corpus` is the likely one.
        likely = [name for name in known if not name.startswith(SOURCE_KEYS[1:]) or name in SOURCE_KEYS]
        advice = did_you_mean(key, known if key.startswith(SOURCE_KEYS[1:]) else likely)
        raise InputError(f"Unknown key `{key}`{where}. {advice or '`maskwright recipes RECIPE` lists the keys.'}")


def _absolute(key: str, path: Any) -> Any:
    if not isinstance(path, str | int) or path == "":
        return path  # The schema refuses it.
    if "://" in str(path):
        if key in _LOCAL_KEYS:
            raise InputError(f"{key}={path} is a URL, and must be a local file. Copy it.")
        place(str(path))  # Refuses a scheme that we cannot use.
        return str(path).rstrip("/")
    return os.path.abspath(os.path.expanduser(str(path)))


def _resolve_places(settings: Settings) -> Settings:
    """Makes paths absolute, and hands a key such as `corpus.field` to every source."""
    settings = dict(settings)
    for key in PATH_KEYS:
        if key in settings:
            settings[key] = _absolute(key, settings[key])
    for key in SOURCE_KEYS:
        shared = {name[len(key) + 1 :]: settings.pop(name) for name in list(settings) if name.startswith(f"{key}.")}
        sources = [source | shared for source in as_sources(settings.get(key)) or ([{}] if shared else [])]
        settings[key] = [
            source | {name: _absolute(key, source.get(name)) for name in ("path", "parallel")} for source in sources
        ]
    return settings


def _validate(settings: Settings) -> Config:
    try:
        return Config.model_validate(nest(settings))
    except ValidationError as error:
        problems = error.errors()
    first, key = problems[0], _key_of(problems[0]["loc"])
    if first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
        raise InputError(f"{key}: {problem}" if key in settings else problem)
    if first["type"] == "extra_forbidden":
        section = key.partition(".")[0]
        where = f"{section}.kind={first['loc'][1]}" if section in ("objective", "model") else key
        raise InputError(f"`{first['loc'][-1]}` is not a setting of {where}. Remove it.")
    # A union reports once for each of its members.
    wanted = [problem["msg"] for problem in problems if _key_of(problem["loc"]) == key]
    shown = "" if isinstance(first["input"], dict) or key in PRIVATE_KEYS else f"={first['input']}"[:_LONGEST_SHOWN]
    raise InputError(f"{key}{shown} is not valid. {', or '.join(wanted).replace('or Input should be', 'or')}.")


def _key_of(location: tuple[int | str, ...]) -> str:
    """The dotted key within pydantic's location, which also holds list indices and union members."""
    known = list(dict(schema_fields()))
    key = ""
    for part in location:
        longer = f"{key}.{part}".lstrip(".")
        if any(name == longer or name.startswith(f"{longer}.") for name in known):
            key = longer
    return key
