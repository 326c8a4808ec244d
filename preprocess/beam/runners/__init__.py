"""The runners of the Beam graph. Importing this package imports neither Beam nor numba."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from preprocess.beam.runners.checks import check_runner
from preprocess.job import Job, Stage

__all__ = ["check_runner", "load_local_runner", "run_beam"]

# Beam and numba import these wherever they are installed, which takes about a second.
_UNUSED_LOCALLY = (
    "pandas",
    "scipy.linalg",
    "awkward",
    "boto3",
    "google.cloud.storage",
    "pymongo",
    "apache_beam.io.gcp.bigquery",
)


@contextmanager
def _hiding(modules: Sequence[str]) -> Iterator[None]:
    """Meanwhile, those that are not yet imported seem not to be installed, and no library warns of that."""
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        for name in hidden:
            del sys.modules[name]


def load_local_runner() -> Callable[[Job, Sequence[Stage], int], None]:
    """Imports the local runner and sets numba up, here once for all the workers that it will fork."""
    with _hiding(_UNUSED_LOCALLY):
        from pipeline.rng import permutation
        from preprocess.beam.runners.local import run_locally

        permutation(0, 1)  # The first kernel loads the compiler's tables, and its extensions.
    return run_locally


def run_beam(job: Job, stages: Sequence[Stage], workers: int) -> None:
    """Runs the stages on the runner that the config names. `workers` is for the local runner."""
    check_runner(job.config)  # Again, for a run that only rebuilds lost shards.
    runner = job.config.preprocess.runner
    if runner == "local":
        load_local_runner()(job, stages, workers)
    elif runner == "dask":
        from preprocess.beam.runners.dask_cluster import run_on_dask

        run_on_dask(job, stages)
    else:
        from preprocess.beam.runners.portable import run_portably

        run_portably(job, stages)
