"""The model for ERNIE 2.0's tasks."""

from training.models.masked_lm import MaskedLM


class ContinualLM(MaskedLM):
    pass
