"""The objective of masked tokens and linked entities."""

from typing import Literal

from pipeline.config.objectives import PairedObjective


class EntityObjective(PairedObjective):
    kind: Literal["entities"]
    """`entities`: masked tokens and linked entities."""
