"""How the targets of the sampled examples lie together."""

from collections.abc import Iterator

import numpy as np

from pipeline.audit.figures import Figure, room_for_coins
from pipeline.audit.sample import Sample
from pipeline.config.objectives import BaseObjective, MaskedObjective, PermutationObjective
from pipeline.shards.marks import IN_ENTITY, IN_PHRASE, WORD

# For the maskings that take a unit whole: the mark that joins a word to the one before.
JOINING = {"word": 0, "phrase": IN_PHRASE, "entity": IN_ENTITY}
_FEWEST, _MOST = 0.5, 1.5  # times the runs that the recipe's span lengths would give


def span_figures(sample: Sample, objective: BaseObjective) -> Iterator[Figure]:
    """Drawn spans merge and are cut short, so only a fresh draw gives close bounds. The recipe gives wide ones."""
    sides = []
    for is_target in (sample.is_target, sample.fresh_shown >= 0):
        starts = sample.span_starts(is_target)
        is_single = starts & ~np.roll(is_target & ~starts, -1)
        sides.append(np.stack([sample.per_row(flags) for flags in (is_target, is_single, starts)]))
    stored, fresh = sides
    if stored.any() and fresh.any():
        yield Figure.of_twins("span_length", stored[[0, 2]], fresh[[0, 2]])
        yield Figure.of_twins("one_token_spans", stored[1:], fresh[1:], most=1)
    if stored.any() and isinstance(objective, MaskedObjective | PermutationObjective):
        yield _runs(sample, objective)


def unit_starts(sample: Sample, joining: int | None) -> np.ndarray:
    """[T]: where a unit starts. Without a joining mark, each token is one."""
    return sample.is_text if joining is None else sample.is_text & (sample.marks & (WORD | joining) == WORD)


def _runs(sample: Sample, objective: MaskedObjective | PermutationObjective) -> Figure:
    """Runs of targets for each unit that is a target: 1 over the mean span, less the spans that touch."""
    joining, weights, parts = _span_law(objective)
    mean = np.average(np.arange(1, len(weights) + 1), weights=weights)
    starts = unit_starts(sample, joining)
    runs = sample.per_row(sample.span_starts(sample.is_target))
    units, chosen = sample.per_row(starts), np.maximum(runs, sample.per_row(starts & sample.is_target))
    apart = (chosen / mean * (1 - chosen / np.maximum(1, units)).clip(0)).sum()
    room = room_for_coins(np.full(chosen.sum(), 0.5), np.ones(chosen.sum(), np.int64))
    most = _MOST * chosen.sum() / mean + parts * np.count_nonzero(chosen)  # A budget cuts the last span short.
    below, above = (1 - _FEWEST) * apart + room, most - apart + room
    return Figure.of_share("spans_per_unit", runs.sum(), apart, int(chosen.sum()), below, above)


def _span_law(objective: MaskedObjective | PermutationObjective) -> tuple[int | None, np.ndarray, int]:
    """From the papers: what joins a unit, the weights of spans of 1, 2, … units, and the budgets in an example."""
    if isinstance(objective, PermutationObjective):
        return None, 1 / np.arange(1, 6), 2
    if objective.masking == "span":
        return 0, (1 - (objective.span_stop or 0.2)) ** np.arange(objective.span_words or 10), 1
    return JOINING.get(objective.masking), np.array([0.8, 0.1, 0.1] if objective.masking == "ngram" else [1]), 1
