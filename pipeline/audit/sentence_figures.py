"""Whether a sentence encoder's sampled passes are what its tasks say."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.audit.figures import Figure
from pipeline.audit.sample import StoredPass
from pipeline.config.sentences import INFERENCE
from pipeline.samplers.sentences import SentenceTasksSampler, relations_at


def sentence_figures(passes: Sequence[StoredPass], sampler: SentenceTasksSampler) -> Iterator[Figure]:
    """Passes differ only in their order, so each reads just as much as a fresh cut."""
    read = due = 0
    faults = []
    for one in passes:
        task = int(one.columns["task_label"][0])
        fresh = sampler.for_task(task).cut(one.store, one.documents, one.fresh_number, one.shard)
        read += int(one.columns["ranges"].values[:, 2].sum())
        due += int(fresh.ranges.values[:, 2].sum())
        faults.append(_faults(one, task))
    stored = sum(int(one.store.tokens.lengths[one.documents].sum()) for one in passes)
    expected = due / stored
    yield Figure("reads_per_token", read / stored, expected, expected, expected, stored)
    for name, is_broken in zip(("mismatched_sentences", "rows_out_of_order"), np.hstack(faults), strict=True):
        yield Figure.of_rule(name, is_broken)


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
