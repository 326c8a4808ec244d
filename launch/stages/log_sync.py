"""An object cannot be appended to, so a job in object storage keeps its metrics and logs locally, and sends copies."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launch.display import say
from launch.stages import lease
from pipeline.io.paths import copy_file, files_under, remove
from pipeline.run.folder import RunFolder

_GROWING = re.compile(r"journal\.jsonl|(?!node-)[^/]+\.log")  # A node's log is private: set-up lines print there.


@contextmanager
def keeping_desk(run: RunFolder, held: lease.Lease) -> Iterator[None]:
    """Also renews the lease, and gives it up at the end."""
    published, sent, is_over = run.published(), _fetch(run), threading.Event()

    def publish() -> None:
        for path in (run.metrics, run.progress, *_logs(run)):
            name = str(path.relative_to(run.desk))
            with suppress(FileNotFoundError):
                if (changed := path.stat().st_mtime_ns) != sent.get(name):
                    (published.desk / name).write_bytes(path.read_bytes())
                    sent[name] = changed

    def renew() -> None:
        if not held.renew():
            say(f"Error: Another job has taken over {run.root}, as this one could not renew its lease. Stopping.")
            os._exit(1)  # Its processes end with it.

    # Apart, so that a long upload cannot cost the lease.
    threads = [threading.Thread(target=_repeat, args=(work, is_over), daemon=True) for work in (renew, publish)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
        renew()
        publish()
        held.renew(released=True)


def _logs(run: RunFolder) -> list[Path]:
    return [path for path in run.logs.iterdir() if _GROWING.fullmatch(path.name)]


def _fetch(run: RunFolder) -> dict[str, int]:
    """What another machine published outranks what an earlier job left here. Returns the copies' times."""
    published = run.published()
    for path in (run.metrics, *_logs(run)):
        remove(path)
    names = [f"logs/{name}" for name in files_under(published.logs) if _GROWING.fullmatch(name)]
    if published.metrics.is_file():
        names.append(run.metrics.name)
    for name in names:
        copy_file(published.desk / name, run.desk / name)
    return {name: (run.desk / name).stat().st_mtime_ns for name in names}


def _repeat(work: Callable[[], None], is_over: threading.Event) -> None:
    while not is_over.wait(lease.SECONDS_BETWEEN_RENEWALS):
        with suppress(Exception):  # The next round tries again.
            work()
