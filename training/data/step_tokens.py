"""How many tokens a step has on average, which turns a token budget into steps."""

from collections.abc import Sequence
from statistics import fmean
from typing import cast

import numpy as np

from pipeline.config.schema import Config
from pipeline.ragged import Ragged
from pipeline.run.folder import RunFolder
from pipeline.sampling.build import build_sampler
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.strided_sample import spread_over

_SHARDS_TO_COUNT = 16


def tokens_per_step(config: Config, manifest: Manifest) -> list[float]:
    """Returns the mean number of tokens in a global batch of each phase of pretraining, as the run logs them."""
    return [
        phase.train.batch_size * _tokens_per_example(phase, manifest, Dataset("train", index))
        for index, phase in enumerate(config.in_phases)
    ]


def _tokens_per_example(phase: Config, manifest: Manifest, dataset: Dataset) -> float:
    if phase.objective.ONE_TASK_PER_STEP:
        mix = [(float(part.share), part.sources) for part in manifest.task_shares(dataset.phase)]
    else:
        mix = [(weight, [source]) for source, weight in enumerate(phase.source_weights)]
    mix = [(weight, sources) for weight, sources in mix if weight] or [(1.0, manifest.sources_of(dataset))]
    lengths = [_mean_length(phase, manifest, dataset, sources) for _, sources in mix]
    return fmean(lengths, [weight for weight, _ in mix])


def _mean_length(phase: Config, manifest: Manifest, dataset: Dataset, sources: Sequence[int]) -> float:
    totals = [own for source, own in manifest.by_source(dataset).items() if source in sources]
    if all(own.example_tokens is not None for own in totals):
        return sum(own.example_tokens or 0 for own in totals) / sum(own.stored_examples for own in totals)
    run, shards = RunFolder.of(phase), manifest.dataset(dataset)  # Older data lacks the count.
    parts = list(spread_over(shards[np.isin(shards.sources, sources)], _SHARDS_TO_COUNT))
    sampler = build_sampler(manifest.config, manifest.load_tokenizer(run), dataset)
    tokens = sum(
        sampler.count_tokens(sampler.lay_out(shard.open(run.shards), cast(Ragged, columns["ranges"])), columns)
        for shard, part in parts
        for columns in part.file.read(run.shards)
    )
    return tokens / sum(sum(part.file.rows) for _, part in parts)
