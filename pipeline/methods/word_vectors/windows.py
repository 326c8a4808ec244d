"""The examples of word2vec and doc2vec. Each is whole lines of text, which the loader expands into predictions.

P = predictions, K = negatives. An example's extras are `input_words` (those of all predictions, end to end),
`input_counts` [P], `word_target` [P], and `negatives` [P, K], of which one that equals its target is -1.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numba import njit

from pipeline.config.schema import Config
from pipeline.methods.word_vectors.settings import DocumentEmbeddingsConfig, SampledObjective, WindowObjective
from pipeline.ragged import Columns, Ragged
from pipeline.rng import below, mix, open_stream, uniform
from pipeline.sampling.base import Cuts, Plan, Sampler, for_many_rows
from pipeline.sampling.example import Example
from pipeline.sampling.layout import NEW_SEQUENCE, Rows, as_arrays, new_ranges
from pipeline.sampling.targets import pack_chosen, positions_of
from pipeline.shards.dataset import Dataset
from pipeline.shards.marks import PARAGRAPH, SEQUENCE
from pipeline.shards.store import Store
from pipeline.shards.word_counts import WordCounts
from pipeline.tokenizer.base import Tokenizer

_CBOW, _SKIP_GRAM, _PRECEDING = range(3)


class Windows(NamedTuple):
    """The context window and negative sampling by which the words that subsampling keeps become predictions."""

    kind: int
    size: int
    negatives: int
    null_word: int

    @classmethod
    def of(cls, config: Config, tokenizer: Tokenizer) -> "Windows":
        objective, null_word = config.objective, tokenizer.specials.pad
        if isinstance(objective, WindowObjective):
            kind = _CBOW if objective.kind == "cbow" else _SKIP_GRAM
            return cls(kind, objective.window, objective.negatives, null_word)
        assert isinstance(objective, SampledObjective) and isinstance(config.model, DocumentEmbeddingsConfig)
        return cls(_PRECEDING, config.model.words_read, objective.negatives, null_word)

    def expand(self, words: Ragged, lines: np.ndarray, counts: WordCounts, keys: np.ndarray) -> dict[str, Ragged]:
        """Returns the extras of each example's `words`, drawn by its key. `lines` numbers each word's line."""
        inputs, input_offsets, sizes, targets, offsets, streams = _form_windows(
            words.values.astype(np.int32), words.offsets, lines, keys, self.kind, self.size, self.null_word
        )
        return {
            "input_words": Ragged(inputs, input_offsets),
            "input_counts": Ragged(sizes, offsets),
            "word_target": Ragged(targets, offsets),
            "negatives": Ragged(_draw_negatives(targets, offsets, streams, self.negatives, *counts.noise), offsets),
        }

    def draw(
        self, words: np.ndarray, lines: np.ndarray, chances: np.ndarray, counts: WordCounts, key: int, turn: int
    ) -> dict[str, np.ndarray]:
        """Subsamples and expands a text that is not stored."""
        is_kept, keys = _toss(chances, np.array([0, len(words)]), key, np.array([turn]))
        kept = np.flatnonzero(is_kept)
        extras = self.expand(Ragged(words[kept], np.array([0, len(kept)])), lines[kept], counts, keys)
        return {name: column.values for name, column in extras.items()}


class WindowSampler(Sampler[SampledObjective]):
    """The sampler of word2vec, whose targets are the words that subsampling keeps."""

    EVERY_RANGE = NEW_SEQUENCE

    def __init__(self, config: Config, tokenizer: Tokenizer, dataset: Dataset) -> None:
        super().__init__(config, tokenizer, dataset)
        self._windows = Windows.of(config, tokenizer)

    def cut(self, store: Store, documents: np.ndarray, pass_number: int, shard: str) -> Cuts:
        shuffled = self.shuffled(documents, pass_number, shard)
        return Cuts(Ragged(*_pack_lines(store.marks.values, store.tokens.offsets, shuffled, self.seq_len)), cut_off=0)

    @for_many_rows
    def corrupt(self, rows: Rows, pass_number: int, shard: str, first_row: int = 0) -> Columns:
        chances = rows.store.counts.keep_chances(rows.tokens, self.objective.subsample)
        is_kept, keys = _toss(chances, rows.offsets, self.key("corrupt", pass_number, shard), rows.numbers(first_row))
        return {"kept_bits": pack_chosen(is_kept - 1, rows.offsets, is_kept.dtype)[0], "window_key": keys}

    def count_subsampled(self, rows: Rows, corruption: Columns) -> int:
        bits = corruption["kept_bits"]
        assert isinstance(bits, Ragged)
        return int(np.count_nonzero(rows.store.counts.values[rows.tokens]) - np.bitwise_count(bits.values).sum())

    @for_many_rows
    def fill(self, row: Rows, plan: Plan) -> Example:
        kept, keys = positions_of(plan["kept_bits"], row.offsets), np.array(plan["window_key"], np.int64, ndmin=1)
        words, lines = row.tokens[kept], np.cumsum(row.marks & (PARAGRAPH | SEQUENCE) != 0)[kept]
        extras = self._windows.expand(Ragged(words, kept.searchsorted(row.offsets)), lines, row.store.counts, keys)
        return replace(
            Example(row.tokens, row.tokens, row.marks, row.segments, kept, words),
            extras={name: column.values for name, column in extras.items()},
            extra_offsets={name: column.offsets for name, column in extras.items()},
        )

    def fewest_examples(self, tokens: int, sentences: int) -> float:
        return math.inf  # The loader draws a later pass as fast as it reads a stored one.


class ParagraphSampler(WindowSampler):
    """The sampler of doc2vec. It adds `text_hash` [P], by which the model finds the document's vector."""

    @for_many_rows
    def fill(self, row: Rows, plan: Plan) -> Example:
        example, (documents, _, lengths, _) = super().fill(row, plan), plan["ranges"].T
        hashes = row.store.text_hash[documents].view(np.int64).repeat(lengths)[example.target_positions]
        offsets = example.extra_offsets | {"text_hash": example.extra_offsets["word_target"]}
        return replace(example, extras=example.extras | {"text_hash": hashes}, extra_offsets=offsets)


