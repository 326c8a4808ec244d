"""Real faults, done to the real command: kills, hangs, signals, a full disk and a rate that diverges."""

import fcntl
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from shutil import copytree
from unittest import mock

import pytest

from benchmarks.fault_drill import drill, workers_of
from launch.commands.status import status_of
from launch.stages.order import run_stages
from pipeline.config.load import load_config
from pipeline.io.storage import file_sha256
from tests.launch.reference_run import STEPS, arguments
from tests.support import COMMAND, entries_of, maskwright, start, steady, wait_until, wait_until_gone
from tests.training.wandb_log import history_of, read_records

pytestmark = pytest.mark.long

ALONE = {"launch__processes": 1}


def assert_ends_as(run, undisturbed):
    assert steady(run) == steady(undisturbed)
    assert len({file_sha256(one / "export" / "model.safetensors") for one in (run, undisturbed)}) == 1
    assert not list(run.glob("checkpoints/.*"))


def wait_for_entries(job, run, kind, more):
    count = len(entries_of(run, kind)) + more
    wait_until(lambda: len(entries_of(run, kind)) >= count or job.poll() is not None)
    assert job.poll() is None, job.communicate()[1]


@contextmanager
def running(*command):
    job = start(*command)
    try:
        yield job
    finally:
        if job.poll() is None:
            job.kill()
        job.wait()


@contextmanager
def unopenable(path):
    """Opening it blocks, as on a network disk that has gone away."""

    def take_lease():
        try:
            return fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK) == 0
        except BlockingIOError:
            return False

    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with path.open("ab") as file:
        wait_until(take_lease)
        yield
    signal.signal(signal.SIGIO, before)


def test_the_fault_drill_in_short(finished, bert_run):
    drill([COMMAND, *arguments(bert_run, train__checkpoint_every=3, wandb__mode=None)], bert_run, kills=2)
    assert_ends_as(bert_run, finished)
    (restart,) = entries_of(bert_run, "restart")
    assert "Training process 1 was killed by signal 9" in restart["message"]
    records = list(read_records(bert_run))
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    mirrored = {row["step"]: row["loss"] for row in history_of(records) if "loss" in row}
    assert mirrored == {row["step"]: row["loss"] for row in steady(finished)}
    assert [record.alert.title for record in records if record.HasField("alert")] == ["Restarted"]


def test_hung_processes_are_named_and_restarts_that_progress_are_free(finished, bert_run):
    command = arguments(bert_run, launch__hang_timeout="4s", launch__max_restarts=1, train__checkpoint_every=5)
    with running(*command) as job:
        wait_for_entries(job, bert_run, "checkpoint", 1)
        frozen = workers_of(job)
        frozen[1].suspend()
        status = status_of(str(bert_run))
        assert (status["state"], status["stage"], status["steps"]) == ("running", "train", STEPS)
        assert f"Another job is working in {bert_run} (process {job.pid} on" in maskwright(*command, status=2).stderr
        wait_until(lambda: entries_of(bert_run, "restart"))
        wait_until_gone(frozen)

        wait_for_entries(job, bert_run, "checkpoint", 1)
        with unopenable(bert_run / "metrics.jsonl"):
            wait_for_entries(job, bert_run, "restart", 1)
        _, errors = job.communicate(timeout=120)
    assert job.returncode == 0, errors
    assert "\nTraining process 1 has hung, and does not answer. Nothing has moved for 4 s" in errors
    assert "\nTraining process 0 has hung in append_line" in errors and "process 1 has hung in" not in errors
    assert_ends_as(bert_run, finished)


def test_restarts_that_get_nowhere_are_limited(bert_run):
    with running(*arguments(bert_run, launch__max_restarts=2, **ALONE)) as job:
        for _ in range(3):
            (worker,) = wait_until(lambda: workers_of(job))
            worker.kill()
            wait_until_gone([worker])
        _, errors = job.communicate(timeout=60)
    assert job.returncode == 1 and errors.count("Restarting from step 0") == 2
    assert "2 restarts in a row reached no new checkpoint" in errors
    assert status_of(str(bert_run))["state"] == "failed"


@pytest.mark.parametrize(("name", "to_launcher"), [("SIGINT", True), ("SIGUSR1", True), ("SIGTERM", False)])
def test_a_signal_saves_the_step_at_hand_and_exits_75(bert_run, name, to_launcher):
    endless = {"train__steps": 10**6, "train__checkpoint_every": 10**6}
    with running(*arguments(bert_run, **endless, **(ALONE if to_launcher else {}))) as job:
        wait_for_entries(job, bert_run, "row", 3)
        wait_until(lambda: status_of(str(bert_run))["eta_seconds"])
        workers = workers_of(job)
        if name == "SIGINT":  # As when it has ended a `tee` too.
            job.stderr.close()
        (job if to_launcher else workers[1]).send_signal(signal.Signals[name])
        job.wait(60)
    wait_until_gone(workers)
    status = status_of(str(bert_run))
    assert job.returncode == 75 and f"Stopped by {name}, with step {len(steady(bert_run)):,} saved" in status["message"]
    assert (status["state"], status["last_checkpoint"]) == ("stopped", len(steady(bert_run)))


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 4 MB, mounted where only one process of ours sees it, and reached through that process."""
    script = 'mount -t tmpfs -o size=4m none "$0" && echo mounted && cat'
    (tmp_path / "disk").mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "disk"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no mount namespace")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")


def test_a_full_disk_loses_nothing_and_the_time_limit_stops_the_next_job(finished, small_disk):
    run = copytree(finished, small_disk / "run", ignore=lambda _, names: {"logs", "export"} & set(names))
    saved = {path: file_sha256(path) for path in run.glob("checkpoints/*/*")}
    disk = os.statvfs(small_disk)
    (small_disk / "filler").write_bytes(bytes(disk.f_bavail * disk.f_frsize - 250_000))
    command = arguments(run, train__steps=10**6, train__checkpoint_every=5, train__keep_checkpoints=0, **ALONE)
    errors = maskwright(*command, status=1).stderr
    assert f"The disk is full at {run}/checkpoints" in errors and "Restarting" not in errors
    assert {path: file_sha256(path) for path in run.glob("checkpoints/*/*")} == saved

    (small_disk / "filler").unlink()
    errors = maskwright(*command, "train.time_limit=1s", status=75).stderr
    assert "Resuming from step 120" in errors and "Stopped by train.time_limit, with step 121 saved" in errors


def test_a_rate_that_always_diverges_fails_after_its_rollbacks(bert_run):
    changes = {"train__lr": 1e30, "train__steps": 8, "train__max_rollbacks": 2, "wandb__mode": None}
    errors = maskwright(*arguments(bert_run, **changes, **ALONE), status=1).stderr
    assert errors.count("Rolling back to step 0, and") == 2
    assert "not finite" in errors.splitlines()[-1] and "Start a run with a lower train.lr" in errors.splitlines()[-1]
    assert not (bert_run / "export").exists()
    alerts = [record.alert.title for record in read_records(bert_run) if record.HasField("alert")]
    assert alerts == ["Rolled back", "Rolled back", "Failed"]
    with mock.patch("launch.stages.training_stage.train_on"):
        run_stages(load_config("bert", arguments(bert_run)[2:]), ["train"])
    assert not (bert_run / "checkpoints" / "rollbacks.json").exists()
