"""The start of a submitted job. A scheduler would start one that never gets anywhere again for ever."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import takewhile

from launch.cluster.backends.base import UNCOUNTED_STATUS
from launch.cluster.nodes.base import Nodes
from launch.stages.job import Job
from pipeline.config.schema import Config
from pipeline.errors import Failure, InputError, Outage
from pipeline.io.paths import walk_files
from pipeline.run import journal
from pipeline.run.folder import RunFolder
from training.checkpoints.folder import saved_folders, step_of

_is_counted = threading.Event()


@contextmanager
def marking_uncounted() -> Iterator[None]:
    """Gives an outage `UNCOUNTED_STATUS`, if it has kept `begin_submitted` from recording the job's start."""
    _is_counted.clear()
    try:
        yield
    except Outage as outage:
        if not _is_counted.is_set():
            outage.exit_status = UNCOUNTED_STATUS
        raise


def begin_submitted(config: Config, stages: Collection[str], job: Job, nodes: Nodes) -> None:
    """Records a submitted job's start and checks its GPUs.

    It fails after `launch.max_requeues` starts without progress.
    """
    run, launch = RunFolder.of(config), config.launch
    reached = [run.manifest.is_file(), max(map(step_of, saved_folders(run)), default=0)]
    if "preprocess" in stages:
        for folder in (run.shards, run.scratch):
            reached.append(sum(not (name.startswith("job-") or ".tmp" in name) for name, _ in walk_files(folder)))
    latest_first = reversed(list(journal.Reader(run).new_entries()))
    starts = (one for one in takewhile(lambda one: one["kind"] != "submitted", latest_first) if "reached" in one)
    in_vain = len(list(takewhile(lambda one: one["reached"] == reached, starts)))
    job.begin("start", "The job has started.", reached=reached)
    _is_counted.set()
    if in_vain >= launch.max_requeues:
        raise Failure(
            f"The job was started {in_vain} times in a row and got no further (launch.max_requeues). "
            f"See why in {run.published().job_log}. If time ran out, raise launch.time."
        )
    nodes.gather()
    if "train" in stages and launch.backend in ("slurm", "kubernetes"):
        for machine in nodes.machines():
            if machine.gpus < launch.gpus:
                raise InputError(
                    f"launch.gpus={launch.gpus}, but torch sees {machine.gpus} on {machine.name or 'the node'}. "
                    "Check its driver, and that torch is a CUDA build."
                )
