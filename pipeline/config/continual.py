"""The objective of ERNIE 2.0's tasks."""

from typing import Literal

from pipeline.config.objectives import MaskedObjective


class ContinualObjective(MaskedObjective):
    kind: Literal["continual"]
    """`continual`: ERNIE 2.0's tasks."""
