"""One process's micro-batches, built a few steps ahead of the loop."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from pipeline.run_folder import RunFolder
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from training.data.batch import Batch
from training.data.order import WINDOW, Order
from training.layout import Layout

_STEPS_AHEAD = 2


def _counts(manifest: Manifest, dataset: str) -> np.ndarray:
    return np.array([part.file.rows for _, part in manifest.dataset(dataset)])


class Loader:
    def __init__(self, manifest: Manifest, run: RunFolder, batch_size: int, layout: Layout, rank: int) -> None:
        self._order = Order(_counts(manifest, "train"), batch_size, manifest.config.seed)
        share = batch_size // layout.processes
        self._rows = range(rank * share, (rank + 1) * share)
        self._micro_batch_size = layout.micro_batch_size
        # A window for each lane that the rows touch, and the next one while a lane moves on.
        lanes = self._rows[-1] // self._order.rows_per_lane - self._rows[0] // self._order.rows_per_lane + 1
        self._reader = ExampleReader(manifest, run, "train", max_open=(lanes + 1) * WINDOW)

    def micro_batches(self, step: int) -> dict[int, Batch]:
        """For the step after `step` finished ones, by their index in the global batch."""
        examples = [self._reader.read(*address) for address in self._order.locate(step, self._rows)]
        size = self._micro_batch_size
        return {(self._rows[i] // size): Batch.of(examples[i : i + size]) for i in range(0, len(examples), size)}

    def prefetch(self, steps: range) -> Generator[dict[int, Batch], None, None]:
        with ThreadPoolExecutor(1, "loader") as thread:
            ahead: deque[Future[dict[int, Batch]]] = deque()
            for step in steps:
                ahead.append(thread.submit(self.micro_batches, step))
                if len(ahead) > _STEPS_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()


def validation_batches(
    manifest: Manifest, run: RunFolder, limit: int, layout: Layout, rank: int
) -> list[tuple[Batch, bool]]:
    """This process's part of a fixed sample, each batch with whether it counts.

    ZeRO 3 needs the same number of forward passes on all processes, so one that runs short repeats a batch.
    """
    total = min(limit, manifest.totals("valid")["examples"])
    if not total:
        return []
    order = Order(_counts(manifest, "valid"), 1, manifest.config.seed)
    reader = ExampleReader(manifest, run, "valid", max_open=WINDOW)
    size = layout.micro_batch_size
    batches = []
    for round_start in range(0, total, size * layout.processes):
        first = round_start + rank * size
        positions = range(first, min(first + size, total)) or range(1)
        examples = [reader.read(*order.locate(position, range(1))[0]) for position in positions]
        batches.append((Batch.of(examples), first < total))
    return batches
