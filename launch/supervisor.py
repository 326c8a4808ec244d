"""Running a stage's processes on this machine: the first failure ends them all, and none is left behind."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from launch.display import ProgressDisplay
from pipeline.errors import STOP_SIGNALS, Failure, InputError, Stopped, describe_exit
from pipeline.events import EVENTS_VARIABLE

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Child:
    title: str
    log: Path
    arguments: list[str]  # a module, and its arguments
    environment: dict[str, str] = field(default_factory=dict)


def supervise(children: Sequence[Child], events_path: Path) -> None:
    events_path.write_bytes(b"")
    with ExitStack() as stack:
        events = stack.enter_context(events_path.open("rb"))
        display = stack.enter_context(ProgressDisplay())
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, processes)
        for child in children:
            processes.append(_start(child, events_path))
        while True:
            statuses = [process.poll() for process in processes]
            reported = None
            for event in _new_events(events):
                display.show(event)
                reported = reported or (event if event["kind"] == "failure" else None)
            if reported:
                # A process that was killed says nothing, and its peers' complaints would hide it.
                time.sleep(2 * _POLL_SECONDS)
                statuses = [process.poll() for process in processes]
            _raise_cause(children, statuses, reported)
            if all(status == 0 for status in statuses):
                return
            time.sleep(_POLL_SECONDS)


def _start(child: Child, events_path: Path) -> subprocess.Popen[bytes]:
    with child.log.open("ab") as log:
        return subprocess.Popen(
            # -P keeps a `training/` or `preprocess.py` in the working folder from standing in for ours.
            [sys.executable, "-P", "-u", "-m", *child.arguments],
            stdin=subprocess.PIPE,  # Closes when we die, which the child watches for.
            stdout=log,
            stderr=log,
            env=os.environ | child.environment | {EVENTS_VARIABLE: str(events_path)},
            start_new_session=True,  # A group of its own, so that its children end with it.
        )


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def _new_events(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    while (line := file.readline()).endswith(b"\n"):
        yield json.loads(line)
    file.seek(-len(line), os.SEEK_CUR)


def _raise_cause(children: Sequence[Child], statuses: list[int | None], reported: dict[str, Any] | None) -> None:
    if reported and reported["exit_status"]:
        raise (InputError if reported["exit_status"] == InputError.exit_status else Failure)(reported["message"])
    ended = [(status, child) for status, child in zip(statuses, children, strict=True) if status]
    # An exception or an abort is how the collectives react to a peer's death, so any other end is the cause.
    killed = [(status, child) for status, child in ended if status not in (1, -signal.SIGABRT)]
    if reported and not killed:
        raise Failure(f"{reported['message']}\nThe traceback is in {children[0].log.parent}.")
    for status, child in killed or ended:
        if -status in STOP_SIGNALS or status - 128 in STOP_SIGNALS:
            raise Stopped(f"{child.title} was told to stop. Run the same command to continue.")
        raise Failure(f"{describe_exit(child.title, status)} Its log is {child.log}.")
