"""What every task is told, and the shape of a stage."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.config.schema import Config
from pipeline.run.folder import RunFolder
from preprocess.corpus.groups import Group


@dataclass(frozen=True)
class Job:
    config: Config
    groups: list[Group]
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)  # Tells this job from others on the same workers.

    @property
    def run(self) -> RunFolder:
        return RunFolder.of(self.config)


@dataclass(frozen=True)
class Stage:
    """`plan` lists the tasks, largest first, once the stage before has finished. `work` does one.

    Tasks pass their results on through files, and may run twice.
    """

    title: str
    plan: Callable[[Job], Sequence[Any]]
    work: Callable[[Job, Any], None]
