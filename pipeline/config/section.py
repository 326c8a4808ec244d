"""What all sections of the config share. A field's docstring is its entry in the reference and in `recipes`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Chance = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
Auto = Literal["auto"]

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


Seconds = Annotated[Positive, BeforeValidator(_as_seconds)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
    )
