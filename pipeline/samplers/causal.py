"""Examples for next-token prediction. In a pass, each token of the text is a target exactly once."""

from typing import cast

import numpy as np
from numba import njit

from pipeline.config.objectives import CausalObjective, NextTokenObjective, SummaryObjective
from pipeline.ragged import Columns, Ragged
from pipeline.samplers.base import Cuts, Plan, Sampler, for_many_rows
from pipeline.samplers.example import Example
from pipeline.samplers.layout import CLS_BEFORE, SEGMENT, SEP_AFTER, Rows, as_arrays, new_ranges
from pipeline.samplers.stream import Stream, add_stretch, stream_of
from pipeline.shards.marks import PARAGRAPH, SENTENCE, SEPARATOR, SEQUENCE, WORD
from pipeline.shards.store import Store


def predicting_next(row: Rows, marks: np.ndarray, following: list[int]) -> Example:
    """`following` is what the last token predicts, if anything."""
    target_ids = np.concatenate([row.tokens[1:], np.array(following, row.tokens.dtype)])
    return Example(row.tokens, row.tokens, marks, row.segments, np.arange(len(target_ids)), target_ids)


class CausalSampler(Sampler[NextTokenObjective]):
    """Consecutive windows of the shard's documents, shuffled and joined."""

    def cut(self, store: Store, documents: np.ndarray, pass_number: int, shard: str) -> Cuts:
        stream = stream_of(store, self.shuffled(documents, pass_number, shard))
        return Cuts(Ragged(*_cut_windows(stream, self.seq_len)), cut_off=0)

    @for_many_rows
    def fill(self, row: Rows, plan: Plan) -> Example:
        stored, tokens, marks = row.store.tokens, row.tokens, row.marks
        documents, starts, lengths, _ = row.ranges.values[row.ranges.offsets[1:] - 1].astype(np.int64).T
        # A window's last token predicts the next in its document, or else the separator.
        after = stored.offsets[documents] + starts + lengths
        goes_on, separator = after < stored.offsets[documents + 1], self.tokenizer.specials.separator
        target_ids = np.append(tokens[1:], tokens[:1])
        target_ids[row.offsets[1:] - 1] = np.where(goes_on, stored.values.take(after, mode="clip"), separator)
        if isinstance(self.objective, CausalObjective) and self.objective.isolate_documents:
            marks = np.where(marks & SEPARATOR, marks | SEQUENCE, marks)
        return Example(tokens, tokens, marks, row.segments, np.arange(len(tokens)), target_ids)


class SummarySampler(Sampler[SummaryObjective]):
    """`[CLS] body [SEP] first paragraph`. Body that does not fit follows in examples with no summary."""

    FIRST_RANGE = CLS_BEFORE

    def cut(self, store: Store, documents: np.ndarray, pass_number: int, shard: str) -> Cuts:
        rows = _cut_summaries(store.marks.values, store.tokens.offsets, documents, self.seq_len)
        return Cuts(Ragged(*rows), cut_off=0)

    def fill(self, row: Rows, plan: Plan) -> Example:
        ends_in_summary = plan["ranges"][-1, 3] & SEGMENT
        return predicting_next(row, row.marks, [self.tokenizer.specials.separator] if ends_in_summary else [])

    def remark(self, passes: list[Columns]) -> str | None:
        ranges = [cast(Ragged, columns["ranges"]).lengths for columns in passes]
        share = np.mean(np.concatenate(ranges) > 1)
        advice = (
            " A document needs two paragraphs for one: check corpus.layout and data.seq_len." if share < 0.1 else ""
        )
        return f"{share:.0%} of the examples end in a summary.{advice}"


@njit(cache=True)
def _cut_windows(stream: Stream, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    ranges, offsets, total = new_ranges(), [0], stream[1][-1]
    for begin in range(0, total, seq_len):
        add_stretch(ranges, stream, begin, min(seq_len, total - begin), 0)
        offsets.append(len(ranges))
    return as_arrays(ranges, offsets)


@njit(cache=True)
def _last_boundary(marks: np.ndarray, most: int) -> int:
    """A summary ends in the stop token, so it should end where a sentence does, or at least a word."""
    for mark in (SENTENCE, WORD):
        for end in range(most, 0, -1):
            if marks[end] & mark:
                return end
    return most


@njit(cache=True)
def _cut_summaries(
    all_marks: np.ndarray, document_offsets: np.ndarray, documents: np.ndarray, seq_len: int
) -> tuple[np.ndarray, np.ndarray]:
    ranges, offsets = new_ranges(), [0]
    for document in documents:
        marks = all_marks[document_offsets[document] : document_offsets[document + 1]]
        lead = 1
        while lead < len(marks) and not marks[lead] & PARAGRAPH:
            lead += 1
        start = 0
        if lead < len(marks):
            # The summary gives way to the body only where it would take over half of the row.
            lead = _last_boundary(marks, min(lead, max((seq_len - 2) // 2, seq_len - 2 - (len(marks) - lead))))
            start = min(len(marks), seq_len - 2)
            ranges.append((document, lead, start - lead, SEP_AFTER))
            ranges.append((document, 0, lead, 1))
            offsets.append(len(ranges))
        for rest in range(start, len(marks), seq_len - 1):
            ranges.append((document, rest, min(seq_len - 1, len(marks) - rest), 0))
            offsets.append(len(ranges))
    return as_arrays(ranges, offsets)
