"""A recipe is a YAML file in this folder: a method's settings, and what each `model.size` changes in them."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from pipeline.config.tree import Settings, flatten
from pipeline.errors import InputError

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str
    settings: Settings
    sizes: dict[str, Settings]

    @property
    def sized_keys(self) -> set[str]:
        return {key for changes in self.sizes.values() for key in changes}

    def settings_at(self, size: str) -> Settings:
        if size not in self.sizes:
            raise InputError(f"model.size={size} is not a size of {self.name}. Choose from {', '.join(self.sizes)}.")
        return self.settings | self.sizes[size]


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def load(name: str) -> Recipe:
    if name not in names():
        raise InputError(f"There is no recipe `{name}`. Choose from {', '.join(names())}.")
    tree = yaml.safe_load((_FOLDER / f"{name}.yaml").read_bytes())
    summary, sizes = tree.pop("summary"), tree.pop("sizes")
    return Recipe(name, summary, flatten(tree), {size: flatten(changes) for size, changes in sizes.items()})
