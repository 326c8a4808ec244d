"""Settings as dotted keys, such as `train.lr`."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic.fields import FieldInfo

from pipeline.config.docstrings import documented_fields
from pipeline.config.kinds import model_kinds, objective_kinds
from pipeline.config.schema import Config
from pipeline.config.section import WITH_TEXT, Section
from pipeline.config.source import WEIGHTS_KEY

Settings = dict[str, Any]

# A source may be written as a mapping, but it is one value and not a section.
SOURCE_KEYS = ("corpus", "data.valid", "curate.exclude")
# A source's own filters may be given whole, since `{}` says that it has none.
_FILTER_KEYS = tuple(f"{key}.curate" for key in SOURCE_KEYS)
# Their names are the user's own. A later layer adds to them, and does not replace them.
MAPPING_KEYS: tuple[str, ...] = ("launch.env", "launch.volumes", "launch.pod_patch", "launch.node_selector")
MAPPING_KEYS += ("launch.preprocess.pod_patch", "launch.preprocess.node_selector", "launch.withheld")
MAPPING_KEYS += ("train.deepspeed", "evals.label_words", "embedding.prompts")
_WEIGHTS = FieldInfo(
    default=None,
    description="The data mixture, as weights by the sources' names, such as `{web: 0.3, code: 0.7}`. It replaces "
    "every source's `weight`, so a source that it does not name is not read. A phase may set it.",
)
_KINDS = {"objective": objective_kinds, "model": model_kinds}


def flatten(tree: dict[str, Any], prefix: str = "") -> Settings:
    """Returns nested settings by dotted key. Sources, and mappings of the user's own names, stay whole."""
    settings: Settings = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in (*SOURCE_KEYS, *_FILTER_KEYS, *MAPPING_KEYS, WEIGHTS_KEY):
            settings |= flatten(value, f"{key}.")
        else:
            settings[key] = value
    return settings


def nest(settings: Settings) -> dict[str, Any]:
    """Returns settings by dotted key as nested mappings."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def settings_of(config: Config) -> Settings:
    """Returns all of a config's settings by dotted key, those that may hold a secret included."""
    return flatten(config.model_dump(mode="json", context=WITH_TEXT))


def sections_in(annotation: Any) -> list[type[Section]]:
    """Returns the section classes that a type annotation mentions."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def schema_fields(
    section: type[Section] = Config, prefix: str = "", documented: bool = False
) -> Iterator[tuple[str, FieldInfo]]:
    """Yields every key and its field, in the schema's order. A key that several kinds share comes once for each.

    With `documented`, the fields have their docstrings as descriptions.
    """
    for name, field in (documented_fields(section) if documented else section.model_fields).items():
        key = f"{prefix}{name}"
        children = list(dict.fromkeys(_KINDS[key]().values())) if key in _KINDS else sections_in(field.annotation)
        if not children or key in (*SOURCE_KEYS, *_FILTER_KEYS, "tasks", "evals"):
            yield key, field
        for child in children:
            yield from schema_fields(child, f"{key}.", documented)
        if key == "corpus":
            yield WEIGHTS_KEY, _WEIGHTS
