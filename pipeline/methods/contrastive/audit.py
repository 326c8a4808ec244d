"""The audit of contrastive examples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from pipeline.audit.figures import Figure
from pipeline.audit.method import Audit
from pipeline.audit.sample import Sample, StoredPass
from pipeline.methods.contrastive.sampler import NEGATIVES, are_records
from pipeline.ragged import Ragged
from pipeline.shards.marks import RESPONSE, SEQUENCE, TURN


class ContrastiveAudit(Audit):
    """Holds each example's texts to their document, and the amount that is read to a fresh draw."""

    TO_GET_EXAMPLES = "A document needs two tokens or more. Add text, or lower data.valid_fraction"

    def pass_figures(self, passes: Sequence[StoredPass], sampler: Any) -> Iterator[Figure]:
        marks = Sample.of(passes, sampler, self.read_targets).marks
        yield Figure.of_rule(
            "overlong_texts", np.diff(np.flatnonzero(marks & SEQUENCE), append=len(marks)) > sampler.seq_len
        )
        yield Figure.of_rule("mismatched_texts", np.hstack([_mismatched(one, sampler.window) for one in passes]))
        yield Figure.of_rule("miscounted_documents", np.hstack([_miscounted(one, sampler.window) for one in passes]))
        stored = np.hstack([_reads(one, one.columns["ranges"]) for one in passes])
        fresh = [
            _reads(one, sampler.cut(one.store, one.documents, one.fresh_number, one.shard).ranges) for one in passes
        ]
        yield Figure.of_twins("reads_per_token", stored, np.hstack(fresh))

    def describe_pass(self, totals: Counter[str]) -> str:
        return f"and reads {1 - totals['cut_off'] / totals['tokens']:.1%} of the tokens"

    def explain_cut_off(self) -> str:
        sources, causes = self.manifest.config.corpus, []
        if not all(source.text_fields for source in sources):
            causes.append("Of plain text, each pass reads other spans.")
        if any(source.text_fields for source in sources):
            causes.append("Of records, data.seq_len limits each text, and objective.hard_negatives their negatives.")
        return " ".join(causes)


def _mismatched(stored: StoredPass, window: int) -> np.ndarray:
    """[examples]: whether its ranges are not two spans of one window, or else a record's texts in their roles."""
    store, ranges = stored.store, stored.columns["ranges"]
    documents, starts, lengths, _ = ranges.values.astype(np.int64).T
    firsts, starts = ranges.offsets[:-1], starts + store.tokens.offsets[documents]
    roles = (np.arange(len(starts)) - firsts.repeat(ranges.lengths)).clip(max=2)
    turns = np.flatnonzero(store.marks.values & TURN)
    changes = np.append(0, np.cumsum(np.diff(store.marks.values[turns] & RESPONSE, prepend=0) != 0))
    opening, first, last = (
        turns.searchsorted(places, "right")
        for places in (store.tokens.offsets[documents], starts, starts + lengths - 1)
    )
    is_astray = (store.marks.values[starts] & TURN == 0) | (first != last)
    is_astray |= (changes[first] - changes[opening]).clip(max=2) != roles
    reach = np.maximum.reduceat(starts + lengths, firsts) - np.minimum.reduceat(starts, firsts)
    is_wrong = np.where(
        are_records(store, documents[firsts]),
        np.logical_or.reduceat(is_astray, firsts),
        (reach > window) | (ranges.lengths != 2),
    )
    is_mixed = np.logical_or.reduceat(documents != documents[firsts].repeat(ranges.lengths), firsts)
    return is_wrong | is_mixed | (stored.columns[NEGATIVES] != ranges.lengths - 2)


def _miscounted(stored: StoredPass, window: int) -> np.ndarray:
    """[documents]: whether it lacks an example for each window, or for each query with each of its passages."""
    store, documents, ranges = stored.store, stored.documents, stored.columns["ranges"]
    lengths = store.tokens.lengths[documents].astype(np.int64)
    due = np.where(lengths > 1, -(-lengths // window), 0)
    for place in np.flatnonzero(are_records(store, documents)).tolist():
        marks = store.marks[documents[place]]
        flags = (marks[marks & TURN != 0] & RESPONSE).tolist()
        queries, positives, *_ = *(len(list(run)) for _, run in groupby(flags)), 0
        due[place] = queries * positives
    return np.bincount(ranges.values[ranges.offsets[:-1], 0], minlength=len(store))[documents] != due


def _reads(stored: StoredPass, ranges: Ragged) -> np.ndarray:
    """[2, documents]: the tokens that the ranges read of each, and those that it has."""
    read = np.bincount(ranges.values[:, 0], ranges.values[:, 2], len(stored.store))
    return np.stack([read, stored.store.tokens.lengths])[:, stored.documents]
