"""Choosing the order of a dataset's examples."""

import numpy as np

from pipeline.rng import derive_key
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from training.data.lane_order import BlockOrder, LaneOrder
from training.data.lanes import Mix
from training.data.position import Bookmark
from training.data.reading_order import ReadingOrder, ShardSizes
from training.data.task_order import TaskOrder


def training_order(
    manifest: Manifest, phase: int, batch_size: int, bookmark: Bookmark | None = None
) -> ReadingOrder | LaneOrder | TaskOrder:
    """Returns the order of a phase's training examples, from `bookmark` or else from the start of the data."""
    dataset = Dataset("train", phase)
    if manifest.config.tasks:
        return TaskOrder(manifest.dataset(dataset).rows[:, 0].tolist(), batch_size, manifest.config.seed)
    return pretraining_order(manifest, phase, batch_size, bookmark or Bookmark())


def pretraining_order(manifest: Manifest, phase: int, batch_size: int, bookmark: Bookmark) -> ReadingOrder | LaneOrder:
    """Returns the order in which a phase reads on from a bookmark."""
    dataset, config = Dataset("train", phase), manifest.config.in_phases[phase]
    if bookmark.version == 1:
        return lane_order(manifest, dataset, batch_size)
    shards = manifest.dataset(dataset)
    sizes = ShardSizes(shards.rows, shards.tokens)
    block = max(batch_size, config.rows_together) if config.objective.ONE_TASK_PER_STEP else None
    start, strand_length = bookmark.position(len(shards)), config.objective.examples_per_strand
    mix = mix_of(manifest, phase)
    return ReadingOrder(sizes, mix, start, batch_size, config.seed, strand_length, block, config.rows_together)


def lane_order(manifest: Manifest, dataset: Dataset, batch_size: int, source: int | None = None) -> LaneOrder:
    """Returns the order of a dataset's examples that has no reading position, from all sources or from one."""
    config = manifest.config.in_phases[dataset.phase]
    shards = manifest.dataset(dataset)
    counts, sources = shards.rows, shards.sources
    is_later_phase = dataset.split == "train" and dataset.phase
    seed = derive_key(config.seed, str(dataset)) if is_later_phase else config.seed
    strand_length = 1 if config.tasks else config.objective.examples_per_strand
    mix = mix_of(manifest, dataset.phase) if dataset.split == "train" else []
    if source is not None:
        counts, mix = counts * (sources == source)[:, None], [(1.0, np.flatnonzero(sources == source))]
    # Validation reads a row at a time, and keeps only the rows that interact together.
    if config.objective.ONE_TASK_PER_STEP:
        return BlockOrder(counts, batch_size, max(batch_size, config.rows_together), seed, mix)
    return LaneOrder(counts, batch_size, seed, strand_length, mix)


def mix_of(manifest: Manifest, phase: int) -> Mix:
    """Returns the weight and the shards of each source or task in a phase, or nothing if all are read as one."""
    dataset, phases = Dataset("train", phase), manifest.config.in_phases
    sources = manifest.dataset(dataset).sources
    if phases[phase].objective.ONE_TASK_PER_STEP:
        return [(part.share, np.flatnonzero(np.isin(sources, part.sources))) for part in manifest.task_shares(phase)]
    weights = phases[phase].source_weights
    if not weights and any(earlier.source_weights for earlier in phases[:phase]):  # Their epochs now end apart.
        weights = [manifest.totals(dataset, source)["examples"] for source in range(len(manifest.config.corpus))]
    return [(weight, np.flatnonzero(sources == index)) for index, weight in enumerate(weights)]
