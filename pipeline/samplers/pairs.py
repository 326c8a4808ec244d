"""BERT's sentence pairs, drawn as its authors' code draws them. `pair_label` is 1 where B is random."""

import numpy as np
from numba import njit

from pipeline.config.objectives import PairObjective
from pipeline.draws import below, open_stream, uniform
from pipeline.ragged import Ragged
from pipeline.samplers.base import Cuts, Sampler
from pipeline.shards.store import Store


class PairSampler(Sampler):
    ISOLATES_RANGES = False
    RATE_COUNTS_SPECIALS = True

    def cut(self, store: Store, documents: np.ndarray, pass_number: int, shard: str) -> Cuts:
        assert isinstance(self.config.objective, PairObjective)
        ranges, is_random, cut_off = _cut_pairs(
            store.sentence_bounds,
            np.searchsorted(store.sentence_bounds, store.tokens.offsets),
            documents,
            self.config.data.seq_len - 3,
            self.config.objective.short_seq_rate,
            self.key("cut", pass_number, shard),
        )
        return Cuts(Ragged(ranges, np.arange(0, len(ranges) + 1, 2)), cut_off, {"pair_label": is_random})

    def shortcoming(self, documents: int, sentences: int) -> str | None:
        remedy = "Check corpus.layout, which says where plain-text documents end, or use `modernbert`."
        if documents < 2:
            return f"Random sentence pairs need two training documents, and the corpus has {documents}. {remedy}"
        if sentences == documents:
            return f"True sentence pairs need a document of two sentences, and each in the corpus has one. {remedy}"
        return None


@njit(cache=True)
def _cut_pairs(
    bounds: np.ndarray, first_sentences: np.ndarray, documents: np.ndarray, room: int, short_rate: float, key: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Sentence s starts at token bounds[s], and document d at sentence first_sentences[d]."""
    ranges = np.empty((2 * len(bounds), 4), np.uint32)
    is_random = np.empty(len(bounds), np.uint8)
    count = cut_off = 0
    for index, document in enumerate(documents):
        stream = open_stream(key, document)
        target = 2 + below(stream, room - 1) if uniform(stream) < short_rate else room
        a_first, last = first_sentences[document], first_sentences[document + 1]
        while a_first < last:
            chunk_end = _gather(bounds, a_first, last, target)
            a_end = a_first + 1 + below(stream, chunk_end - a_first - 1)
            partner, b_first, b_limit = document, -1, 0
            if a_end == chunk_end or uniform(stream) < 0.5:
                partner, b_first, b_limit = _draw_partner(stream, first_sentences, documents, index, a_first, a_end)
            random = b_first >= 0
            a_size = bounds[a_end] - bounds[a_first]
            if random:
                b_end = _gather(bounds, b_first, b_limit, target - a_size)
            else:
                b_first, b_end = a_end, chunk_end
            b_size = bounds[b_end] - bounds[b_first]
            if b_size:
                a_skip, a_kept, b_skip, b_kept = _truncate(stream, a_size, b_size, room)
                a_start = bounds[a_first] - bounds[first_sentences[document]] + a_skip
                b_start = bounds[b_first] - bounds[first_sentences[partner]] + b_skip
                for column, value in enumerate((document, a_start, a_kept, 0, partner, b_start, b_kept, 1)):
                    ranges[2 * count + column // 4, column % 4] = value
                is_random[count] = random
                count += 1
                cut_off += a_size - a_kept + (0 if random else b_size - b_kept)
            else:
                cut_off += a_size
            a_first = a_end if random else chunk_end
    return ranges[: 2 * count].copy(), is_random[:count].copy(), cut_off


@njit(cache=True)
def _gather(bounds: np.ndarray, first: int, limit: int, target: int) -> int:
    """The end of the shortest run of sentences from `first` that has `target` tokens; at least one sentence."""
    end = first + 1
    while end < limit and bounds[end] - bounds[first] < target:
        end += 1
    return end


@njit(cache=True)
def _draw_partner(
    stream: np.ndarray, first_sentences: np.ndarray, documents: np.ndarray, index: int, a_first: int, a_end: int
) -> tuple[int, int, int]:
    """A document, B's first sentence (-1 if there is none to draw), and the sentence before which B must end."""
    if len(documents) > 1:
        other = below(stream, len(documents) - 1)
        partner = documents[other + (other >= index)]
        first, last = first_sentences[partner], first_sentences[partner + 1]
        return partner, first + below(stream, last - first), last
    # Alone in its shard, a document lends any of its own sentences but A's and the true next one.
    document = documents[index]
    first, last = first_sentences[document], first_sentences[document + 1]
    before, after = a_first - first, max(0, last - a_end - 1)
    if before + after == 0:
        return document, -1, 0
    choice = below(stream, before + after)
    return (document, first + choice, a_first) if choice < before else (document, a_end + 1 + choice - before, last)


@njit(cache=True)
def _truncate(stream: np.ndarray, a_size: int, b_size: int, room: int) -> tuple[int, int, int, int]:
    """For A and then B: the tokens removed from its front, and the tokens kept."""
    a_skip = b_skip = 0
    while a_size + b_size > room:
        from_front = uniform(stream) < 0.5
        if a_size > b_size:
            a_skip, a_size = a_skip + from_front, a_size - 1
        else:
            b_skip, b_size = b_skip + from_front, b_size - 1
    return a_skip, a_size, b_skip, b_size
