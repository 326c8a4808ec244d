"""Which steps each phase of a run takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from pipeline.config.schema import Config
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest import Manifest
from training.schedule import Horizon


@dataclass(frozen=True)
class Phase:
    index: int
    config: Config  # the settings in force
    steps: range  # counted from 0
    is_one_of_several: bool = False


def in_steps(config: Config, manifest: Manifest) -> Config:
    """Turns epochs into steps."""
    if not (config.train.epochs or config.train.eval_every == "epoch"):
        return config
    if config.tasks:  # No batch holds two tasks.
        per_epoch: float = sum(-(-part.file.rows[0] // config.train.batch_size) for _, part in manifest.dataset(TRAIN))
    else:
        per_epoch = 1 / sum(
            share * phase.train.batch_size / manifest.totals(Dataset("train", index))["examples"]
            for index, (share, phase) in enumerate(zip(config.phase_shares, config.in_phases, strict=True))
        )
    if config.train.eval_every == "epoch":
        config = config.updated("train", eval_every=math.ceil(per_epoch))
    if config.train.epochs:
        config = config.updated("train", steps=math.ceil(round(config.train.epochs * per_epoch, 6)), epochs=None)
    return config


def phases_of(config: Config, horizons: Sequence[Horizon]) -> list[Phase]:
    """An extension moves the boundaries that are still ahead, and lengthens the last phase."""
    reached = list(accumulate(config.phase_shares))[:-1]
    ends = [round(share * horizons[0].steps) for share in reached]
    for since, steps in horizons[1:]:
        moved = (max(since, round(share * steps)) for share in reached)  # A fork may be shorter than its parent.
        ends = [end if end <= since else new for end, new in zip(ends, moved, strict=True)]
    bounds = [0, *ends, horizons[-1].steps]
    return [Phase(i, phase, range(*bounds[i : i + 2]), bool(ends)) for i, phase in enumerate(config.in_phases)]
