"""Samplers turn stored documents into examples. A new objective adds a module and a line here."""

from pipeline.config.schema import Config
from pipeline.samplers.base import Sampler
from pipeline.samplers.packing import PackedSampler
from pipeline.samplers.pairs import PairSampler
from pipeline.tokenizer.base import Tokenizer

_SAMPLERS: dict[str, type[Sampler]] = {"mlm": PackedSampler, "mlm_nsp": PairSampler}


def build_sampler(config: Config, tokenizer: Tokenizer, dataset: str) -> Sampler:
    return _SAMPLERS[config.objective.kind](config, tokenizer, dataset)
