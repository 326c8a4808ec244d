"""`python -m pipeline.start MODULE ARGUMENT…` runs a module of ours, and is done with its imports sooner.

With `--standby MODULE`, the process is started before its work is known, and waits for its orders on standard input.
"""

import gc
import importlib
import json
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.run.events import print_traceback

STANDBY = "--standby"


def collect_seldom() -> None:
    """Makes garbage collection rare, as it would keep walking the millions of lasting objects of torch and Beam."""
    gc.set_threshold(200_000)


@contextmanager
def _making_lasting_objects() -> Iterator[None]:
    """Suspends garbage collection during a program's imports, and keeps later collections off what they made."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def clean_tracebacks() -> None:
    """Has an uncaught exception printed with no terminal code and no secret."""
    sys.excepthook = lambda _kind, error, _traceback: print_traceback(error)


def _stand_by(name: str) -> None:
    """Calls a module's `warm_up`, and then its `main` with the arguments that the launcher sends."""
    try:
        with _making_lasting_objects():
            module = importlib.import_module(name)
            module.warm_up()
    finally:  # An error must also wait, as there is no log for it yet.
        arguments = _take_orders()
    module.main(*arguments)


def _take_orders() -> list[str]:
    if not (line := sys.stdin.buffer.readline()):  # The launcher has died.
        os._exit(0)
    orders = json.loads(line)
    os.environ.update(orders["environment"])
    with open(orders["log"], "ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    return orders["arguments"]


if __name__ == "__main__":
    collect_seldom()
    clean_tracebacks()
    del sys.argv[0]
    if sys.argv[0] == STANDBY:
        _stand_by(sys.argv[1])
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
