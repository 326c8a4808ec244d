"""Dask's scheduler and workers on loopback, and drivers. All are forked from one process, which imports once."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


class Cluster:
    def __enter__(self):
        self._nursery = subprocess.Popen(
            [sys.executable, "-m", "tests.preprocess.cluster"],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._nursery.pid, signal.SIGKILL)
        self._nursery.communicate()

    def scheduler(self):
        """Its process and address."""
        return self._start("scheduler")

    def worker(self, scheduler, threads=1):
        return self._start(f"worker {scheduler} {threads}")[0]

    def driver(self, root):
        """What the launcher starts to preprocess a run."""
        return self._start(f"driver {root}")[0]

    def _start(self, order):
        print(order, file=self._nursery.stdin, flush=True)
        pid, address = self._nursery.stdout.readline().split()
        return psutil.Process(int(pid)), address


async def _serve(kind, address=None, threads=None):
    from distributed import Scheduler, Worker

    if kind == "scheduler":
        node = Scheduler(port=0, **_LOOPBACK)
    else:
        node = Worker(address, nthreads=int(threads), memory_limit=0, **_LOOPBACK)
    async with node:
        print(os.getpid(), node.address, flush=True)
        await node.finished()


def _drive(root):
    """Leaves the counters of Beam's result beside the run folder, unless the runner has none."""
    import apache_beam as beam

    from pipeline.config.load import open_run
    from preprocess.beam.internals import listen_on_loopback
    from preprocess.prepare import prepare
    from tests.preprocess.counters import counters_of

    print(os.getpid(), "-", flush=True)
    os.dup2(2, 1)
    listen_on_loopback()  # For Beam's embedded job server.
    results, run = [], beam.Pipeline.run
    beam.Pipeline.run = lambda *arguments: results.append(run(*arguments)) or results[-1]
    prepare(open_run(root)[0])
    with suppress(NotImplementedError):
        Path(f"{root}.json").write_text(json.dumps(counters_of(results[-1])))


def _heed_holds():
    """While a run folder has a file `hold`, tokenising waits once as many groups are done as the file says."""
    from preprocess.stages import store_stage

    open_group = store_stage.GroupReader

    def open_unless_held(job, group):
        with suppress(FileNotFoundError):
            while int((job.run.root / "hold").read_text()) <= len(list(job.run.shards.rglob("*-marks.json"))):
                time.sleep(0.02)
        return open_group(job, group)

    store_stage.GroupReader = open_unless_held


def _fork_on_order():
    import dask
    import distributed.utils

    distributed.utils._get_ip = lambda *_, **__: "127.0.0.1"  # It would ask for the route to a public address.
    dask.config.set({"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "500ms"})
    _heed_holds()
    gc.freeze()
    for order in sys.stdin:
        kind, _, details = order.strip().partition(" ")
        if not os.fork():
            try:
                _drive(details) if kind == "driver" else asyncio.run(_serve(kind, *details.split()))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
    os.killpg(0, signal.SIGKILL)  # The tests have died.


if __name__ == "__main__":
    _fork_on_order()
