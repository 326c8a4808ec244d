"""Beam on this machine's cores, with the defaults that would download, listen in public or hang put right."""

import os
import re
import shlex
import sys
import threading
from collections.abc import Sequence
from typing import Any

import apache_beam as beam
import grpc._server
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_provision_api_pb2
from apache_beam.runners.portability.fn_api_runner import fn_runner
from apache_beam.runners.portability.portable_runner import JobServiceHandle
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from pipeline import events
from pipeline.errors import Failure, describe_exit
from preprocess.graph import add_stages
from preprocess.job import Job, Stage


def run_locally(job: Job, stages: Sequence[Stage], workers: int) -> None:
    """Changes process-wide state, so it belongs in a process of its own."""
    _listen_on_loopback()
    _exit_when_a_worker_dies()
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    options = PipelineOptions([], direct_num_workers=workers, default_sdk_harness_log_level="ERROR")
    # Without this the workers get empty options.
    provision = beam_provision_api_pb2.ProvisionInfo(
        pipeline_options=JobServiceHandle.encode_pipeline_options(options.get_all_options())
    )
    # `exec` lets us see the signal that killed a worker; -P keeps the working folder off its import path.
    command = f"exec {shlex.quote(sys.executable)} -P -m apache_beam.runners.worker.sdk_worker_main"
    # Named, because the default runner downloads a binary.
    runner = fn_runner.FnApiRunner(
        default_environment=SubprocessSDKEnvironment.from_command_string(command),
        provision_info=fn_runner.ExtendedProvisionInfo(provision),
    )
    with beam.Pipeline(runner, options) as pipeline:
        add_stages(pipeline, job, stages)


def _listen_on_loopback() -> None:
    """The runner's servers take no credentials and would bind every interface."""
    add_port = grpc._server._Server.add_insecure_port

    def add_loopback_port(server: Any, address: str) -> int:
        return add_port(server, address.replace("[::]", "127.0.0.1"))

    grpc._server._Server.add_insecure_port = add_loopback_port


def _exit_when_a_worker_dies() -> None:
    """The runner would wait for it for ever. The launcher then ends the other workers."""
    usual_hook = threading.excepthook

    def hook(arguments: threading.ExceptHookArgs) -> None:
        usual_hook(arguments)
        if arguments.thread and arguments.thread.name == "run_worker":
            who, error = "A preprocessing worker", arguments.exc_value or RuntimeError()
            status = re.search(r"return code (-?\d+)", str(error))
            events.fail(Failure(describe_exit(who, int(status[1]))) if status else error, who)
            os._exit(1)

    threading.excepthook = hook
