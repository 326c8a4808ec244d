"""An order of examples that begins afresh: that of validation, and of runs that began with version 1 of the order.

Each lane owns some shards. In each pass it permutes them, then permutes the examples within each window of them. A
stream is permuted in strands of consecutive examples, and each slot reads one strand after another. Sources that are
mixed by weight each go through their own passes. Stored runs depend on every bit of it.
"""

import heapq
from functools import lru_cache
from typing import Any

import numpy as np

from pipeline.ragged import offsets_of
from pipeline.rng import derive_key, permutation, permute
from training.data.address import Address
from training.data.epoch import WINDOW
from training.data.lanes import Mix, count_lanes
from training.data.mixer import Mixer
from training.data.position import Position


class LaneOrder:
    """The shuffled order of pretraining examples, as a function of the step and the index in the global batch."""

    def __init__(
        self, counts: np.ndarray, batch_size: int, seed: int, strand_length: int = 1, mix: Mix | None = None
    ) -> None:
        """`counts` is [shards, stored passes]: the examples in each. A shard's last strand may run past its end."""
        self._rows, self._unit = counts, strand_length
        counts = -(-counts // strand_length)
        self.strand_length, self.strands_in_first_pass = strand_length, int(counts[:, 0].sum())
        self._num_lanes = count_lanes(counts, batch_size)
        self.rows_per_lane = batch_size // self._num_lanes
        parts = [(weight, shards) for weight, shards in mix or [(1.0, np.arange(len(counts)))] if weight]
        self._mixer, self.num_sources = Mixer([weight for weight, _ in parts], seed), len(parts)
        # A small source has fewer lanes of its own, and neighbouring lanes then take turns in one.
        self._parts = [
            [
                _Lane(shards[own], counts[shards[own]], derive_key(seed, "order", lane, *([index] if mix else [])))
                for lane, own in enumerate(
                    _balance(counts[shards].sum(1), count_lanes(counts[shards], self._num_lanes))
                )
            ]
            for index, (_, shards) in enumerate(parts)
        ]

    def locate(self, step: int, rows: range) -> list[Address]:
        """Returns the addresses of a step's examples. `step` counts from 0, and `rows` index the global batch."""
        turn, within = divmod(step, self.strand_length)
        addresses = []
        for lane, row in (divmod(row, self.rows_per_lane) for row in rows):
            own_lane, position = self._within_part(lane, *self._mixer.draw(lane, turn * self.rows_per_lane + row))
            strand = own_lane.locate(position)
            addresses.append(strand._replace(row=strand.row * self.strand_length + within))
        return addresses

    def locate_many(self, steps: np.ndarray, rows: range) -> np.ndarray:
        """Returns what `locate` gives for each of `steps`, as [steps, rows, 3], working a lane at a time."""
        turns, within = np.divmod(steps, self.strand_length)
        lanes, own_rows = np.divmod(np.array(rows), self.rows_per_lane)
        addresses = np.empty((len(steps), len(rows), 3), np.int64)
        for lane in range(lanes[0], lanes[-1] + 1):
            draws = turns[:, None] * self.rows_per_lane + own_rows[lanes == lane]
            found = np.empty((*draws.shape, 3), np.int64)
            for part, chosen, drawn in self._mixer.draw_many(lane, draws):
                own_lane, positions = self._within_part(lane, part, drawn)
                found[chosen] = own_lane.locate_many(positions)
            addresses[:, lanes == lane] = found
        addresses[..., 2] = addresses[..., 2] * self.strand_length + within[:, None]
        return addresses

    def shards_ahead(self, step: int, rows: range) -> list[int]:
        """Returns the shards to prefetch: those of the windows that `rows` read at `step`, and of the next windows."""
        now: list[int] = []
        later: list[int] = []
        for lane in range(rows[0] // self.rows_per_lane, rows[-1] // self.rows_per_lane + 1):
            for part, drawn in enumerate(self._mixer.drawn(lane, step // self.strand_length * self.rows_per_lane)):
                own_lane, position = self._within_part(lane, part, drawn)
                shards, left = own_lane.window_at(position)
                now += shards
                later += own_lane.window_at(position + left)[0]
        return list(dict.fromkeys(now + later))

    def position_after(self, steps: int) -> Position:
        """Returns the position after so many batches, from which a fork goes on."""
        position, draws = Position.start(len(self._rows)), -(-steps // self.strand_length) * self.rows_per_lane
        reached: dict[_Lane, int] = {}
        for lane in range(self._num_lanes):
            for part, drawn in enumerate(self._mixer.drawn(lane, draws)):
                if drawn:
                    own_lane, last = self._within_part(lane, part, drawn - 1)
                    reached[own_lane] = max(reached.get(own_lane, 0), last + 1)
        for own_lane, end in reached.items():
            own_lane.advance(position, end, self._rows, self._unit)
        return position

    def _within_part(self, lane: int, part: int, drawn: Any) -> "tuple[_Lane, Any]":
        sharing = self._num_lanes // len(self._parts[part])
        return self._parts[part][lane // sharing], drawn * sharing + lane % sharing


class BlockOrder(LaneOrder):
    """Reads blocks of consecutive examples: sentences of like length, or a run of them. The mix is one of blocks.

    A block is a whole step, so all processes take the same task. A shard's last block may run past its end.
    """

    def __init__(self, counts: np.ndarray, batch_size: int, block: int, seed: int, mix: Mix) -> None:
        super().__init__(-(-counts // block), 1, seed, mix=mix)
        self._block, self._batch_size = block, batch_size
        self._rows, self._unit = counts, block
        self.strands_in_first_pass *= block

    def locate(self, step: int, rows: range) -> list[Address]:
        places = [divmod(step * self._batch_size + row, self._block) for row in rows]
        firsts = {number: LaneOrder.locate(self, number, range(1))[0] for number in dict(places)}
        return [firsts[number]._replace(row=firsts[number].row * self._block + row) for number, row in places]

    def locate_many(self, steps: np.ndarray, rows: range) -> np.ndarray:
        return np.array([self.locate(step, rows) for step in steps.tolist()])

    def shards_ahead(self, step: int, rows: range) -> list[int]:
        return super().shards_ahead(step * self._batch_size // self._block, range(1))

    def position_after(self, steps: int) -> Position:
        return super().position_after(-(-steps * self._batch_size // self._block))


def _balance(sizes: np.ndarray, num_lanes: int) -> list[np.ndarray]:
    """Largest shard first, each to the lane that has least, so that the lanes finish a pass together."""
    if num_lanes == 1:  # As in validation.
        return [np.arange(len(sizes))]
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
        pass_number, position, window, first, end = self._find(position)
        shards, starts, key = self._arrange(pass_number)
        position = first + int(permute(key + window, end - first, np.array([position - first]))[0])
        index = _interval_of(starts, position)
        return Address(pass_number, int(shards[index]), position - int(starts[index]))

    def locate_many(self, positions: np.ndarray) -> np.ndarray:
        """[n] to [n, 3], a window at a time."""
        addresses, left = np.empty((len(positions), 3), np.int64), np.arange(len(positions))
        while len(left):
            pass_number, position, window, first, end = self._find(int(positions[left[0]]))
            shards, starts, key = self._arrange(pass_number)
            places = positions[left] - positions[left[0]] + position - first
            inside = (places >= 0) & (places < end - first)
            places = first + permute(key + window, end - first, places[inside])
            indices = starts.searchsorted(places, side="right") - 1
            addresses[left[inside]] = np.column_stack(
                [np.full(len(places), pass_number), shards[indices], places - starts[indices]]
            )
            left = left[~inside]
        return addresses

    def window_at(self, position: int) -> tuple[list[int], int]:
        """Its shards, and how many of its examples are left."""
        pass_number, position, _, first, end = self._find(position)
        shards, starts, _ = self._arrange(pass_number)
        return shards[_interval_of(starts, first) : _interval_of(starts, end - 1) + 1].tolist(), end - position

    def advance(self, position: Position, reached: int, rows: np.ndarray, unit: int) -> None:
        """Marks the strands before `reached` as read. `rows` is [shards, stored passes], and a strand has `unit`."""
        pass_number, within, _, first, _ = self._find(reached)
        shards, starts, _ = self._arrange(pass_number)
        position.passes[shards], position.done[shards] = pass_number, starts[1:] <= first
        read = self.locate_many(np.arange(reached - within + first, reached))
        for shard in np.unique(read[:, 1]).tolist():
            strands = np.arange(rows[shard, pass_number % rows.shape[1]]) // unit
            position.leave(shard, ~np.isin(strands, read[read[:, 1] == shard, 2]))

    def _find(self, position: int) -> tuple[int, int, int, int, int]:
        """The pass, and within it: the position, its window, and where that starts and ends."""
        cycle, position = divmod(position, int(self._pass_starts[-1]))
        stored_pass = _interval_of(self._pass_starts, position)
        pass_number = cycle * self._counts.shape[1] + stored_pass
        position -= int(self._pass_starts[stored_pass])
        shards, starts, _ = self._arrange(pass_number)
        # Windows of equal size, so that no pass ends on a lone shard.
        windows = -(-len(shards) // WINDOW)
        window_starts = starts[np.arange(windows + 1) * len(shards) // windows]
        window = _interval_of(window_starts, position)
        return pass_number, position, window, int(window_starts[window]), int(window_starts[window + 1])


def _interval_of(starts: np.ndarray, position: int) -> int:
    return int(starts.searchsorted(position, side="right")) - 1
