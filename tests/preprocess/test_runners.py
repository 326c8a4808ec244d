"""One result from every way of running the graph, and what a Dask cluster's faults look like to the user."""

import json
import os
import pickle
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from distributed import Client

from pipeline.config.load import load_config, open_run
from pipeline.config.render import as_yaml
from pipeline.errors import DamagedError, Failure, InputError
from pipeline.io.storage import write_text
from pipeline.shards.manifest import Manifest
from preprocess.beam.runners import run_beam
from preprocess.beam.runners.relay import posted
from preprocess.beam.runners.task_store import SILENT_SECONDS
from preprocess.corpus.groups import Corpus
from preprocess.job import Job
from tests.preprocess import probe_stages as probes
from tests.preprocess.cluster import Cluster
from tests.preprocess.counters import counters_on_dask
from tests.support import jsonl, make_texts, maskwright, settings, wait_until, wait_until_gone


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def dask(cluster):
    """A scheduler of the test's own, as yet without workers."""
    scheduler, address = cluster.scheduler()
    started = [scheduler]

    def add_workers(count, threads=1):
        started.extend(cluster.worker(address, threads) for _ in range(count))
        return started[-count:]

    yield SimpleNamespace(scheduler=scheduler, address=address, add_workers=add_workers)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def patient_clients(monkeypatch):
    """`preprocess.timeout` also limits connecting to a live scheduler, which may take a busy machine over a second."""
    connect = Client.__init__

    def connect_patiently(client, *arguments, timeout, **options):
        connect(client, *arguments, timeout=60, **options)
        client._timeout = timeout  # How long it tries to get a lost scheduler back.

    monkeypatch.setattr(Client, "__init__", connect_patiently)


@pytest.fixture
def make_job(corpus, tmp_path):
    def make(address, **changes):
        changes = {"corpus": corpus, "output": tmp_path / "run", **changes}
        config = load_config(
            "bert", settings("bert", preprocess__runner="dask", preprocess__address=address, **changes)
        )
        job = Job(config, Corpus.of(config).groups(config.data.shard_size))
        job.run.root.mkdir()
        return job

    return make


