"""Reading settings from YAML files and from `key=value` arguments."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from pipeline import recipes
from pipeline.config.finetuning import with_task_prefixes
from pipeline.config.source import WEIGHTS_KEY
from pipeline.config.tree import (
    MAPPING_KEYS,
    Settings,
    flatten,
    schema_fields,
)
from pipeline.config.validation import check_keys
from pipeline.errors import InputError
from pipeline.io.nested import MOST_CHARACTERS, TooLarge, parse_yaml
from pipeline.io.paths import is_remote, read_range
from pipeline.io.storage import check_format_version

FORMAT_VERSION = 2
_KEYS_OF_TEXT = (
    r"launch\.(?!.*(pod_patch|tolerations))|(tasks\.|evals\.)?(labels|label_words|name|columns)|tokenizer\.add_"
    r"|embedding\.(default_)?prompt"
)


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
    """Returns the mapping in a YAML file, and raises InputError if it is malformed or too large."""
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


def read_settings(path: Path) -> Settings:
    """Returns a config file's settings by dotted key, and refuses unknown keys."""
    if not path.is_file():
        hint = f"A run's config is {path / 'config.yaml'}." if path.is_dir() else ""
        raise InputError(f"{path} is neither a recipe ({', '.join(recipes.names())}) nor a YAML file. {hint}".strip())
    tree = read_yaml_file(path)
    check_format_version(tree.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    # A section whose keys are all commented out reads as null.
    sections = {key.rpartition(".")[0] for key, _ in schema_fields()}
    settings = {key: value for key, value in flatten(tree).items() if value is not None or key not in sections}
    settings = with_task_prefixes(settings)
    if recipe := settings.get("recipe"):  # Without its plug-in, a method's keys would only be unknown.
        recipes.load(str(recipe))
    check_keys(settings.keys() - {"format_version"}, f" in {path}")
    return settings


def parse_overrides(arguments: Sequence[str]) -> Settings:
    """Returns the settings that `key=value` arguments give, by dotted key."""
    given: Settings = {}
    for key, value in map(_parse_override, arguments):
        mapping = next((name for name in (*MAPPING_KEYS, WEIGHTS_KEY) if key.startswith(f"{name}.")), None)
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
