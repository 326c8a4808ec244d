"""A process that is started before its work is known serves as a fresh one would."""

import os
import time
from unittest import mock

import psutil
import pytest

from launch.cluster.nodes.base import ThisMachine
from launch.cluster.processes import DRIVER_MODULE, Child, standing_by
from launch.stages import stage_processes
from pipeline.config.load import load_config

MODULE = """
import os, sys

def warm_up():
    if os.environ["FAULT"]:
        raise ImportError("a library is broken")

def main(*arguments):
    print(*arguments, os.environ["LATE"], os.environ["MASKWRIGHT_TITLE"])

if __name__ == "__main__":
    main(*sys.argv[1:])
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return Child("Toy", tmp_path / "toy.log", ["toy", "a b", "é"], {"LATE": "late"})


def standby():
    """A process has no command line for a moment after it is started."""
    for _ in range(100):
        children = [one for one in psutil.Process().children() if one.status() != "zombie"]
        if found := [one for one in children if "--standby" in one.cmdline()]:
            break
        time.sleep(0.05)
    (only,) = found
    return only


def finish(process):
    with process:
        return process.wait(60)


def test_it_gets_the_childs_arguments_variables_and_log(child):
    with standing_by("toy", {"FAULT": ""}):
        waiting, process = standby(), child.start({})
        assert (process.pid, finish(process)) == (waiting.pid, 0)
    assert child.log.read_text() == "a b é late Toy\n"


def test_an_error_in_its_imports_reaches_the_log(child):
    with standing_by("toy", {"FAULT": "yes"}):
        assert finish(child.start({})) == 1
    assert child.log.read_text().endswith("ImportError: a library is broken\n")


def test_a_dead_one_is_replaced(child):
    with standing_by("toy", {"FAULT": ""}):
        (waiting := standby()).kill()
        os.waitid(os.P_PID, waiting.pid, os.WEXITED | os.WNOWAIT)
        assert finish(child.start({})) == 0
    assert child.log.read_text() == "a b é late Toy\n"


def test_an_unused_one_is_ended(child):
    with standing_by("toy", {"FAULT": ""}):
        waiting = standby()
    assert not waiting.is_running()


@pytest.mark.parametrize(
    ("settings", "is_kept"),
    [
        ([], True),
        (["launch.env.NUMBA_CACHE_DIR=elsewhere"], False),
        (["preprocess.runner=dask", "preprocess.address=tcp://127.0.0.1:1"], False),
    ],
)
def test_it_serves_only_the_job_that_its_imports_are_for(tmp_path, settings, is_kept):
    config = load_config("gpt2", [f"corpus={tmp_path}", f"output={tmp_path}/run", *settings])
    with standing_by(DRIVER_MODULE, {}), mock.patch.object(stage_processes, "supervise"):
        waiting = standby()
        stage_processes.preprocess_on(ThisMachine(), config)
        assert waiting.is_running() == is_kept
