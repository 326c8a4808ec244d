"""What all sections of the config share. A field's docstring is its entry in the reference and in `recipes`."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, Literal, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SerializationInfo, model_serializer

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Chance = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
Auto = Literal["auto"]

_SUFFIXES = {"k": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12, "P": 10**15, "E": 10**18}
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNIT = r"(\d+(?:\.\d+)?) ?([dhms]) ?"


def _as_seconds(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"-?[\d.]+", value):
        return value
    if re.fullmatch(f"(?:{_WITH_UNIT})+", value):
        return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_WITH_UNIT, value))
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), _UNIT_SECONDS.values(), strict=True))
    raise ValueError(f"`{value}` is not a duration. Write it like 90s, 45m, 1h30m, 12:00:00 or 2-00:00:00.")


def _as_number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(rf"(-?[\d_]+(?:\.\d+)?(?:[eE][+-]?\d+)?) ?([{''.join(_SUFFIXES)}]?)", value)):
        raise ValueError(f"`{value}` is not a number. Write it like 1e12, 50M, 300B or 1.5T.")
    return float(Decimal(found[1]) * _SUFFIXES.get(found[2], 1))


Seconds = Annotated[Positive, BeforeValidator(_as_seconds)]
Amount = Annotated[Positive, BeforeValidator(_as_number)]
LargeCount = Annotated[int, Field(ge=1), BeforeValidator(_as_number)]


class Section(BaseModel):
    """The base class of the config's sections, which are frozen and refuse unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
    )


WITH_TEXT = {"with_text": True}


class SiteSection(Section):
    """A section that says where the work is done. Any text in it may hold a secret, whatever it is called.

    As JSON, and so in every checkpoint, manifest and report, it has only its numbers and its fixed choices. A dump
    with `context=WITH_TEXT` has all of it.
    """

    @model_serializer(mode="wrap", when_used="json")
    def _without_text(self, dump: Callable[[Any], dict[str, Any]], info: SerializationInfo) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if info.context == WITH_TEXT or self._is_plain(name)}

    def _is_plain(self, name: str) -> bool:
        is_choice = get_origin(type(self).model_fields[name].annotation) is Literal
        return is_choice or isinstance(getattr(self, name), int | float | SiteSection)
