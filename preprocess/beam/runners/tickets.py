"""What the graph carries for each task. A runner holds all of that in memory, so a long plan goes through a file."""

import hmac
import pickle
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import DamagedError
from pipeline.io.paths import read_range
from pipeline.io.storage import staged

MOST_CARRIED = 1024
_SIGNATURE_SIZE = 32

# A pickled task, or the name of the file that has it, and the range of its bytes there.
Ticket = bytes | tuple[str, int, int]


def issue_tickets(tasks: Sequence[Any], folder: Path, key: bytes) -> list[Ticket]:
    """Returns a ticket for each task. The tasks are taken one at a time, and those of a long plan go into `folder`."""
    if len(tasks) <= MOST_CARRIED:
        return [pickle.dumps(task) for task in tasks]
    name, start = f"tasks-{uuid.uuid4().hex[:8]}", 0  # Two workers may plan the same stage.
    tickets: list[Ticket] = []
    with staged(folder / name) as temporary, temporary.open("wb") as file:
        for task in tasks:
            end = start + file.write(seal(task, key, f"{name}:{start}"))
            tickets.append((name, start, end))
            start = end
    return tickets


def task_for(ticket: Ticket, folder: Path, key: bytes) -> Any:
    """Returns the task that a ticket stands for."""
    if isinstance(ticket, bytes):
        return pickle.loads(ticket)
    name, start, end = ticket
    return unseal(read_range(folder / name, start, end), key, f"{name}:{start}", folder / name)


def seal(value: Any, key: bytes, label: str) -> bytes:
    """Pickles a value and signs it under a label, so that writing to the run folder is no way to run code."""
    pickled = pickle.dumps(value)
    return _signature(pickled, key, label) + pickled


def unseal(sealed: bytes, key: bytes, label: str, origin: Path) -> Any:
    """Returns the value that was sealed with this key and label, or raises `DamagedError`."""
    pickled = memoryview(sealed)[_SIGNATURE_SIZE:]
    if not hmac.compare_digest(sealed[:_SIGNATURE_SIZE], _signature(pickled, key, label)):
        raise DamagedError(f"{origin} is not what this job wrote. Run the same command to continue.")
    return pickle.loads(pickled)


def _signature(pickled: bytes | memoryview, key: bytes, label: str) -> bytes:
    signer = hmac.new(key, label.encode() + b"\0", "sha256")
    signer.update(pickled)
    return signer.digest()
