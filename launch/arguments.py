"""The `key=value` arguments of commands that take only a few keys."""

import re
from collections.abc import Collection, Sequence

from pipeline.errors import InputError


def split_settings(
    arguments: Sequence[str], command: str, bare: str, own: Collection[str], prefixes: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """The command's `own` keys, and the config's keys that begin with `prefixes`. A path alone is the key `bare`."""
    values, settings = {}, []
    for argument in arguments:
        key, _, value = (argument if "=" in argument else f"{bare}={argument}").partition("=")
        if key in own:
            values[key] = value
        elif key in prefixes or key.partition(".")[0] in prefixes:
            settings.append(f"{key}={value}")
        else:
            raise InputError(f"`{command}` takes {', '.join([*prefixes, *own])}; not `{key}`.")
    return values, settings


def layer_numbers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"-?\d+(, ?-?\d+)*", numbers := text.removeprefix("[").removesuffix("]")):
        raise InputError(f"`{text}` is no list of layers. Give numbers, such as -1 or 4,8,12.")
    return list(map(int, numbers.split(",")))
