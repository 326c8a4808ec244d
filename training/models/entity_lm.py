"""The model for masked tokens and linked entities."""

from training.models.masked_lm import MaskedLM


class EntityLM(MaskedLM):
    pass
