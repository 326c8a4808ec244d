"""Examples for ERNIE 2.0's tasks."""

from pipeline.samplers.pairs import PairSampler


class ContinualSampler(PairSampler):
    pass
