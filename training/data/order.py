"""Which example each row of each step holds. It is computed, so any step is found without replay.

The rows of the global batch divide into lanes, whose number does not depend on the processes. Each lane owns some
shards. In each pass it permutes them, then permutes the examples within each window of them. A stream is
permuted in strands of consecutive examples, and each row reads one strand after another.
"""

import heapq
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipeline.config.objectives import StreamObjective
from pipeline.draws import derive_key, permutation, permute
from pipeline.ragged import offsets_of
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest

WINDOW = 16  # shards
_MOST_LANES = 64


class Address(NamedTuple):
    pass_number: int
    shard: int
    row: int


class Order:
    def __init__(self, counts: np.ndarray, batch_size: int, seed: int, strand_length: int = 1) -> None:
        """`counts` is [shards, stored passes]: the examples in each. A shard's last strand may run past its end."""
        counts = -(-counts // strand_length)
        self.strand_length, self.strands_in_first_pass = strand_length, int(counts[:, 0].sum())
        most = min(_MOST_LANES, max(1, int(np.count_nonzero(counts.sum(1))) // WINDOW))
        num_lanes = next(number for number in range(most, 0, -1) if batch_size % number == 0)
        self.rows_per_lane = batch_size // num_lanes
        self._lanes = [
            _Lane(shards, counts[shards], derive_key(seed, "order", lane))
            for lane, shards in enumerate(_balance(counts.sum(1), num_lanes))
        ]

    def locate(self, step: int, rows: range) -> list[Address]:
        """`step` counts from 0; `rows` are rows of the global batch."""
        turn, within = divmod(step, self.strand_length)
        lanes_and_rows = (divmod(row, self.rows_per_lane) for row in rows)
        strands = (self._lanes[lane].locate(turn * self.rows_per_lane + row) for lane, row in lanes_and_rows)
        return [strand._replace(row=strand.row * self.strand_length + within) for strand in strands]


def order_of(manifest: Manifest, dataset: Dataset, batch_size: int) -> Order:
    config = manifest.config.in_phases[dataset.phase]
    counts = np.array([part.file.rows for _, part in manifest.dataset(dataset)])
    is_later_phase = dataset.split == "train" and dataset.phase
    seed = derive_key(config.seed, str(dataset)) if is_later_phase else config.seed
    strand_length = config.objective.strand_length if isinstance(config.objective, StreamObjective) else 1
    return Order(counts, batch_size, seed, strand_length)


def _balance(sizes: np.ndarray, num_lanes: int) -> list[np.ndarray]:
    """Largest shard first, each to the lane that has least, so that the lanes finish a pass together."""
    lanes: list[list[int]] = [[] for _ in range(num_lanes)]
    loads = [(0, lane) for lane in range(num_lanes)]
    for shard in np.argsort(-sizes, kind="stable").tolist():
        load, lane = loads[0]
        lanes[lane].append(shard)
        heapq.heapreplace(loads, (load + int(sizes[shard]), lane))
    return [np.array(sorted(shards)) for shards in lanes]


class _Lane:
    def __init__(self, shards: np.ndarray, counts: np.ndarray, key: int) -> None:
        self._shards, self._counts, self._key = shards, counts, key
        self._pass_starts = offsets_of(counts.sum(0))
        self._arrange = lru_cache(2)(self._arrange_pass)

    def _arrange_pass(self, pass_number: int) -> tuple[np.ndarray, np.ndarray, int]:
        """The shards in this pass's order, where each one's examples start, and the key of the windows."""
        order = permutation(derive_key(self._key, "shards", pass_number), len(self._shards))
        starts = offsets_of(self._counts[order, pass_number % self._counts.shape[1]])
        return self._shards[order], starts, derive_key(self._key, "windows", pass_number)

    def locate(self, position: int) -> Address:
        cycle, position = divmod(position, int(self._pass_starts[-1]))
        stored_pass = _interval_of(self._pass_starts, position)
        pass_number = cycle * self._counts.shape[1] + stored_pass
        position -= int(self._pass_starts[stored_pass])
        shards, starts, key = self._arrange(pass_number)
        # Windows of equal size, so that no pass ends on a lone shard.
        windows = -(-len(shards) // WINDOW)
        window_starts = starts[np.arange(windows + 1) * len(shards) // windows]
        window = _interval_of(window_starts, position)
        first, end = window_starts[window : window + 2].tolist()
        position = first + int(permute(key + window, end - first, np.array([position - first]))[0])
        index = _interval_of(starts, position)
        return Address(pass_number, int(shards[index]), position - int(starts[index]))


def _interval_of(starts: np.ndarray, position: int) -> int:
    return int(starts.searchsorted(position, side="right")) - 1
