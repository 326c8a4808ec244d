"""Dataflow, Flink and Spark: their options, and how the workers get our package."""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import apache_beam as beam
from apache_beam.options import pipeline_options
from apache_beam.options.pipeline_options import PipelineOptions

from pipeline.config.runner import PreprocessConfig
from pipeline.config.suggestions import did_you_mean
from pipeline.config.variables import expand, names_in
from pipeline.errors import Failure, InputError
from pipeline.messages import SHORTEST_SECRET, without_secrets
from pipeline.run import events
from preprocess.beam.graph import add_stages
from preprocess.beam.runners.checks import uses_containers
from preprocess.beam.runners.relay import posted
from preprocess.beam.runners.wheel import build_wheel
from preprocess.job import Job, Stage

_RUNNERS = {"dataflow": "DataflowRunner", "flink": "FlinkRunner", "spark": "SparkRunner"}
# Options that Beam would parse for any runner, and that only these heed.
_HEEDED_BY = {
    pipeline_options.FlinkRunnerOptions: ("flink",),
    pipeline_options.SparkRunnerOptions: ("spark",),
    pipeline_options.PortableOptions: ("flink", "spark"),
    pipeline_options.JobServerOptions: ("flink", "spark"),
    pipeline_options.DirectOptions: (),
}


def run_portably(job: Job, stages: Sequence[Stage]) -> None:
    name = job.config.preprocess.runner.capitalize()
    with tempfile.TemporaryDirectory(prefix="maskwright-") as folder:
        pipeline = new_pipeline(job, Path(folder))
        with posted(job, stages) as mailbox:
            add_stages(pipeline, stages, mailbox)
            try:
                result = pipeline.run()
                events.notice(f"Submitted {_job_name(job)} to {name}. Its workers may take minutes to start.")
                result.wait_until_finish()
            except Exception as error:
                # The runner's text is a stack of traces, and may quote options.
                print(_without_secrets(traceback.format_exc(), job.config.preprocess), file=sys.stderr)
                lines = str(error).strip().splitlines() or [type(error).__name__]
                cause = _without_secrets(lines[-1], job.config.preprocess)[:1000]
                raise Failure(f"{name} failed: {cause}\nThe traceback is in {job.run.logs}.") from None


def new_pipeline(job: Job, folder: Path) -> beam.Pipeline:
    """`folder` holds what is staged, until the job is submitted."""
    settings = job.config.preprocess
    given = [expand(option, "preprocess.options") for option in settings.options]
    _check_options(given, settings)
    chosen = {"runner": _RUNNERS[settings.runner], "job_name": _job_name(job), **_cluster_options(job)}
    if not settings.image and uses_containers(settings):
        chosen["extra_package"] = build_wheel(folder)
    # The user's come last, so that they win.
    flags = [f"--{name}={value}" for name, value in chosen.items() if value not in (None, "auto")] + given
    try:
        return beam.Pipeline(options=PipelineOptions(flags))
    except ValueError as error:
        problem = _without_secrets(" ".join(str(error).split()), settings)
        raise InputError(f"Beam refuses preprocess.options. {problem}") from None


def _job_name(job: Job) -> str:
    return job.config.preprocess.option("job_name") or f"maskwright-{job.attempt[:12]}"


def _cluster_options(job: Job) -> dict[str, object]:
    """A process does one task at a time, so each runner is asked for many processes and not for threads."""
    settings = job.config.preprocess
    if settings.runner == "dataflow":
        return {
            "temp_location": None if settings.option("temp_location") else job.run.scratch / f"beam-{job.attempt}",
            "number_of_worker_harness_threads": 1,
            "num_workers": settings.workers,
            "autoscaling_algorithm": None if settings.workers == "auto" else "NONE",
            "sdk_container_image": settings.image,
            "sdk_location": settings.image and "container",
        }
    return {
        {"flink": "flink_master", "spark": "spark_master_url"}[settings.runner]: settings.address,
        "parallelism": settings.workers,
        "sdk_worker_parallelism": 0,
        "environment_type": "DOCKER",  # Beam would run the tasks in this process when it is given no master.
        "environment_config": settings.image,
    }


class _Parser(argparse.ArgumentParser):
    def add_value_provider_argument(self, *names: str, **details: object) -> None:
        """Beam's own kind of argument, which only templates use."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _check_options(given: list[str], settings: PreprocessConfig) -> None:
    """Beam passes over an option that it does not know, and exits on a value that it cannot parse."""
    parser = _Parser(allow_abbrev=False, add_help=False, conflict_handler="resolve")
    for section in PipelineOptions.__subclasses__():
        if settings.runner in _HEEDED_BY.get(section, _RUNNERS):
            section._add_argparse_args(parser)
    try:
        unknown = [option.partition("=")[0] for option in parser.parse_known_args(given)[1]]
    except (ValueError, argparse.ArgumentError) as error:
        raise InputError(f"preprocess.options: {_without_secrets(str(error), settings)}. Fix it.") from None
    for name in unknown:
        if settings.runner == "dataflow":
            advice = did_you_mean(name, parser._option_string_actions) or "Remove it."
            raise InputError(f"preprocess.options: Dataflow has no option {name}. {advice}")
        if any(name in _names(section) for section in _HEEDED_BY):
            raise InputError(f"preprocess.options: {name} is for another runner than {settings.runner}. Remove it.")
        events.notice(f"Beam's Python SDK has no option {name}. It takes effect only if the job server knows it.")


def _names(section: type) -> list[str]:
    parser = _Parser(add_help=False)
    section._add_argparse_args(parser)  # type: ignore[attr-defined]
    return list(parser._option_string_actions)


def _without_secrets(text: str, settings: PreprocessConfig) -> str:
    """A runner quotes an option as it was given, or by its value alone."""
    for name, _, value in (option.partition("=") for option in settings.options):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, f"<the value of {name}>")
    return without_secrets(text, names_in(*settings.options))
