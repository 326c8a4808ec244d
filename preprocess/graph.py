"""The Beam graph. It carries task descriptions only; bulk data moves through files.

It keeps to Create, ParDo and GroupByKey with one leaf, which every runner gets right. All stages are in one pipeline,
so the workers start once.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from pipeline import events
from preprocess.job import Job, Stage

# Sent along with the tasks, so that a stage with nothing to do still starts the next.
_BATON = -1


def add_stages(pipeline: beam.Pipeline, job: Job, stages: Sequence[Stage]) -> None:
    finished = pipeline | beam.Create([(0, 0)])
    for stage in stages:
        finished = (
            finished
            | f"{stage.title}: wait" >> beam.GroupByKey()
            | f"{stage.title}: plan" >> beam.FlatMap(_plan, job, stage)
            | f"{stage.title}: spread" >> beam.GroupByKey()
            | f"{stage.title}: work" >> beam.Map(_work, job, stage)
        )


def _plan(_: Any, job: Job, stage: Stage) -> Iterator[tuple[int, Any]]:
    with events.reporting_failure(stage.title):
        tasks = stage.plan(job)
    if tasks:
        events.begin(stage.title, len(tasks))
    yield from enumerate(tasks)
    yield _BATON, None


def _work(numbered: tuple[int, Iterable[Any]], job: Job, stage: Stage) -> tuple[int, int]:
    index, tasks = numbered
    if index != _BATON:
        with events.reporting_failure(stage.title):
            stage.work(job, next(iter(tasks)))
        events.advance(stage.title)
    return 0, index
