"""`maskwright.Shards`, which gives a run's examples to another trainer."""

from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import torch

from pipeline.config.load import open_run
from pipeline.errors import InputError
from pipeline.io.paths import place
from pipeline.ragged import offsets_of
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import SEPARATOR, SEQUENCE
from pipeline.shards.reader import ExampleReader
from training.checkpoints.folder import step_of
from training.data.order import mix_of
from training.data.replay import Replay
from training.stability.rollbacks import Rollbacks

_WHOLE_NUMBERS = ("input_ids", "segment_ids", "target_positions", "target_ids", "levels", "decoder_ids")


class Shards(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """A run's examples in one phase: as a dataset of one pass in stored order, and as the batches of its steps.

    Passes beyond the stored ones have fresh masks.
    """

    def __init__(self, run: str | PathLike[str], split: str = "train", pass_number: int = 0, phase: int = 1) -> None:
        self._config, self._run = open_run(str(run))
        self._manifest, self._dataset, self._pass = Manifest.of(self._run), Dataset(split, phase - 1), pass_number
        shards = self._manifest.dataset(self._dataset)
        if not shards or pass_number < 0:
            raise InputError(
                f"{run} has no split `{split}` in phase {phase} and pass {pass_number}. Try train or valid."
            )
        self._sources = shards.sources
        self._sizes = shards.rows.take(pass_number, axis=1, mode="wrap")
        self._firsts = offsets_of(self._sizes)

    @property
    def sources(self) -> list[str]:
        """The names of the run's sources, which an example's `source` indexes."""
        return self._manifest.config.source_names

    @property
    def mixture(self) -> dict[str, float]:
        """Each source's share of the examples that the phase trains on, or of those in the validation split."""
        is_mixed = self._dataset.split == "train" and not self._config.tasks
        mix = mix_of(self._manifest, self._dataset.phase) if is_mixed else []
        shares = np.zeros(len(self._sizes))
        for weight, shards in mix or [(1.0, np.arange(len(shares)))]:
            shares[shards] += float(weight) * self._sizes[shards] / max(1, self._sizes[shards].sum())
        totals, names = np.bincount(self._sources, shares) / (shares.sum() or 1), self.sources
        return {names[source]: float(totals[source]) for source in np.unique(self._sources)}

    @cached_property
    def steps(self) -> range:
        """The numbers of the phase's steps, which count from 1 over the whole run. A fork has only its own."""
        if self._dataset.split != "train":
            raise InputError(f"Only the train split has steps and batches. Index the {self._dataset.split} split.")
        steps, origin = self._replay.phases[self._dataset.phase].steps, self._config.fork_from
        return range(max(steps.start, step_of(place(origin)) if origin else 0) + 1, steps.stop + 1)

    def batch(self, step: int, rank: int = 0, processes: int = 1) -> list[dict[str, np.ndarray]]:
        """Returns the examples that the run trains on at one of `steps`, or the part that one of `processes` reads."""
        if step not in self.steps:
            span = f"steps {self.steps[0]} to {self.steps[-1]}" if self.steps else "no steps"
            raise InputError(f"Phase {self._dataset.phase + 1} has {span}, so not {step}. Choose from `steps`.")
        phase = self._replay.phases[self._dataset.phase]
        size = phase.config.train.batch_size
        if not 0 <= rank < processes or size % processes:
            raise InputError(f"`processes` must divide the batch of {size}, and `rank` be from 0 to one below it.")
        rows = range(rank * size // processes, (rank + 1) * size // processes)
        return [self._read(*address) for address in self._replay.locate(phase, step - 1, rows)]

    def example(self, index: int) -> dict[str, np.ndarray]:
        """Returns an example of the pass, by its place in stored order."""
        index = range(len(self))[index]
        shard = int(self._firsts.searchsorted(index, side="right")) - 1
        return self._read(self._pass, shard, index - int(self._firsts[shard]))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        """Returns `example(index)` as tensors."""
        return {name: torch.from_numpy(array) for name, array in self.example(index).items()}

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's worker opens the files for itself."""
        return {name: value for name, value in vars(self).items() if name not in ("_reader", "_replay")}

    @cached_property
    def _reader(self) -> ExampleReader:
        return ExampleReader(self._manifest, self._run, self._dataset, max_open=1024)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._config, self._run, self._manifest, Rollbacks.of(self._run))

    def _read(self, pass_number: int, shard: int, row: int) -> dict[str, np.ndarray]:
        example = self._reader.read(pass_number, shard, row)
        length = len(example.input_ids)
        offsets = np.append(np.flatnonzero(example.marks & SEQUENCE), length)
        numbers = {name: getattr(example, name) for name in _WHOLE_NUMBERS} | example.labels
        numbers |= {
            "sequence_offsets": offsets,
            "position_ids": np.arange(length) - offsets[:-1].repeat(np.diff(offsets)),
            "separator_positions": np.flatnonzero(example.marks & SEPARATOR),
            "source": self._sources[shard],
        }
        arrays = {name: np.array(one, np.int64) for name, one in numbers.items() if one is not None}
        return arrays if example.target_values is None else arrays | {"target_values": example.target_values.copy()}
