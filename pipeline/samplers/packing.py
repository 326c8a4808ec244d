"""Documents in a fresh order each pass, packed into full rows. No token is left out."""

import numpy as np
from numba import njit

from pipeline.draws import permutation
from pipeline.ragged import Ragged
from pipeline.samplers.base import Cuts, Sampler
from pipeline.shards.store import Store


class PackedSampler(Sampler):
    ISOLATES_RANGES = True
    RATE_COUNTS_SPECIALS = False

    def cut(self, store: Store, documents: np.ndarray, pass_number: int, shard: str) -> Cuts:
        shuffled = documents[permutation(self.key("cut", pass_number, shard), len(documents))]
        return Cuts(Ragged(*_pack(shuffled, store.tokens.lengths[shuffled], self.config.data.seq_len)), cut_off=0)


@njit(cache=True)
def _pack(documents: np.ndarray, lengths: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    # A document gives at most two ranges besides those that fill a whole row.
    most_ranges = 2 * len(documents) + lengths.sum() // (seq_len - 2)
    ranges = np.zeros((most_ranges, 4), np.uint32)
    offsets = np.zeros(most_ranges + 1, np.int64)
    num_ranges = num_rows = room = 0
    for i in range(len(documents)):
        start = 0
        while start < lengths[i]:
            if room < 3:  # [CLS], one token, [SEP]
                num_rows += 1
                room = seq_len
            length = min(lengths[i] - start, room - 2)
            ranges[num_ranges, 0], ranges[num_ranges, 1], ranges[num_ranges, 2] = documents[i], start, length
            num_ranges += 1
            offsets[num_rows] = num_ranges
            start += length
            room -= length + 2
    return ranges[:num_ranges], offsets[: num_rows + 1]
