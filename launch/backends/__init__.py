"""Where `submit` sends a run."""

from launch.backends.base import Backend, Submission


def backend_of(submission: Submission) -> Backend:
    from launch.backends.background import Background
    from launch.backends.kubernetes import Kubernetes
    from launch.backends.slurm import Slurm

    kinds: dict[str, type[Backend]] = {"slurm": Slurm, "kubernetes": Kubernetes, "ssh": Background, "local": Background}
    return kinds[submission.backend](submission)
