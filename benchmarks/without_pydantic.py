"""Builds a recipe's config where pydantic is missing, as it is from many GPU images.

The stand-in gives the config classes their defaults and validates nothing, which a recipe as it comes does not need.
"""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, ClassVar, get_args

HAS_PYDANTIC = importlib.util.find_spec("pydantic") is not None


class _Unvalidated:
    model_fields: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        cls.model_fields = cls.model_fields | dict.fromkeys(cls.__annotations__)

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def model_copy(self, update: dict[str, Any]) -> Any:
        return type(self)(**vars(self) | update)


def _field(default: Any = None, default_factory: Any = None, **_: Any) -> Any:
    return default_factory() if default_factory else default


class _Inert:
    """Any other name: a type, a marker in an annotation, or a decorator that changes nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, function: Any) -> Any:
        return function


@contextmanager
def pydantic_or_stand_in() -> Iterator[None]:
    """Around our imports alone, so that no other library takes the stand-in for the real thing."""
    names = () if HAS_PYDANTIC else ("pydantic", "pydantic.fields", "pydantic_core")
    before = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    for name in names:
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(BaseModel=_Unvalidated, Field=_field, __getattr__=_inert, __path__=[])
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(before)


def _inert(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Inert


def recipe_config(recipe: str, changes: dict[str, Any]) -> Any:
    """At the size `base`, in one phase. `changes` has dotted keys."""
    with pydantic_or_stand_in():
        from pipeline import recipes
        from pipeline.config.kinds import Objective
        from pipeline.config.model import TransformerConfig
        from pipeline.config.schema import Config, DataConfig, TokenizerConfig, TrainConfig

    settings = recipes.load(recipe).settings_at("base") | changes
    kinds = {get_args(kind.__annotations__["kind"])[0]: kind for kind in get_args(get_args(Objective)[0])}
    sections = {"objective": kinds[settings["objective.kind"]], "model": TransformerConfig}
    sections |= {"tokenizer": TokenizerConfig, "data": DataConfig, "train": TrainConfig}
    by_section: dict[str, dict[str, Any]] = {name: {} for name in sections}
    for key, value in settings.items():
        if key.count(".") == 1:  # The optimizer's lie deeper, and no model reads them.
            section, name = key.split(".")
            by_section.get(section, {})[name] = value
    return Config(recipe=recipe, **{name: section(**by_section[name]) for name, section in sections.items()})