@njit(cache=True)
def _pack_lines(
    all_marks: np.ndarray, document_offsets: np.ndarray, documents: np.ndarray, seq_len: int
) -> tuple[np.ndarray, np.ndarray]:
    """Only a line longer than a row is cut."""
    ranges, offsets, room = new_ranges(), [0], 0
    for document in documents:
        marks = all_marks[document_offsets[document] : document_offsets[document + 1]]
        start = 0
        while start < len(marks):
            end = min(start + room, len(marks))
            while start < end < len(marks) and not marks[end] & PARAGRAPH:
                end -= 1
            if end == start:
                if room < seq_len:
                    offsets.append(0)
                    room = seq_len
                    continue
                end = start + seq_len
            ranges.append((document, start, end - start, 0))
            offsets[-1] = len(ranges)
            start, room = end, room - (end - start)
    return as_arrays(ranges, offsets)


@njit(cache=True, nogil=True)
def _toss(chances: np.ndarray, offsets: np.ndarray, key: int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """1 for each token that is kept, and for each row the key of its radii and negatives."""
    is_kept, keys = np.empty(len(chances), np.int8), np.empty(len(offsets) - 1, np.int64)
    for row in range(len(keys)):
        draws = open_stream(key, numbers[row])
        keys[row] = mix(draws[0], 1 << 32) >> np.uint64(4)  # A draw that no token reaches.
        for place in range(offsets[row], offsets[row + 1]):
            is_kept[place] = uniform(draws) < chances[place]
    return is_kept, keys


@njit(cache=True, nogil=True)
def _form_windows(
    words: np.ndarray, offsets: np.ndarray, lines: np.ndarray, keys: np.ndarray, kind: int, size: int, null_word: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The inputs with their offsets, the counts and targets with theirs, and each row's stream as it is left."""
    longest = 0
    for row in range(len(keys)):
        longest = max(longest, offsets[row + 1] - offsets[row])
    most = len(words) * (size if kind == _PRECEDING else 2 * min(size, longest))
    inputs, counts = np.empty(most, np.int32), np.empty(most if kind == _SKIP_GRAM else len(words), np.int32)
    targets, streams = np.empty_like(counts), np.empty((len(keys), 2), np.uint64)
    input_offsets, target_offsets, read, made = np.zeros_like(offsets), np.zeros_like(offsets), 0, 0
    for row in range(len(keys)):
        start, end, draws = offsets[row], offsets[row + 1], open_stream(keys[row], 0)
        for centre in range(start, end):
            first = read
            if kind == _PRECEDING:
                for other in range(centre - size, centre):
                    inputs[read] = words[other] if other >= start and lines[other] == lines[centre] else null_word
                    read += 1
            else:
                radius = 1 + below(draws, size)
                for other in range(max(start, centre - radius), min(end, centre + radius + 1)):
                    if other != centre and lines[other] == lines[centre]:
                        inputs[read] = words[centre if kind == _SKIP_GRAM else other]
                        read += 1
                        if kind == _SKIP_GRAM:
                            counts[made], targets[made] = 1, words[other]
                            made += 1
            if kind == _PRECEDING or (kind == _CBOW and read > first):
                counts[made], targets[made] = read - first, words[centre]
                made += 1
        input_offsets[row + 1], target_offsets[row + 1] = read, made
        streams[row, 0], streams[row, 1] = draws[0], draws[1]
    return inputs[:read], input_offsets, counts[:made], targets[:made], target_offsets, streams


@njit(cache=True, nogil=True)
def _draw_negatives(
    targets: np.ndarray, offsets: np.ndarray, streams: np.ndarray, count: int, cumulative: np.ndarray, guide: np.ndarray
) -> np.ndarray:
    """All a row's searches are begun in a loop without branches, so that their waits for memory overlap."""
    negatives = np.empty((len(targets), count), np.int32)
    for row in range(len(streams)):
        draws, own = streams[row], negatives[offsets[row] : offsets[row + 1]].ravel()
        points = np.empty(len(own))
        for index in range(len(own)):
            point = uniform(draws)
            word = np.uint64(guide[int(point * len(guide))])
            word += np.uint64(cumulative[word] <= point)
            points[index], own[index] = point, word
        for index in range(len(own)):
            word = np.uint64(own[index])
            while cumulative[word] <= points[index]:
                word += np.uint64(1)
            own[index] = word
    for prediction in range(len(targets)):
        for column in range(count):
            if negatives[prediction, column] == targets[prediction]:
                negatives[prediction, column] = -1
    return negatives
