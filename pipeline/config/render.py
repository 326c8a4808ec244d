"""A config as YAML, and the config reference. Both take their words from the schema."""

import textwrap
from collections.abc import Sequence
from typing import Any

import yaml
from pydantic.fields import FieldInfo

from pipeline import recipes
from pipeline.config.load import DISPLACED_KEYS, FORMAT_VERSION, load_config
from pipeline.config.schema import Config
from pipeline.config.tree import schema_fields, settings_of


def as_yaml(config: Config) -> str:
    tree = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json")}
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def describe_recipe(name: str, overrides: Sequence[str]) -> str:
    """Commented YAML that serves as a config file."""
    recipe = recipes.load(name)
    config = load_config(name, overrides)
    # Left in force, these would keep an edit of `size` or `pretrained` from taking effect.
    commented_out = (recipe.sized_keys | DISPLACED_KEYS) - {override.partition("=")[0] for override in overrides}
    descriptions = _descriptions()
    lines = [f"# {recipe.summary}", "# Commented-out values are in force too: they follow from other settings.", ""]
    open_sections: list[str] = []
    for key, value in settings_of(config).items():
        *sections, name = key.split(".")
        for depth, section in enumerate(sections):
            if open_sections[: depth + 1] != sections[: depth + 1]:
                lines += ["", f"{'  ' * depth}{section}:"]
        open_sections = sections
        indent = "  " * len(sections)
        lines += textwrap.wrap(descriptions[key], 100, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
        lines.append(f"{indent}{'# ' if key in commented_out else ''}{name}: {_inline(value)}")
    return "\n".join(lines) + "\n"


def _inline(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**30).strip()[1:-1]


def _descriptions() -> dict[str, str]:
    parts: dict[str, dict[str, None]] = {}
    for key, field in schema_fields():
        parts.setdefault(key, {})[" ".join((field.description or "").split())] = None
    return {key: " ".join(sentences) for key, sentences in parts.items()}


_INTRODUCTION = """\
# Config reference

<!-- `make docs` writes this page from pipeline/config/schema.py and the recipes. -->

`CONFIG` is a recipe's name, or a YAML file that begins `recipe: NAME`. Later layers win: the recipe, its
`model.size`, the file, then `key=value` arguments. `null` unsets a key, and lists are written `[a, b]`. Relative paths
start from the working folder. An unknown key, or one that cannot take effect, is an error.

```yaml
recipe: bert
corpus:
  - wiki/*.jsonl.gz
  - {path: books, layout: file}
output: runs/bert
model: {size: small}
train: {steps: 50000}
```

`maskwright recipes bert model.size=tiny` prints every value in force. The tables give them at `model.size=base`.
"""


def reference() -> str:
    configs = {name: settings_of(load_config(name)) for name in recipes.names()}
    fields = dict(schema_fields())
    lines = [_INTRODUCTION, "## Keys", "", *_table_head("Key", *configs, "Meaning")]
    for key, description in _descriptions().items():
        if not key.startswith("data.valid."):
            values = [_cell(key, settings, fields[key]) for settings in configs.values()]
            lines.append(f"| `{key}` | {' | '.join(values)} | {description} |")
    for name in configs:
        recipe = recipes.load(name)
        sized = [settings_of(load_config(name, [f"model.size={size}"])) for size in recipe.sizes]
        lines += ["", f"## Sizes of `{name}`", "", *_table_head("Key", *recipe.sizes)]
        for key in (key for key in fields if key in recipe.sized_keys):
            lines.append(f"| `{key}` | {' | '.join(_cell(key, settings, fields[key]) for settings in sized)} |")
    return "\n".join(lines)


def _table_head(*titles: str) -> list[str]:
    return [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]


def _cell(key: str, settings: dict[str, Any], field: FieldInfo) -> str:
    value = field.default if key.startswith("corpus.") and not field.is_required() else settings.get(key)
    return "" if value in (None, []) else f"`{_inline(value)}`"


if __name__ == "__main__":
    print(reference())
