"""A preprocessing job, and the stages that it consists of."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from pipeline.config.schema import Config
from pipeline.io.fan_out import fan_out
from pipeline.run.folder import RunFolder
from preprocess.corpus.groups import Group
from preprocess.data_format import DATA_FORMAT

# Amounts of work by name, such as {"documents": 120}, which the runner adds up for each stage.
Counters = Mapping[str, int]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Job:
    """What every task is given: the config, and the corpus divided into groups of files."""

    config: Config
    groups: list[Group]
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)  # Tells this job from others on the same workers.
    data_format: int = DATA_FORMAT  # The driver decides it once, by `data_format_of`.

    @property
    def run(self) -> RunFolder:
        return RunFolder.of(self.config)

    @property
    def has_marks_files(self) -> bool:
        """Whether each store shard gets a side file of marks. In data format 1, they are always in its own file."""
        return self.data_format > 1 and self.config.needs_marks

    @property
    def expected_shards(self) -> int:
        """The number of shards that the groups' sizes suggest. A large file may yet be divided."""
        return sum(-(-group.size // self.config.data.shard_size) or 1 for group in self.groups)

    @property
    def task_folder(self) -> Path:
        """The scratch folder through which the runner hands out this job's tasks."""
        return self.run.scratch / f"job-{self.attempt}"

    def shard_file(self, folder: str, name: str) -> str:
        """Returns the path of a file in one of the shards' folders, under their root. Data format 1 has them flat."""
        return f"{folder}/{fan_out(name) if self.data_format > 1 else name}"


def once_per_job(function: Callable[[Job], Result]) -> Callable[[Job], Result]:
    """Keeps a function's result for the latest job. It is for what finished stages have settled for good."""
    latest: list[tuple[Job, Result]] = []

    @wraps(function)
    def remembering(job: Job) -> Result:
        if not (known := [result for one, result in latest if one is job]):
            known = [function(job)]
            latest[:] = [(job, known[0])]
        return known[0]

    return remembering


@dataclass(frozen=True)
class Stage:
    """One step of preprocessing, made of independent tasks. Beam runs it as a transform that is named by its `title`.

    `plan` lists the tasks, largest first, once the stage before has finished. `work` does one, and may return counters
    for the runner's console. Tasks pass their results on through files, and may run twice.
    """

    title: str
    plan: Callable[[Job], Sequence[Any]]
    work: Callable[[Job, Any], Counters | None]
    # The folders of the shuffles that its tasks are to read. For a large corpus, these are merged first.
    shuffles: Callable[[Job], Sequence[Path]] | None = None

    def run(self, job: Job, task: Any) -> dict[str, int]:
        """Does one task, and returns its counters as Python's own integers."""
        return {name: int(amount) for name, amount in (self.work(job, task) or {}).items()}


def count_dropped(by_reason: Mapping[str, int]) -> dict[str, int]:
    """The counters of dropped documents, such as `dropped_duplicate`, which every stage names alike."""
    return {f"dropped_{reason}": count for reason, count in by_reason.items()}
