"""Beam's FnApiRunner on this machine's cores.

As it comes, it listens on every interface, waits for ever on a dead worker, and has each worker import Beam again,
which takes seconds. Here the workers are forked once the imports are done, and are watched.
"""

import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, ClassVar

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from pipeline.errors import Failure, describe_exit
from pipeline.run import events
from preprocess.beam.graph import add_stages
from preprocess.beam.internals import (
    listen_on_loopback,
    pickle_code,
    runner_with_own_workers,
    serve_worker,
    unpickle_code,
)
from preprocess.beam.runners.tickets import Ticket, issue_tickets, task_for
from preprocess.job import Counters, Job, Stage


class _Inherited:
    """The job stays here, where the forked workers find it: nothing of it is pickled into the graph."""

    job: ClassVar[Job]
    stages: ClassVar[Sequence[Stage]]

    def __init__(self) -> None:
        self._key = os.urandom(32)

    def plan(self, number: int) -> list[Ticket]:
        stage = self.stages[number]
        with events.reporting_failure(stage.title):
            tasks = issue_tickets(stage.plan(self.job), self.job.task_folder, self._key)
        if tasks:
            events.begin(stage.title, len(tasks))
        return tasks

    def work(self, number: int, _index: int, ticket: Ticket) -> Counters:
        stage = self.stages[number]
        with events.reporting_failure(stage.title):
            counters = stage.run(self.job, task_for(ticket, self.job.task_folder, self._key))
        events.advance(stage.title)
        return counters


def run_locally(job: Job, stages: Sequence[Stage], workers: int) -> None:
    """Runs the stages on forked worker processes.

    It changes process-wide state, so it belongs in a process of its own.
    """
    _Inherited.job, _Inherited.stages = job, stages
    idle = _fork_workers(workers)
    listen_on_loopback()
    # Named, because the default runner downloads a binary.
    runner = runner_with_own_workers(lambda *orders: idle.pop().send(orders))
    options = PipelineOptions([], direct_num_workers=workers, pipeline_type_check=False)  # It slows the start.
    with beam.Pipeline(runner, options) as pipeline:
        add_stages(pipeline, stages, _Inherited())


def _fork_workers(count: int) -> list[Connection]:
    """Returns a pipe to each worker, on which it waits for the runner's address and its own id."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers fill the cores.
    gc.freeze()  # A collection would touch, and so copy, every page that the workers share.
    context: Any = multiprocessing.get_context("fork")
    handed_over = None
    # gcsfs looks each bucket up over gRPC, which does not survive a fork once it has been used. So a fresh process
    # does the imports and forks the workers, and they are handed what they would have inherited.
    if "gcsfs" in sys.modules:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "gcsfs", *(stage.work.__module__ for stage in _Inherited.stages)])
        handed_over = _Inherited.job, pickle_code(list(_Inherited.stages))
    idle: list[Connection] = []
    processes: list[BaseProcess] = []
    for _ in range(count):
        receiver, sender = context.Pipe(duplex=False)
        idle.append(sender)
        processes.append(context.Process(target=_serve, args=(receiver, handed_over), daemon=True))
        processes[-1].start()
    threading.Thread(target=_watch, args=(processes,), name="worker-watch", daemon=True).start()
    return idle


def _serve(orders: Connection, handed_over: tuple[Job, bytes] | None) -> None:
    if handed_over:
        _Inherited.job, _Inherited.stages = handed_over[0], unpickle_code(handed_over[1])
    serve_worker(*orders.recv())


def _watch(processes: list[BaseProcess]) -> None:
    """Reports the first worker to die. The launcher then ends the others."""
    running = {process.sentinel: process for process in processes}
    while running:
        process = running.pop(wait(list(running))[0])  # type: ignore[arg-type]
        process.join()
        if process.exitcode:
            events.fail(Failure(describe_exit("A preprocessing worker", process.exitcode)), "Beam")
            os._exit(1)
