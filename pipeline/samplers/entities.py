"""Examples for masked tokens and linked entities."""

from pipeline.samplers.pairs import PairSampler


class EntitySampler(PairSampler):
    pass
