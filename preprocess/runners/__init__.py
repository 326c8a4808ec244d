"""Where the Beam graph runs. Importing this package does not import Beam."""

from collections.abc import Sequence

from preprocess.job import Job, Stage
from preprocess.runners.checks import check_runner

__all__ = ["check_runner", "run_beam"]


def run_beam(job: Job, stages: Sequence[Stage], workers: int) -> None:
    """`workers` is for the local runner."""
    check_runner(job.config)  # Again, for a run that only rebuilds lost shards.
    runner = job.config.preprocess.runner
    if runner == "local":
        from preprocess.runners.local import run_locally

        run_locally(job, stages, workers)
    elif runner == "dask":
        from preprocess.runners.dask_cluster import run_on_dask

        run_on_dask(job, stages)
    else:
        from preprocess.runners.portable import run_portably

        run_portably(job, stages)
