"""A few of many, to look at."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def spread_over(items: Sequence[Item], most: int) -> Sequence[Item]:
    """At a fixed stride from the first. Some models' initial weights depend on which these are."""
    return items[:: -(-len(items) // most) or 1]
