"""Whether a sentence encoder's sampled passes are what its tasks say."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.audit.figures import Figure
from pipeline.audit.sample import StoredPass
from pipeline.config.sentences import INFERENCE, NEIGHBOURS, RELATIONS, REPLIES, SentenceTasksObjective
from pipeline.samplers.sentences import SentenceTasksSampler, relations_at, sentences_in_a_row
from pipeline.shards.marks import PARAGRAPH, SENTENCE, TURN


def sentence_figures(passes: Sequence[StoredPass], sampler: SentenceTasksSampler) -> Iterator[Figure]:
    """Passes differ only in their order, so the text says just how much each reads."""
    read = due = 0
    faults = []
    for one in passes:
        task = int(one.columns["task_label"][0])
        read += int(one.columns["ranges"].values[:, 2].sum())
        due += _tokens_due(one, task, sampler.objective, sampler.seq_len)
        faults.append(_faults(one, task))
    stored = sum(int(one.store.tokens.lengths[one.documents].sum()) for one in passes)
    expected = due / stored
    yield Figure("reads_per_token", read / stored, expected, expected, expected, stored)
    for name, is_broken in zip(("mismatched_sentences", "rows_out_of_order"), np.hstack(faults), strict=True):
        yield Figure.of_rule(name, is_broken)


def _tokens_due(stored: StoredPass, task: int, objective: SentenceTasksObjective, seq_len: int) -> int:
    """Every run of sentences within a document is a row. Neighbours are shortened to fit, and other rows must fit."""
    store, count = stored.store, sentences_in_a_row(objective, task)
    room = seq_len - (count + 1 if objective.writes(task) else 2 * count)
    mark = {NEIGHBOURS: SENTENCE, REPLIES: TURN}.get(task, PARAGRAPH)
    bounds = np.union1d(np.flatnonzero(store.marks.values & mark), store.tokens.offsets).astype(np.int64)
    owners, lengths = store.tokens.offsets.searchsorted(bounds[:-1], "right") - 1, np.diff(bounds)
    if task in (NEIGHBOURS, REPLIES):
        lengths = lengths.clip(max=room // count)
    rows = np.arange(len(lengths) - count + 1)[:, None] + np.arange(count)
    sizes, (first, last) = lengths[rows].sum(1), owners[rows[:, [0, -1]]].T
    is_due = (first == last) & np.isin(first, stored.documents) & (sizes <= room)
    if task == INFERENCE:
        places = np.stack([owners[rows], bounds[rows] - store.tokens.offsets[owners[rows]]], -1)
        is_due &= relations_at(store, places) < len(RELATIONS)
    return int(sizes[is_due].sum())


def _faults(stored: StoredPass, task: int) -> np.ndarray:
    """[2, rows]: whether a row's sentences or label do not belong together, and whether it is out of place."""
    ranges, answers = stored.columns["ranges"], stored.columns["answer_label"]
    rows = ranges.values.astype(np.int64).reshape(len(ranges), -1, 4)
    documents, starts, lengths, _ = np.moveaxis(rows[:, [1, 0, 2]] if rows.shape[1] == 3 else rows, 2, 0)
    mismatched = ((np.diff(documents) != 0) | (np.diff(starts) < lengths[:, :-1])).any(1)
    if task == INFERENCE:
        mismatched |= relations_at(stored.store, rows) != answers
    if rows.shape[1] > 1:
        return np.stack([mismatched, np.diff(lengths.max(1), prepend=0) < 0])
    follows = (np.diff(documents[:, 0]) == 0) & (np.diff(starts[:, 0]) >= lengths[:-1, 0])
    return np.stack([mismatched, np.append(False, follows) != answers])
