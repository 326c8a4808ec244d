"""Taking a run folder for one job, without harm to what is in it."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.errors import InputError
from pipeline.run_folder import RunFolder


@contextmanager
def claim(run: RunFolder) -> Iterator[None]:
    """The lock ends with this process, so a dead job's never blocks."""
    # Only we write `format_version` first; a config.yaml of the user's own must not be overwritten.
    if not (run.config.is_file() and run.config.read_bytes().startswith(b"format_version:")):
        for path in (run.config, run.tokenizer, run.manifest, run.checkpoints, run.metrics, run.export):
            if path.exists():
                raise InputError(f"{run.root} is not a run folder, yet it holds {path.name}. Choose another output.")
    try:
        run.logs.mkdir(parents=True, exist_ok=True)
        run.shards.mkdir(parents=True, exist_ok=True)
        lock = (run.logs / "lock").open("w")
    except OSError as error:
        raise InputError(f"Cannot write to {error.filename}: {error.strerror}. Choose another place.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another job is working in {run.root}. Wait for it, or choose another output.") from None
        yield
