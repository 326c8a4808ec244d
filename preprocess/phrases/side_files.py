"""Where a run's units come from, and the side file that holds them for each store shard."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeline.config.schema import Config
from pipeline.io.storage import Marker, digest, file_sha256
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile
from pipeline.tokenizer.folder import tokenizer_digest
from preprocess.job import Job
from preprocess.phrases.mentions import KINDS
from preprocess.stages.stored import StoredShard, stored_groups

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


class StoredUnits(Marker):
    """The marker of one store shard's side file of phrases and entities."""

    marks: ArrowFile
    mentions: dict[str, int]
    entries: int = 0  # in the list
    found: ArrowFile | None = None  # the keys of the entries that occur in this shard


@dataclass(frozen=True)
class UnitTask:
    """The work of marking one store shard's phrases and entities."""

    shard: StoredShard
    marker: Path
    scratch: Path  # for what the tasks share

    def is_done(self, root: Path) -> bool:
        if not self.marker.is_file():
            return False
        units = StoredUnits.load(self.marker)
        return all(file.is_present(root) for file in (units.marks, units.found) if file)


@dataclass(frozen=True)
class UnitPlan:
    """The tasks that mark a corpus's units, and the training shards from which units are mined."""

    tasks: list[UnitTask]  # one for each store shard, largest first
    training: list[StoredShard]

    @classmethod
    def of(cls, job: Job) -> Self:
        shards = [(shard, group.held_out) for group, stored in stored_groups(job) for shard in stored.shards]
        training = {shard.marked_content: shard for shard, held_out in shards if not held_out}
        path = list_path(job.config)
        source = file_sha256(path) if path else sorted(training)
        key = digest(FORMAT_VERSION, RULES_VERSION, tokenizer_digest(job.run.tokenizer), source)
        folder, scratch = job.run.shards / "units", job.run.scratch / f"units-{key}"
        stores = {shard.marked_content: shard for shard, _ in shards}
        tasks = [UnitTask(store, folder / f"{digest(key, name)}.json", scratch) for name, store in stores.items()]
        return cls(sorted(tasks, key=lambda task: -task.shard.file.size), list(training.values()))
