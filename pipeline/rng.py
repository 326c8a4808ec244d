"""Random draws keyed by position, never by worker, and by our own arithmetic, which no library upgrade can change.

Stored examples and the order of training depend on every bit of this module.
"""

import numpy as np
from numba import njit

from pipeline.io.storage import digest

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive_key(*position: int | str) -> int:
    """Returns a 60-bit key for a position such as (seed, "cut", pass, shard)."""
    return int(digest(*position)[:15], 16)


@njit(cache=True, inline="always")
def mix(key: int, counter: int) -> np.uint64:
    """Returns output number `counter` of SplitMix64 seeded with `key`."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@njit(cache=True)
def mix_each(key: int, counters: np.ndarray) -> np.ndarray:
    """Returns `mix(key, counter)` for each of `counters`."""
    outputs = np.empty(len(counters), np.uint64)
    for index in range(len(counters)):
        outputs[index] = mix(key, counters[index])
    return outputs


@njit(cache=True, inline="always")
def open_stream(key: int, index: int) -> np.ndarray:
    """Returns the random stream of item `index` under `key`, as [stream key, number of draws made]."""
    stream = np.zeros(2, np.uint64)
    stream[0] = mix(key, index)
    return stream


@njit(cache=True, inline="always")
def uniform(stream: np.ndarray) -> float:
    """Returns the next draw, in [0, 1)."""
    bits = mix(stream[0], stream[1]) >> np.uint64(11)
    stream[1] += np.uint64(1)
    return np.int64(bits) * 2.0**-53


@njit(cache=True, inline="always")
def below(stream: np.ndarray, limit: int) -> int:
    """Returns the next draw, an integer in [0, limit)."""
    return int(uniform(stream) * limit)


@njit(cache=True, inline="always")
def weighted(stream: np.ndarray, cumulative: np.ndarray) -> int:
    """Returns the next draw, an index whose chance follows the weights that `cumulative` sums up."""
    point, index = uniform(stream) * cumulative[-1], 0
    while cumulative[index] <= point and index < len(cumulative) - 1:
        index += 1
    return index


@njit(cache=True, inline="always")
def draw_next(stream: np.ndarray, items: np.ndarray, done: int) -> int:
    """Moves a random one of `items[done:]` to `items[done]` and returns it: one step of a Fisher-Yates shuffle."""
    place, chosen = np.uint64(done), np.uint64(done + below(stream, len(items) - done))
    items[place], items[chosen] = items[chosen], items[place]
    return items[place]


@njit(cache=True)
def permute(key: int, size: int, indices: np.ndarray) -> np.ndarray:
    """Returns where a permutation of range(size) sends `indices`, by a cycle-walked Feistel network and no table."""
    half_bits = 2
    while 1 << (2 * half_bits) < size:
        half_bits += 1
    half_mask = (1 << half_bits) - 1
    images = np.empty(len(indices), np.int64)
    for i in range(len(indices)):
        value = np.int64(indices[i])
        while True:
            left, right = value >> half_bits, value & half_mask
            for round_number in range(8):
                left, right = right, left ^ (np.int64(mix(mix(key, round_number), right)) & half_mask)
            value = (left << half_bits) | right
            if value < size:
                break
        images[i] = value
    return images


def permutation(key: int, size: int) -> np.ndarray:
    """Returns the permutation of range(size) that `key` chooses."""
    return permute(key, size, np.arange(size))
