"""A remote worker's side of a job. It reaches the command through a folder in the run's scratch space.

    job            The job and its stages, which each process reads once.
    alive          When the command last gave a sign of life.
    N/size         The number of tasks in stage N, and the notices of its planning.
    N/plan         Their tickets. Those of a long plan point into `N/tasks-*`.
    N/news/I       Task I has finished; its notices. The command removes what it has read, so its listings stay short.
    N/done/XX/I    Task I has finished; its counters, which only a worker reads.
    N/failed/I     Why task I, or `plan`, failed.

A runner that loses a worker computes that worker's steps again, and the steps that led to them. A second planning would
list only what is unfinished by then, under other numbers, and tasks would be passed over. So the first plan stands.
"""

import json
import os
import socket
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from pipeline.config.withheld import masked
from pipeline.errors import Failure, InputError
from pipeline.hub.datasets import source_place
from pipeline.io.fan_out import fan_out
from pipeline.io.paths import place
from pipeline.io.storage import staged, write_text
from pipeline.messages import without_secrets
from pipeline.run import events
from preprocess.beam.internals import pickle_code, unpickle_code
from preprocess.beam.runners.installation import describe_difference, versions
from preprocess.beam.runners.tickets import Ticket, issue_tickets, seal, task_for, unseal
from preprocess.job import Counters, Job, Stage

# Long enough for a break in the network, or a clock that is a little wrong.
SILENT_SECONDS = 300

# Tasks share tables that belong to the process, and runners call from many threads.
_ONE_TASK = threading.Lock()


@dataclass(frozen=True)
class Mailbox:
    """The folder through which remote workers get the job and record its tasks. It is their `Dispatcher`."""

    folder: str
    versions: tuple[tuple[str, str], ...]  # the command's
    samples: tuple[str, ...]  # a file of each source, to look for
    key: bytes = field(repr=False)  # Signs the pickles. Only the graph holds it.

    def path(self, name: str) -> Path:
        return place(self.folder) / name

    def post(self, job: Job, stages: Sequence[Stage]) -> None:
        """Writes the job and its stages for the workers to read."""
        job = replace(job, config=masked(job.config))  # It lies in the run folder, and no task needs those values.
        self._seal("job", (job, pickle_code(list(stages))))

    def check(self) -> None:
        """Raises InputError unless this machine has the command's versions, and sees the run folder and the corpus."""
        who = f"The worker on {socket.gethostname()}"
        if difference := describe_difference(versions(), dict(self.versions)):
            raise InputError(f"{who} {difference}")
        for path in (self.path("job"), *map(source_place, self.samples)):
            is_ours = path == self.path("job")
            try:
                reason = None if path.is_file() else "it is not there"
            except Exception as error:  # Each store has its own errors for a missing login.
                reason = str(error)
            if reason:
                raise InputError(
                    f"{who} cannot see {f'the run folder {path.parents[2]}' if is_ours else path}: {reason}. "
                    "Mount it at the same path on every worker, or use s3:// or gs:// and give the workers access."
                )

    def done(self, number: int, task: str) -> Path:
        """Returns the path that records a finished task, or a finished `plan`."""
        return self.path(f"{number}/plan" if task == "plan" else f"{number}/done/{fan_out(task)}")

    def plan(self, number: int) -> list[Ticket]:
        """Lists the tickets of a stage's tasks, the same each time."""
        saved = f"{number}/plan"
        with self._turn() as (job, stages):
            if self.path(f"{number + 1}/plan").is_file():
                return []
            if not self.path(saved).is_file():
                with self._recording(f"{number}/failed/plan", stages[number]) as notices:
                    tickets = issue_tickets(stages[number].plan(job), self.path(str(number)), self.key)
                if not self.path(saved).is_file():  # A worker that was given up for lost may have come first.
                    write_text(self.path(f"{number}/size"), json.dumps({"tasks": len(tickets), "notices": notices}))
                    self._seal(saved, tickets)
                    return tickets
            return self.unseal(saved)

    def work(self, number: int, index: int, ticket: Ticket) -> Counters:
        """Does a task once, and returns its counters each time: a runner discards those of a step that it repeats."""
        done = self.done(number, str(index))
        with self._turn() as (job, stages):
            if done.is_file():
                return json.loads(done.read_bytes())
            with self._recording(f"{number}/failed/{index}", stages[number]) as notices:
                counters = stages[number].run(job, task_for(ticket, self.path(str(number)), self.key))
            # First, as a task that is done is not run again. The command counts repeated news once.
            write_text(self.path(f"{number}/news/{index}"), json.dumps(notices) if notices else "")
            write_text(done, json.dumps(counters))
            return counters

    @contextmanager
    def _turn(self) -> Iterator[tuple[Job, list[Stage]]]:
        with _ONE_TASK:
            opened = _open(self)
            try:
                is_wanted = time.time() - float(self.path("alive").read_bytes()) < SILENT_SECONDS
            except FileNotFoundError:
                is_wanted = False
            if not is_wanted:  # No runner stops a job whose command was killed.
                raise Failure(
                    f"The worker on {socket.gethostname()} gave up, as it had no sign of the command for "
                    f"{SILENT_SECONDS} s. Check the clocks of both machines, and run the same command to continue."
                )
            yield opened

    @contextmanager
    def _recording(self, name: str, stage: Stage) -> Iterator[list[str]]:
        """Yields a list that holds the block's notices once it has ended."""
        notices: list[str] = []
        try:
            with _captured_events() as captured, events.reporting_failure(f"{stage.title}, on {socket.gethostname()},"):
                yield notices
        except Exception:
            with suppress(Exception):  # The runner still has the exception itself.
                (failure,) = (event for event in captured if event["kind"] == "failure")
                write_text(
                    self.path(name),
                    json.dumps(failure | {"traceback": without_secrets(traceback.format_exc())}),
                )
            raise
        notices += [event["message"] for event in captured if event["kind"] == "notice"]

    def _seal(self, name: str, value: Any) -> None:
        with staged(self.path(name)) as temporary:
            temporary.write_bytes(seal(value, self.key, name))

    def unseal(self, name: str) -> Any:
        return unseal(self.path(name).read_bytes(), self.key, name, self.path(name))


@lru_cache(maxsize=1)
def _open(mailbox: Mailbox) -> tuple[Job, list[Stage]]:
    mailbox.check()  # A worker may have joined since the cluster was checked.
    job, stages = mailbox.unseal("job")
    return job, unpickle_code(stages)


@contextmanager
def _captured_events() -> Iterator[list[dict[str, Any]]]:
    """Stands in for the launcher's pipe. The list is filled when the block ends."""
    captured: list[dict[str, Any]] = []
    reader, writer = os.pipe()
    for end in (reader, writer):
        os.set_blocking(end, False)
    before = os.environ.get(events.EVENTS_VARIABLE)
    os.environ[events.EVENTS_VARIABLE] = f"/dev/fd/{writer}"
    try:
        yield captured
    finally:
        del os.environ[events.EVENTS_VARIABLE]
        os.environ.update({events.EVENTS_VARIABLE: before} if before else {})
        os.close(writer)
        with open(reader, "rb", buffering=0) as pipe:
            for line in (pipe.read() or b"").splitlines():
                with suppress(ValueError):  # The pipe was full.
                    captured.append(json.loads(line))
