"""The former name of `preprocess.runners.run_beam`."""

from preprocess.runners import run_beam as run_locally

__all__ = ["run_locally"]
