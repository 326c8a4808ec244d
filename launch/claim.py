"""Taking a run folder for one job, without harm to what is in it."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from launch.desk import keeping_desk
from launch.lease import Lease
from pipeline.errors import InputError, as_full_disk
from pipeline.places import is_remote
from pipeline.run_folder import RunFolder

_ATTEMPTS = 10


@contextmanager
def claim(run: RunFolder) -> Iterator[None]:
    """The lock ends with this process, so a dead job's never blocks."""
    # Only we write `format_version` first; a config.yaml of the user's own must not be overwritten.
    if not (run.config.is_file() and run.config.read_bytes().startswith(b"format_version:")):
        for path in (run.config, run.tokenizer, run.manifest, run.checkpoints, run.published().metrics, run.export):
            if path.exists():
                raise InputError(f"{run.root} is not a run folder, yet it holds {path.name}. Choose another output.")
    try:
        run.logs.mkdir(parents=True, exist_ok=True)
        if not is_remote(run.shards):
            run.shards.mkdir(parents=True, exist_ok=True)
        lock = (run.logs / "lock").open("a+")
    except OSError as error:
        refusal = InputError(f"Cannot write to {error.filename}: {error.strerror}. Choose another place.")
        raise as_full_disk(error) or refusal from None
    with lock:
        for _ in range(_ATTEMPTS):  # `status` holds it for an instant.
            if _take(lock, fcntl.LOCK_EX):
                break
            time.sleep(0.05)
        else:
            lock.seek(0)
            raise _refusal(run, lock.read())
        with suppress(OSError):
            lock.truncate(0)
            os.write(lock.fileno(), f" (process {os.getpid()} on {socket.gethostname()})".encode())
        if not is_remote(run.root):
            yield
            return
        lease = Lease(run)
        if (holder := lease.take()) is not None:
            raise _refusal(run, holder)
        with keeping_desk(run, lease):
            yield


def _refusal(run: RunFolder, holder: str) -> InputError:
    return InputError(f"Another job is working in {run.root}{holder}. Wait for it, or choose another output.")


def is_claimed(run: RunFolder) -> bool:
    if is_remote(run.root):
        return Lease(run).is_held()
    with suppress(FileNotFoundError), (run.logs / "lock").open() as lock:
        return not _take(lock, fcntl.LOCK_SH)
    return False


def _take(lock: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
