"""Where an example is."""

from typing import NamedTuple


class Address(NamedTuple):
    pass_number: int
    shard: int
    row: int
