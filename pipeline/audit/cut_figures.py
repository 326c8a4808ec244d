"""The balance of the sampled passes' labels, and whether labels and ranges are what the method says."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.audit.figures import Figure, room_for_coins
from pipeline.audit.sample import StoredPass
from pipeline.audit.sentence_figures import sentence_figures
from pipeline.audit.task_figures import task_figures
from pipeline.config.objectives import (
    KnowledgeObjective,
    PairedObjective,
    PairObjective,
    PermutationObjective,
    UnifiedObjective,
    random_pair_label,
)
from pipeline.config.recurrent import BidirectionalObjective, TranslationObjective
from pipeline.ragged import Ragged
from pipeline.samplers.base import Sampler
from pipeline.samplers.continual import ContinualSampler
from pipeline.samplers.example import NO_LABEL
from pipeline.samplers.sentences import SentenceTasksSampler
from pipeline.shards.marks import PARAGRAPH

_MODES = ("bidirectional", "left_to_right", "right_to_left", "sequence_to_sequence")


def cut_figures(passes: Sequence[StoredPass], sampler: Sampler) -> Iterator[Figure]:
    if isinstance(sampler, ContinualSampler):
        yield from task_figures(passes, sampler)
        return
    if isinstance(sampler, SentenceTasksSampler):
        yield from sentence_figures(passes, sampler)
        return
    if not isinstance(sampler.objective, PairedObjective | PermutationObjective):
        yield _reads(passes, sampler)
        return
    yield from _random_pairs(passes, sampler)
    if isinstance(sampler.objective, KnowledgeObjective):
        yield from _dialogues(passes)
    if isinstance(sampler.objective, UnifiedObjective):
        yield from _modes(passes, sampler.objective)
    if isinstance(sampler.objective, PairObjective):
        yield from _openings(passes, sampler)
    if isinstance(sampler.objective, PairedObjective):
        random = random_pair_label(sampler.objective)
        yield Figure.of_rule("mislabelled_pairs", np.concatenate([_mislabelled(one, random) for one in passes]))


def _reads(passes: Sequence[StoredPass], sampler: Sampler) -> Figure:
    """With no partners to draw, a pass reads each token once in each direction, but for translations too long."""
    read = sum(int(one.columns["ranges"].values[:, 2].sum()) for one in passes)
    stored = due = sum(int(one.store.tokens.lengths[one.documents].sum()) for one in passes)
    if isinstance(sampler.objective, TranslationObjective):
        due = sum(_fitting_pairs(one, sampler.seq_len) for one in passes)
    expected = (1 + isinstance(sampler.objective, BidirectionalObjective)) * due / stored
    return Figure("reads_per_token", read / stored, expected, expected, expected, stored)


def _fitting_pairs(stored: StoredPass, seq_len: int) -> int:
    """The tokens of the documents that have two lines, and room for three special tokens."""
    store = stored.store
    lines = np.diff(np.flatnonzero(store.marks.values & PARAGRAPH).searchsorted(store.tokens.offsets))[stored.documents]
    lengths = store.tokens.lengths[stored.documents]
    return int(lengths[(lines > 1) & (lengths + 3 <= seq_len)].sum())


def _random_pairs(passes: Sequence[StoredPass], sampler: Sampler) -> Iterator[Figure]:
    """Their share depends on the text, so its close bounds come from a fresh cut. `balance.py` has a fixed one."""
    random, tallies = random_pair_label(sampler.objective), []
    for one in passes:
        fresh = sampler.cut(one.store, one.documents, one.fresh_number, one.shard)
        sides = (one.columns["ranges"], one.columns["pair_label"]), (fresh.ranges, fresh.labels["pair_label"])
        tallies.append([_tally(one, ranges, labels, random) for ranges, labels in sides])
    stored, again = map(np.hstack, zip(*tallies, strict=True))
    if stored.any() and again.any():
        yield Figure.of_twins("random_pairs", stored, again, most=1)


def _dialogues(passes: Sequence[StoredPass]) -> Iterator[Figure]:
    """A fair coin, wherever a second dialogue can lend a turn."""
    false = count = 0
    for one in passes:
        ranges, labels = one.columns["ranges"], one.columns["dialogue_label"]
        if len(np.unique(ranges.values[(labels != NO_LABEL).repeat(ranges.lengths), 0])) > 1:
            false, count = false + int((labels == 0).sum()), count + int((labels != NO_LABEL).sum())
    if count:
        yield Figure.of_coins("false_dialogues", false, np.full(count, 0.5))


def _modes(passes: Sequence[StoredPass], objective: UnifiedObjective) -> Iterator[Figure]:
    """Each is drawn by its weight. A draw may be lost on a last sentence of one token, or for want of a partner."""
    modes = np.concatenate([one.columns["mode_label"] for one in passes])
    lasts = [np.diff(one.store.sentence_bounds)[one.store.first_sentences[one.documents + 1] - 1] for one in passes]
    lost = np.count_nonzero(np.concatenate(lasts) == 1) + 2 * len(passes)
    for mode, (name, weight) in enumerate(zip(_MODES, objective.mode_weights, strict=True)):
        chance, drawn = weight / sum(objective.mode_weights), len(modes) + lost
        room = room_for_coins(np.full(drawn, chance), np.ones(drawn, np.int64)) + (lost if weight else 0)
        yield Figure.of_share(name, int((modes == mode).sum()), chance * len(modes), len(modes), room, room)


def _openings(passes: Sequence[StoredPass], sampler: Sampler[PairObjective]) -> Iterator[Figure]:
    """BERT's coin by formula, which needs no trust in the sampler. Only for a document's first pair is there one."""
    room, short_rate, random, chances = sampler.seq_len - 3, sampler.objective.short_seq_rate, 0, []
    for stored in (one for one in passes if len(one.documents) > 1):
        ranges, store = stored.columns["ranges"], stored.store
        documents, rows = np.unique(ranges.values[ranges.offsets[:-1], 0], return_index=True)
        first = np.diff(store.sentence_bounds)[store.first_sentences[documents]]
        # The first sentence stands alone if it is the only one, or reaches the target length, which may be short.
        is_alone = (first == store.tokens.lengths[documents]) | (first >= room)
        chances.append((1 + np.where(is_alone, 1, short_rate * (first - 1) / (room - 1))) / 2)
        random += int(stored.columns["pair_label"][rows].sum())
    if chances:
        yield Figure.of_coins("random_first_pairs", random, np.concatenate(chances))


def _tally(stored: StoredPass, ranges: Ragged, labels: np.ndarray, value: int) -> np.ndarray:
    """[2, documents]: examples with the value, and with any. Those of one document depend on each other."""
    owners = ranges.values[ranges.offsets[:-1], 0]
    return np.stack(
        [np.bincount(owners[has], minlength=len(stored.store)) for has in (labels == value, labels != NO_LABEL)]
    )


def _mislabelled(stored: StoredPass, random: int) -> np.ndarray:
    """[pairs]: a true B comes after A in its document, and a random one from another, if there is another."""
    ranges, labels = stored.columns["ranges"], stored.columns["pair_label"]
    is_pair = labels != NO_LABEL
    a, b = (ranges.values[ends[is_pair]].astype(np.int64) for ends in (ranges.offsets[:-1], ranges.offsets[1:] - 1))
    is_same, has_others = a[:, 0] == b[:, 0], len(np.unique(a[:, 0])) > 1
    return np.where(labels[is_pair] == random, is_same & has_others, ~is_same | (b[:, 1] < a[:, 1] + a[:, 2]))
