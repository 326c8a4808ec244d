"""Where a run's units come from, and the side file that holds them for each store shard."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from pipeline.config.schema import Config
from pipeline.io.storage import digest, file_sha256
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile
from pipeline.tokenizer.folder import tokenizer_digest
from preprocess.job import Job
from preprocess.phrases.mentions import KINDS
from preprocess.sequences import Mapped, long_digest, selected
from preprocess.stages.markers import TaskMarker
from preprocess.stages.stored import StoredShard, store_index

# Part of a side file's key: raise it with any change to what is marked.
RULES_VERSION = 1


def masked_kinds(config: Config) -> list[str]:
    """Returns which of `phrase` and `entity` the run masks."""
    return [kind for kind in KINDS if kind in config.maskings]


def supplied_kinds(config: Config) -> set[str]:
    """Returns the kinds of unit that come with the training documents, and so are in the store already."""
    spans = [{"phrase": source.phrases_field, "entity": source.entities_field} for source in config.corpus]
    return {kind for fields in spans for kind, field in fields.items() if field}


def list_path(config: Config) -> Path | None:
    """Returns the path of the user's list of units, `objective.units`, if there is one."""
    units = config.objective.unit_list
    return Path(units) if units else None


def needs_side_files(config: Config) -> bool:
    """Returns whether units must be matched from a list or mined."""
    return bool(masked_kinds(config) and (list_path(config) or not supplied_kinds(config)))


class StoredUnits(TaskMarker):
    """The marker of one store shard's side file of phrases and entities."""

    marks: ArrowFile
    mentions: dict[str, int]
    entries: int = 0  # in the list
    found: ArrowFile | None = None  # the keys of the entries that occur in this shard

    def files(self) -> list[ArrowFile | None]:
        return [self.marks, self.found]


@dataclass(frozen=True)
class UnitTask:
    """The work of marking one store shard's phrases and entities."""

    shard: StoredShard
    marker: Path
    scratch: Path  # for what the tasks share


@dataclass(frozen=True)
class UnitPlan:
    """The tasks that mark a corpus's units, and the training shards from which units are mined."""

    tasks: Sequence[UnitTask]  # one for each store shard, in order
    distinct: np.ndarray  # the index of one task for each shard's content, largest first
    training: np.ndarray  # the same for the training shards
    scratch: Path

    @classmethod
    def of(cls, job: Job) -> Self:
        store, root = store_index(job), job.run.shards
        contents = np.fromiter((shard.marked_content for shard in store.shards), "S32", len(store.summary))
        rows = np.flatnonzero(~store.summary["held_out"])
        training, firsts = np.unique(contents[rows], return_index=True)
        path = list_path(job.config)
        source = file_sha256(path) if path else Mapped(bytes.decode, training)
        key = long_digest(FORMAT_VERSION, RULES_VERSION, tokenizer_digest(job.run.tokenizer), source)
        scratch = job.run.scratch / f"units-{key}"

        def task(shard: StoredShard) -> UnitTask:
            return UnitTask(shard, root / job.shard_file("units", f"{digest(key, shard.marked_content)}.json"), scratch)

        def largest_first(indices: np.ndarray) -> np.ndarray:
            return indices[np.lexsort((indices, -store.summary["size"][indices]))]

        distinct = np.unique(contents, return_index=True)[1]
        return cls(Mapped(task, store.shards), largest_first(distinct), largest_first(rows[firsts]), scratch)

    def markers(self, indices: Iterable[int]) -> Sequence[Path]:
        """Returns the paths of these tasks' markers."""
        return Mapped(lambda task: task.marker, selected(self.tasks, indices))
