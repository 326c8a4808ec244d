"""How many targets the sampled examples have, how they are shown, and how they lie together."""

from collections.abc import Iterator

import numpy as np

from pipeline.audit.figures import Figure, room_for_coins
from pipeline.audit.sample import Sample
from pipeline.audit.span_figures import JOINING, span_figures, unit_starts
from pipeline.config.objectives import FragmentObjective, PermutationObjective
from pipeline.samplers.base import Sampler
from pipeline.samplers.masked import AT_RANDOM, NEAREST_WITH_SPECIALS, UP, MaskedSampler
from pipeline.shards.marks import WORD


def target_figures(sample: Sample, sampler: Sampler) -> Iterator[Figure]:
    yield Figure.of_rule("overlong_examples", sample.lengths > sampler.seq_len)
    if isinstance(sampler, MaskedSampler) and not sampler.objective.masks:
        yield Figure.of_rule("unwanted_targets", sample.is_target)
    elif isinstance(sampler, MaskedSampler):
        yield from _masked(sample, sampler)
    elif isinstance(sampler.objective, FragmentObjective):
        yield from _fragment(sample, sampler)
    elif isinstance(sampler.objective, PermutationObjective):
        yield from _permuted(sample, sampler)
    yield from span_figures(sample, sampler.objective)


def _masked(sample: Sample, sampler: MaskedSampler) -> Iterator[Figure]:
    masking, is_target = sampler.objective.masking, sample.is_target
    joining = JOINING.get(masking)
    starts = unit_starts(sample, joining)
    units = np.cumsum(starts)[sample.is_text] - 1
    sizes, chosen = np.bincount(units), np.bincount(units, is_target[sample.is_text])
    if masking in ("basic", "phrase", "entity"):
        yield Figure.of_coins("mask_rate", is_target.sum(), np.full(len(sizes), sampler.objective.mask_rate), sizes)
    else:
        # A row may fall short of its count only by less than the shortest unit that it passed over.
        shortest = np.full(len(sample.lengths), sampler.seq_len + 1)
        np.minimum.at(shortest, sample.rows[starts][chosen == 0], sizes[chosen == 0])
        shortfall = np.where(shortest > sampler.seq_len, 0, shortest - 1)
        yield from _counts(sample, _budgets(sample, sampler), shortfall, sample.is_text.sum())
    yield Figure.of_rule("special_targets", ~sample.is_text[is_target])
    if joining is not None:
        yield Figure.of_rule("split_units", (chosen < sizes)[chosen > 0])
    if masking != "span":
        yield from _fates(sample, sampler, is_target, 1 / sampler.tokenizer.vocab_size, sampler.DRAWS_SPECIALS)
        return
    # A span has one fate, so it counts once. Its random tokens follow their frequency in the shard.
    first, is_masked = sample.span_starts(is_target), sample.shown == sampler.tokenizer.specials.mask
    yield from _fates(sample, sampler, first, sample.frequencies[first], draws_mask=False)
    spans = np.cumsum(first)[is_target] - 1
    masked = np.bincount(spans, is_masked[is_target])
    yield Figure.of_rule("partly_masked_spans", (masked > 0) & (masked < np.bincount(spans)))
    yield Figure.of_rule("spans_from_mid_word", sample.marks[first] & WORD == 0)


def _budgets(sample: Sample, sampler: MaskedSampler) -> np.ndarray:
    """[rows] targets, with a fraction where they are rounded at random."""
    objective, text = sampler.objective, sample.per_row(sample.is_text)
    wanted = objective.mask_rate * (sample.lengths if sampler.ROUNDING == NEAREST_WITH_SPECIALS else text)
    if sampler.ROUNDING != AT_RANDOM:
        wanted = np.ceil(wanted - 1e-9) if sampler.ROUNDING == UP else np.maximum(1, np.rint(wanted))
    return np.minimum(np.minimum(wanted, text), objective.max_predictions or sampler.seq_len)


def _fragment(sample: Sample, sampler: Sampler[FragmentObjective]) -> Iterator[Figure]:
    wanted = sampler.objective.fragment_tokens or np.rint((sampler.objective.fragment_rate or 0) * sample.lengths)
    # Any token but the opening [CLS] may be in the fragment.
    yield from _counts(sample, np.clip(wanted, 1, sample.lengths - 1), 0, sample.lengths.sum())
    yield from _fates(sample, sampler, sample.is_target, 1 / sampler.tokenizer.vocab_size, draws_mask=True)


def _permuted(sample: Sample, sampler: Sampler[PermutationObjective]) -> Iterator[Figure]:
    budget, reused = round(sampler.objective.mask_rate * sampler.seq_len), sampler.objective.reused(sampler.seq_len)
    in_reused = sample.per_row(sample.is_target & (sample.positions < reused))
    # A draw that falls on one of the two [SEP]s or on [CLS] gives no target. They all come after the reused part.
    yield from _counts(sample, np.full(len(sample.lengths), budget), 3, sample.lengths.sum())
    yield Figure.of_rule("miscounted_memories", in_reused != -(-budget * reused // sampler.seq_len))


def _counts(sample: Sample, budgets: np.ndarray, shortfall: np.ndarray | int, tokens: int) -> Iterator[Figure]:
    """Each row has its budget of targets, rounded either way, or up to `shortfall` fewer."""
    counts, shortfall = sample.per_row(sample.is_target), np.minimum(shortfall, np.ceil(budgets))
    room = room_for_coins(budgets % 1, np.ones(len(budgets), np.int64))
    yield Figure.of_share("mask_rate", counts.sum(), budgets.sum(), int(tokens), room + np.sum(shortfall), room)
    yield Figure.of_rule("miscounted_examples", (counts < np.floor(budgets) - shortfall) | (counts > np.ceil(budgets)))


def _fates(
    sample: Sample, sampler: Sampler, drawn: np.ndarray, same: np.ndarray | float, draws_mask: bool
) -> Iterator[Figure]:
    """80/10/10 at the `drawn` tokens. A random token may be the mask, or by chance `same` the token itself."""
    shown, tokenizer = sample.shown[drawn], sampler.tokenizer
    if not len(shown):
        return
    masked, kept = (shown == tokenizer.specials.mask).sum(), (shown == sample.tokens[drawn]).sum()
    mask_chance = np.full(len(shown), 0.8 + 0.1 * draws_mask / tokenizer.vocab_size)
    keep_chance = np.full(len(shown), 0.1) * (1 + same)
    yield Figure.of_coins("masked", masked, mask_chance)
    yield Figure.of_coins("replaced", len(shown) - masked - kept, 1 - mask_chance - keep_chance)
    yield Figure.of_coins("kept", kept, keep_chance)
    yield Figure.of_rule("unknown_ids", shown >= tokenizer.vocab_size)
