"""Running a stage's processes on this machine: the first failure ends them all, and none is left behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from launch.display import ProgressDisplay
from pipeline.errors import STOP_SIGNALS, Crash, Failure, InputError, Stopped, describe_exit
from pipeline.events import EVENTS_VARIABLE

_POLL_SECONDS = 0.05
_BY_STATUS = {kind.exit_status: kind for kind in (Failure, InputError, Stopped)}

Event = dict[str, Any]
Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Child:
    title: str
    log: Path
    arguments: list[str]  # a module, and its arguments
    environment: dict[str, str] = field(default_factory=dict)

    def start(self, environment: dict[str, str], stdout: int | None = None) -> Process:
        with self.log.open("ab") as log:
            return subprocess.Popen(
                # -P keeps a `training/` or `preprocess.py` in the working folder from standing in for ours.
                [sys.executable, "-P", "-u", "-m", "pipeline.start", *self.arguments],
                stdin=subprocess.PIPE,  # Closes when we die, which the child watches for.
                stdout=stdout or log,
                stderr=log,
                env=os.environ | self.environment | environment,
                start_new_session=True,  # A group of its own, so that its children end with it.
            )


class Watcher(Protocol):
    def __call__(self, processes: Sequence[Process], events: Sequence[Event]) -> None:
        """Called many times a second, with the new events. It may raise, which ends the processes."""


def supervise(children: Sequence[Child], progress: Path, watchers: Sequence[Watcher] = ()) -> None:
    """`progress` is kept up to date, for `maskwright status`."""
    with ExitStack() as stack:
        pipe, batches = stack.enter_context(_event_pipe())
        display = stack.enter_context(ProgressDisplay(progress))
        processes: list[Process] = []
        stack.callback(end_processes, processes)
        for child in children:
            processes.append(child.start({EVENTS_VARIABLE: str(pipe)}))
        while True:
            statuses, events = [process.poll() for process in processes], next(batches)
            for event in events:
                display.show(event)
            reported = next((event for event in events if event["kind"] == "failure"), None)
            if reported:
                # A process that was killed says nothing, and its peers' complaints would hide it.
                time.sleep(2 * _POLL_SECONDS)
                statuses = [process.poll() for process in processes]
            _raise_cause(children, statuses, reported)
            if all(status == 0 for status in statuses):
                return
            for watch in watchers:
                watch(processes, events)
            time.sleep(_POLL_SECONDS)


def end_processes(processes: Sequence[Process]) -> None:
    """Outright: nothing half-written counts, and a process that waits for a dead peer would not heed a request."""
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):  # It is stuck in the kernel, and will do nothing more.
            process.wait(10)
        if process.stdin:
            process.stdin.close()


@contextmanager
def _event_pipe() -> Iterator[tuple[Path, Iterator[list[Event]]]]:
    """Its path, and an endless supply of the events that have arrived."""

    def batches() -> Iterator[list[Event]]:
        unfinished = b""
        while True:
            *lines, unfinished = (unfinished + (pipe.read() or b"")).split(b"\n")
            events = []
            for line in lines:
                with suppress(ValueError):  # The pipe was full.
                    events.append(json.loads(line))
            yield events

    with tempfile.TemporaryDirectory(prefix="maskwright-") as folder:
        os.mkfifo(path := Path(folder, "events"))
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
            yield path, batches()


def _raise_cause(children: Sequence[Child], statuses: list[int | None], reported: Event | None) -> None:
    if reported and reported["exit_status"]:
        raise _BY_STATUS[reported["exit_status"]](reported["message"])
    ended = [(status, child) for status, child in zip(statuses, children, strict=True) if status]
    # An exception or an abort is how the collectives react to a peer's death, so any other end is the cause.
    killed = [(status, child) for status, child in ended if status not in (1, -signal.SIGABRT)]
    if reported and not killed:
        raise Crash(f"{reported['message']}\nThe traceback is in {children[0].log.parent}.")
    for status, child in killed or ended:
        if -status in STOP_SIGNALS or status == Stopped.exit_status:
            raise Stopped(f"{child.title} was told to stop. Run the same command to continue.")
        raise Crash(f"{describe_exit(child.title, status)} Its log is {child.log}.")
