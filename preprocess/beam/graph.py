"""The Beam graph. It carries task descriptions only; bulk data moves through files.

It keeps to Create, ParDo and GroupByKey with one leaf, which every runner gets right. All stages are in one pipeline,
so the workers start once.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import apache_beam as beam

from preprocess.job import Stage

# Ends the label of each step that shares a stage's tasks among the workers.
SPREAD = ": spread"

# Sent along with the tasks, so that a stage with nothing to do still starts the next.
_BATON = -1


@runtime_checkable  # Beam checks arguments against their annotations.
class Dispatcher(Protocol):
    """A worker's way to the job and its stages, by number. Runners pickle it again and again, so it is small."""

    def plan(self, number: int, /) -> Sequence[Any]: ...

    def work(self, number: int, index: int, task: Any, /) -> None: ...


def add_stages(pipeline: beam.Pipeline, stages: Sequence[Stage], dispatcher: Dispatcher) -> None:
    finished = pipeline | beam.Create([(0, 0)])
    for number, stage in enumerate(stages):
        name = f"{number + 1}. {stage.title}"
        finished = (
            finished
            | f"{name}: wait" >> beam.GroupByKey()
            | f"{name}: plan" >> beam.FlatMap(_plan, dispatcher, number)
            | f"{name}{SPREAD}" >> beam.GroupByKey()
            | f"{name}: work" >> beam.Map(_work, dispatcher, number)
        )


def _plan(_: Any, dispatcher: Dispatcher, number: int) -> Iterator[tuple[int, Any]]:
    yield from enumerate(dispatcher.plan(number))
    yield _BATON, None


def _work(numbered: tuple[int, Iterable[Any]], dispatcher: Dispatcher, number: int) -> tuple[int, int]:
    index, tasks = numbered
    if index != _BATON:
        dispatcher.work(number, index, next(iter(tasks)))
    return 0, index