@pytest.mark.long
def test_every_way_of_running_gives_one_fingerprint_and_the_same_counters(cluster, dask, tmp_path):
    texts = make_texts(300)
    copies = texts[:20] + [f"{text} Bada." for text in texts[100:] if len(text) > 500]
    (tmp_path / "corpus.jsonl").write_bytes(jsonl(texts + copies))
    common = {"corpus": tmp_path / "corpus.jsonl", "data__shard_size": "8KB", "curate__dedup": "near"}
    on_dask = {"preprocess__runner": "dask", "preprocess__address": dask.address}

    def drive(name, **changes):
        """Without the launcher, whose imports take longer than the work."""
        config = load_config("bert", settings("bert", output=tmp_path / name, **common, **changes))
        write_text(tmp_path / name / "config.yaml", as_yaml(config))
        return cluster.driver(tmp_path / name)

    def finish(driver):
        wait_until(lambda: driver.status() == psutil.STATUS_ZOMBIE)

    def tokenised(name):
        return {path: path.stat().st_mtime_ns for path in (tmp_path / name / "data" / "store").rglob("*-marks.json")}

    def kill_halfway(name, victims, **changes):
        """Returns the driver, among whose processes `victims` may choose."""
        write_text(hold := tmp_path / name / "hold", str(groups // 4))
        driver = drive(name, **changes)
        wait_until(lambda: len(tokenised(name)) >= groups // 4)
        for process in (killed := victims(driver)):
            process.kill()
        wait_until_gone(killed)
        assert len(tokenised(name)) < groups
        hold.unlink()
        return driver

    finish(drive("one", preprocess__workers=1))
    finish(drive("two", preprocess__workers=2))
    groups = len(tokenised("one"))

    workers = dask.add_workers(2)
    shown = maskwright("preprocess", "bert", *settings("bert", output=tmp_path / "dask", **common, **on_dask)).stderr
    assert "Running on 2 Dask workers" in shown and f"Tokenising {groups}/{groups}" in shown
    sockets = [one for process in (dask.scheduler, *workers) for one in process.net_connections()]
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
    counters = json.loads((tmp_path / "one.json").read_text())
    wait_until(lambda: counters_on_dask(dask.address) == counters)  # They come with the workers' heartbeats.

    finish(kill_halfway("bereft", lambda _: workers[:1], **on_dask))

    kill_halfway("killed", lambda driver: [*driver.children(), driver], preprocess__workers=1)
    finished = tokenised("killed")
    finish(drive("killed", preprocess__workers=2))
    assert finished.items() < tokenised("killed").items()

    # Flink's way, through a job server, with the one that Beam has built in.
    embedded = "--job_endpoint=embed --environment_type=LOOPBACK"
    finish(drive("portable", preprocess__runner="flink", preprocess__options=embedded))

    names = "one", "two", "dask", "bereft", "killed", "portable"
    manifests = [Manifest.of(open_run(tmp_path / name)[1]) for name in names]
    assert len({manifest.fingerprint for manifest in manifests}) == 1
    assert manifests[0].documents < len(texts + copies) - 20
    assert not list(tmp_path.rglob(".*"))
    assert [json.loads((tmp_path / f"{name}.json").read_text()) for name in ("two", "portable")] == [counters] * 2
    assert counters["Tokenising"]["documents"] == len(texts + copies)
    assert counters["Writing examples"]["examples"] == manifests[0].statistics()["examples"]
    assert json.loads((tmp_path / "killed.json").read_text())["Tokenising"]["finished_tasks"] == groups - len(finished)


def test_all_workers_share_the_tasks_and_each_loads_the_job_once(dask, make_job, capsys):
    workers = dask.add_workers(2) + dask.add_workers(1, threads=2)
    job = make_job(dask.address)
    run_beam(job, [probes.stage("none", 0), probes.stage("first", 24, probes.greet), probes.stage("last", 2)], 1)
    diary = probes.diary(job)
    assert [title for title, _, _ in diary] == ["none"] + ["first"] * 25 + ["last"] * 3
    assert {int(pid) for title, task, pid in diary if task != "plan"} == {worker.pid for worker in workers}
    shown = capsys.readouterr().err
    assert shown.count("Greetings from a worker.") == 1 and "--nthreads 1" in shown
    counted = {"planned_tasks": 24, "finished_tasks": 24, "greetings": 48}
    wait_until(lambda: counters_on_dask(dask.address).get("first") == counted)


def test_a_lost_worker_costs_no_task_and_repeats_none(dask, make_job):
    dask.add_workers(2)
    job = make_job(dask.address)
    run_beam(job, [probes.stage("first", 4), probes.stage("second", 20, probes.die_once)], 1)
    assert (job.run.root / "died").exists()
    expected = [
        (title, str(task)) for title, count in (("first", 4), ("second", 20)) for task in ("plan", *range(count))
    ]
    assert sorted(entry[:2] for entry in probes.diary(job)) == sorted(expected)


@pytest.mark.parametrize(
    ("workers", "act", "kind", "message"),
    [
        (1, probes.refuse, InputError, r"^a.jsonl, line 3: not valid JSON.$"),
        (1, probes.divide, Failure, r"^only, on \S+ failed: ZeroDivisionError: division by zero\nThe traceback is in"),
        (1, probes.die, Failure, "has had no workers for 1 s"),
        (5, probes.die, Failure, "died again and again on one task"),
    ],
    ids=["mistake", "bug", "last-worker", "deadly-task"],
)
def test_a_failure_on_a_worker_gives_one_message(dask, make_job, patient_clients, workers, act, kind, message):
    dask.add_workers(workers)
    with pytest.raises(Failure, match=message) as caught:
        run_beam(make_job(dask.address, preprocess__timeout=1), [probes.stage("only", 1, act)], 1)
    assert type(caught.value) is kind


def test_a_lost_scheduler_ends_the_job(dask, make_job, patient_clients):
    dask.add_workers(1)
    job = make_job(dask.address, preprocess__timeout=1)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_beam, job, [probes.stage("only", 100, probes.dawdle)], 1)
        wait_until(lambda: (job.run.root / "begun").exists() or running.done())
        dask.scheduler.kill()
        with pytest.raises(Failure, match=f"scheduler at {dask.address} was lost"):
            running.result(60)


def test_an_address_where_no_scheduler_answers(make_job):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(InputError, match=f"No Dask scheduler answers at preprocess.address={address}"):
            run_beam(make_job(address, preprocess__timeout=0.3), [], 1)


@pytest.mark.parametrize(
    ("present", "wanted", "message"), [(0, "auto", "no workers"), (1, 2, "1 of preprocess.workers=2")]
)
def test_a_cluster_with_too_few_workers(dask, make_job, patient_clients, present, wanted, message):
    dask.add_workers(present)
    with pytest.raises(InputError, match=f"has {message} after 1 s"):
        run_beam(make_job(dask.address, preprocess__timeout=1, preprocess__workers=wanted), [], 1)


def test_machines_without_our_package_or_with_another_version(dask, make_job):
    def uninstall():
        sys.modules["preprocess.beam.runners"] = None

    def downgrade():
        sys.modules["pipeline"].__version__ = "0.0.1"

    dask.add_workers(1)
    job = make_job(dask.address)
    with Client(dask.address, set_as_default=False) as client:
        client.run_on_scheduler(uninstall)
        client.run(downgrade)
        with pytest.raises(InputError, match=r"worker tcp://\S+ has Maskwright 0.0.1 .* the command runs"):
            run_beam(job, [], 1)
        client.run(uninstall)
        with pytest.raises(InputError, match=r"worker tcp://\S+ cannot import Maskwright .*pip install"):
            run_beam(job, [], 1)
        client.retire_workers(list(client.nthreads()), close_workers=True)
        dask.add_workers(1)
        with pytest.raises(InputError, match="scheduler cannot import Maskwright"):
            run_beam(job, [], 1)


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs a path that differs between processes")
@pytest.mark.parametrize(("key", "message"), [("output", "the run folder /proc/self/cwd/own"), ("corpus", "own.jsonl")])
def test_workers_that_cannot_see_our_files(dask, make_job, tmp_path, monkeypatch, key, message):
    dask.add_workers(1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.jsonl").write_bytes(jsonl(make_texts(3)))
    job = make_job(dask.address, **{key: "/proc/self/cwd/own.jsonl" if key == "corpus" else "/proc/self/cwd/own"})
    with pytest.raises(InputError, match=f"cannot see .*{message}: it is not there"):
        run_beam(job, [probes.stage("only", 1)], 1)


def test_the_first_plan_stands_and_an_abandoned_or_altered_job_stops(make_job):
    job = make_job("tcp://127.0.0.1:1")
    stages = [probes.stage("only", 3, probes.greet)]
    with pytest.raises(Failure, match="ended during `only`"), posted(job, stages) as mailbox:
        tasks = mailbox.plan(0)
        assert mailbox.work(0, 0, tasks[0]) == mailbox.work(0, 0, tasks[0]) == {"greetings": 2}
        assert [entry[1] for entry in probes.diary(job)] == ["plan", "0"]
        assert mailbox.plan(0) == tasks and len(tasks) == 3
        later = SimpleNamespace(time=lambda: time.time() + SILENT_SECONDS)
        with (
            mock.patch("preprocess.beam.runners.task_store.time", later),
            pytest.raises(Failure, match="no sign of the"),
        ):
            mailbox.work(0, 1, tasks[1])
        mailbox.path("0/plan").write_bytes(bytes(32) + pickle.dumps([]))
        with pytest.raises(DamagedError, match="not what this job wrote"):
            mailbox.plan(0)
    with pytest.raises(Failure, match="no sign of the command"):
        mailbox.work(0, 1, tasks[1])
