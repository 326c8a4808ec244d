"""Which steps each phase of a run takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from pipeline.config.schema import Config
from training.schedule import Horizon


@dataclass(frozen=True)
class Phase:
    index: int
    config: Config  # the settings in force
    steps: range  # counted from 0
    is_one_of_several: bool = False


def phases_of(config: Config, horizons: Sequence[Horizon]) -> list[Phase]:
    """An extension moves the boundaries that are still ahead, and lengthens the last phase."""
    reached = list(accumulate(config.phase_shares))[:-1]
    ends = [round(share * horizons[0].steps) for share in reached]
    for since, steps in horizons[1:]:
        ends = [end if end <= since else round(share * steps) for end, share in zip(ends, reached, strict=True)]
    bounds = [0, *ends, horizons[-1].steps]
    return [Phase(i, phase, range(*bounds[i : i + 2]), bool(ends)) for i, phase in enumerate(config.in_phases)]
