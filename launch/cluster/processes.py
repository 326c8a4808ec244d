"""Starting and ending child processes on this machine, so that none is left behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol

from pipeline.run.events import EVENTS_VARIABLE, TITLE_VARIABLE
from pipeline.start import STANDBY

# A container's image outranks the environment that it is started in. So a script also exports `launch.env` with this.
COPY_PREFIX = "MASKWRIGHT_ENV_"

Event = dict[str, Any]
Process = subprocess.Popen[bytes]

# -P keeps a `training/` or `preprocess.py` in the working folder from standing in for ours.
PYTHON_FLAGS = ("-P", "-u", "-m")

# glibc would hand each large array back to the kernel and fault it in again, which can double a CPU step's time.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}

DRIVER_MODULE = "preprocess.prepare"
DRIVER_DEFAULTS = ALLOCATOR_SETTINGS | {"OMP_NUM_THREADS": "1"}

_standbys: dict[str, Process] = {}


@dataclass(frozen=True)
class Child:
    """The description of a Python process to start, on any node."""

    title: str
    log: Path
    arguments: list[str]  # a module, and its arguments
    environment: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)  # variables that its machine's own values outrank
    node: int = 0
    is_service: bool = False  # It runs until the others are done.

    def start(self, environment: dict[str, str], stdout: int | None = None) -> Process:
        """Starts the process on this machine, with `environment` over its own variables."""
        variables = self.defaults | _inherited() | self.environment | environment | {TITLE_VARIABLE: self.title}
        module, *arguments = self.arguments
        with self.log.open("ab") as log:
            if standby := _standbys.pop(module, None):
                orders = {"arguments": arguments, "environment": variables, "log": str(self.log)}
                try:
                    assert standby.stdin
                    standby.stdin.write(json.dumps(orders).encode() + b"\n")
                    standby.stdin.flush()
                    return standby
                except BrokenPipeError:  # If it dies again, its log will say why.
                    end_processes([standby])
            return _start(self.arguments, variables, stdout or log, log)


def _inherited() -> dict[str, str]:
    copies = {name.removeprefix(COPY_PREFIX): one for name, one in os.environ.items() if name.startswith(COPY_PREFIX)}
    return os.environ | copies


def _start(
    arguments: list[str], variables: dict[str, str], stdout: int | IO[bytes], stderr: int | IO[bytes]
) -> Process:
    return subprocess.Popen(
        [sys.executable, *PYTHON_FLAGS, "pipeline.start", *arguments],
        stdin=subprocess.PIPE,  # Closes when we die, which the child watches for.
        stdout=stdout,
        stderr=stderr,
        env=variables,
        start_new_session=True,  # A group of its own, so that its children end with it.
    )


@contextmanager
def standing_by(module: str, defaults: dict[str, str]) -> Iterator[None]:
    """Starts a process that does its imports while the launcher is busy. It serves as the next `Child` of `module`.

    It gets that child's variables only then, so `dismiss_standby` must come first if an import might read them.
    """
    _standbys[module] = _start([STANDBY, module], defaults | _inherited(), subprocess.DEVNULL, subprocess.DEVNULL)
    try:
        yield
    finally:
        dismiss_standby(module)


def dismiss_standby(module: str) -> None:
    """Ends the process that stands by for `module`, if there is one."""
    if standby := _standbys.pop(module, None):
        end_processes([standby])


class Group(Protocol):
    """Children that are running, wherever that is."""

    def poll(self) -> tuple[list[int | None], list[Event]]:
        """Returns each one's exit status, and the new events. A child's last events come no later than its status."""

    def send_signal(self, number: int) -> None:
        """Sends a signal to every child."""


class LocalGroup:
    """A `Group` of children on this machine."""

    def __init__(self, processes: list[Process], batches: Iterator[list[Event]]) -> None:
        self._processes, self._batches = processes, batches

    def poll(self) -> tuple[list[int | None], list[Event]]:
        return [process.poll() for process in self._processes], next(self._batches)

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)


@contextmanager
def running_here(children: Sequence[Child]) -> Iterator[LocalGroup]:
    """Starts the children on this machine, and kills them when the block ends."""
    with ExitStack() as stack:
        pipe, batches = stack.enter_context(_event_pipe())
        processes: list[Process] = []
        stack.callback(end_processes, processes)
        for child in children:
            processes.append(child.start({EVENTS_VARIABLE: str(pipe)}))
        yield LocalGroup(processes, batches)


def end_processes(processes: Sequence[Process]) -> None:
    """Kills the processes and their children outright.

    Nothing half-written counts, and a process that waits for a dead peer would not heed a request.
    """
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):  # It is stuck in the kernel, and will do nothing more.
            process.wait(10)
        if process.stdin:
            with suppress(BrokenPipeError):  # Its orders were never read.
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
