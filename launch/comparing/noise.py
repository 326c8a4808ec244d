"""Whether two members differ by more than their seeds do."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from statistics import fmean, stdev
from typing import Self

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None  # of the sample; a single seed has none
    values: list[float]

    @classmethod
    def of(cls, values: Sequence[float]) -> Self | None:
        return cls(fmean(values), stdev(values) if values[1:] else None, list(values)) if values else None


@dataclass(frozen=True)
class Difference:
    measure: str
    better: str
    worse: str
    difference: float
    margin: float | None  # None where either has a single seed
    within_noise: bool | None


def differences(measure: str, spreads: Mapping[str, Spread], is_loss: bool) -> Iterator[Difference]:
    """Of every pair, by Tukey's range test: were the members all alike, 1 measure in 20 would show a difference."""
    repeated = [one for one in spreads.values() if one.std is not None]
    freedom = sum(len(one.values) - 1 for one in repeated)
    squares = sum((value - one.mean) ** 2 for one in repeated for value in one.values)
    best_first = sorted(spreads.items(), key=lambda item: item[1].mean, reverse=not is_loss)
    for (better, first), (worse, second) in combinations(best_first, 2):
        gap, margin = abs(first.mean - second.mean), None
        if first.std is not None and second.std is not None:
            error = math.sqrt(squares / freedom / 2 * (1 / len(first.values) + 1 / len(second.values)))
            margin = _critical_range(len(repeated), freedom) * error
        yield Difference(measure, better, worse, gap, margin, None if margin is None else gap <= margin)


@cache
def _critical_range(members: int, freedom: int) -> float:
    from scipy.stats import studentized_range

    return float(studentized_range.ppf(_CONFIDENCE, members, freedom))
