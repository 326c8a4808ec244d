"""This machine's cores."""

import os

CORES_VARIABLE = "MASKWRIGHT_CORES"


def count_cores() -> int:
    """The cores that this process may use, which under a scheduler are fewer than the machine has."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Kubernetes, and Slurm on some clusters, grant a share of the cores without binding a process to any.
    granted = (os.environ.get(name, "") for name in (CORES_VARIABLE, "SLURM_CPUS_ON_NODE"))
    return min([allowed, *(int(count) for count in granted if count.isdecimal() and int(count))])
