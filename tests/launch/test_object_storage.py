"""A run whose corpus and folder are in S3, served by moto, with requests that fail, dawdle and are cut."""

import json
import random
import re
import shutil
import threading
import time
from contextlib import closing
from unittest import mock

import pytest

from launch.commands.status import status_of
from launch.commands.verify import verify_run
from launch.stages import lease
from launch.stages.run_lock import is_locked, lock_run
from pipeline.config.load import load_config, open_run
from pipeline.config.render import as_yaml
from pipeline.errors import DamagedError, InputError
from pipeline.io.paths import copy_file, files_under, place
from pipeline.io.storage import StoredFile, write_text
from pipeline.run.folder import RunFolder
from pipeline.run.metrics import read_metrics
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from tests.gcs_service import gcs_service
from tests.launch.reference_run import STEPS, arguments
from tests.s3_service import CUTS
from tests.support import jsonl, make_texts, maskwright, prepare_here, settings, wait_until
from tests.training import oracle
from training.checkpoints.folder import saved_folders
from training.data.loader import Loader
from training.distributed.parallel_config import ParallelConfig
from training.inference.load_model import load_trained


def upload(folder, url):
    for name in files_under(folder):
        copy_file(folder / name, place(url) / name)
    return url


def move_to_machine(monkeypatch, folder):
    monkeypatch.setenv("MASKWRIGHT_CACHE_DIR", str(folder))
    return folder


@pytest.mark.long
def test_a_run_lives_in_a_bucket_and_moves_between_machines(
    finished, corpus, bucket, s3_service, monkeypatch, tmp_path
):
    texts, output, draw = upload(corpus, f"{bucket}/texts"), f"{bucket}/run", random.Random(0)

    def unreliable(method, path):
        time.sleep(0.5 * (draw.random() < 1 / 200))
        return draw.choices([*CUTS, 500, None], [1, 1, 3, 1, 94])[0]

    s3_service.trouble = unreliable
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # botocore's own pauses are long.
    changes = {"corpus": texts, "train__keep_checkpoints": 1, "preprocess__workers": 2}
    assert "with step 1 saved" in maskwright(*arguments(output, train__time_limit=1, **changes), status=75).stderr
    move_to_machine(monkeypatch, tmp_path / "login")
    status = status_of(output)
    assert (status["state"], status["step"], status["last_checkpoint"]) == ("stopped", 1, 1)

    (place(output) / "checkpoints/step-00000007/part-00000.safetensors").write_bytes(b"cut short")
    move_to_machine(monkeypatch, tmp_path / "second")
    resumed = maskwright(*arguments(output, **changes)).stderr
    assert "Resuming from step 1 " in resumed and "Restarting" not in resumed
    s3_service.trouble = None
    assert len(s3_service.cuts) > len(s3_service.requests) / 30 > 20
    assert {where for _, _, where in s3_service.cuts} == set(CUTS)
    assert {"GET", "PUT", "HEAD"} <= {method for method, _, _ in s3_service.cuts}

    # As it is stored, for a program that reads the bucket itself.
    rows = map(json.loads, (place(output) / "metrics.jsonl").read_bytes().splitlines())
    ours, theirs = (
        [(row["step"], row["loss"], row["grad_norm"]) for row in one]
        for one in (rows, read_metrics(finished / "metrics.jsonl"))
    )
    assert ours == theirs and ours[-1][0] == STEPS
    weights = "export/model.safetensors"
    assert (place(output) / weights).read_bytes() == (finished / weights).read_bytes()
    assert not [name for name in files_under(place(output)) if re.search("00000007|scratch|pieces", name)]
    move_to_machine(monkeypatch, tmp_path / "login")
    assert load_trained(f"{output}/export").model.embeddings.equal(load_trained(output).model.embeddings)
    assert not any(
        b"made-up-secret" in (place(output) / name).read_bytes()
        for name in files_under(place(output))
        if "data/" not in name
    )


@pytest.mark.long
def test_the_local_runner_works_in_a_bucket_that_gcsfs_has_looked_up_over_grpc(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "bucket/texts")
    changes = {"corpus": "gs://bucket/texts", "output": "gs://bucket/run", "preprocess__workers": 2}
    with gcs_service(tmp_path) as environment:
        environment["MASKWRIGHT_CACHE_DIR"] = str(tmp_path / "cache")
        maskwright("preprocess", "bert", *settings("bert", **changes), env=environment)
    # By the launcher, the process that runs Beam, and at least one of its workers.
    assert len((tmp_path / "look-ups").read_text().splitlines()) >= 3
    local = prepare_here("bert", corpus=corpus, output=tmp_path / "local")
    ours, theirs = (Manifest.load(run / "data/manifest.json") for run in (tmp_path / "bucket/run", local))
    assert sorted(file.sha256 for file in ours.files()) == sorted(file.sha256 for file in theirs.files())
    assert all(file.checked(tmp_path / "bucket/run/data") for file in ours.files())


@pytest.mark.needs("ernie")
def test_deduplication_and_mining_in_a_bucket_give_the_local_data_and_verify_sees_damage(bucket, tmp_path):
    (tmp_path / "text.jsonl").write_bytes(jsonl(make_texts(60) * 2))
    changes = {"corpus": tmp_path / "text.jsonl", "curate__dedup": "near", "phases": "[]", "data__shard_size": "1MB"}
    runs = [prepare_here("ernie", output=output, **changes) for output in (tmp_path / "run", f"{bucket}/run")]
    local, remote = (verify_run(str(run)) for run in runs)
    assert local == remote and local["dropped"] == {"duplicate": 60}
    run = open_run(runs[1])[1]
    (run.shards / Manifest.of(run).shards[0].store.path).write_bytes(b"other bytes")
    with pytest.raises(DamagedError):
        verify_run(str(run.root))


def test_a_failed_request_is_never_taken_for_a_missing_file(bucket, s3_service):
    write_text(place(bucket) / "run/config.yaml", as_yaml(load_config("bert")))
    _, run = open_run(f"{bucket}/run")
    s3_service.trouble = lambda *_: 403
    for look in (run.manifest.is_file, run.export.exists, lambda: saved_folders(run)):
        with pytest.raises(PermissionError):
            look()
    assert "Object storage failed" in maskwright("status", run.root, status=1).stderr


def test_a_file_that_is_replaced_while_it_is_read_comes_whole(bucket, s3_service):
    file = place(bucket) / "heartbeat"
    file.write_bytes(b"old")

    def replace_before_a_read(method, _):
        if method == "GET":
            file.write_bytes(b"newer")

    s3_service.trouble = replace_before_a_read
    assert file.read_bytes() == b"newer"


def test_a_lease_refuses_a_second_job_and_outlasts_no_dead_one(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 0.15)

    def run_on(machine):
        move_to_machine(monkeypatch, tmp_path / machine)
        return RunFolder.of(load_config("bert", [f"output={bucket}/run"]))

    first, second = run_on("first"), run_on("second")
    # A live holder is known by its next renewal, however late a busy machine makes that.
    with mock.patch.object(lease, "_RENEWALS_TO_EXPIRE", 400), lock_run(first):
        assert is_locked(second)
        with pytest.raises(InputError, match=r"Another job is working in s3://.* \(process"), lock_run(second):
            pass
    with mock.patch.object(lease, "_RENEWALS_TO_EXPIRE", 400):  # Released, and not merely expired.
        assert not is_locked(second)

    dead = lease.Lease(first)
    assert dead.take() is None
    with lock_run(second):
        assert not dead.renew()

    outcomes, barrier = [], threading.Barrier(2, timeout=120)
    newest = lease.Lease._newest
    monkeypatch.setattr(lease.Lease, "_newest", lambda self: (newest(self), barrier.wait())[0])
    racers = [
        threading.Thread(target=lambda run=run: outcomes.append(lease.Lease(run).take())) for run in (first, second)
    ]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert outcomes.count(None) == 1 and len(outcomes) == 2


def test_a_node_fetches_only_its_share_ahead_of_need_into_a_bounded_cache(bucket, s3_service, monkeypatch, tmp_path):
    (tmp_path / "text.jsonl").write_bytes(jsonl(make_texts(150)))
    changes = {"data__shard_size": "1300B", "data__valid_fraction": 0, "data__passes": 1}
    _, local = open_run(prepare_here("gpt", corpus=tmp_path / "text.jsonl", output=tmp_path / "run", **changes))
    manifest, remote = Manifest.of(local), RunFolder(local.root, place(bucket), local.root)
    for file in manifest.files():
        copy_file(local.shards / file.path, remote.shards / file.path)
    layout = ParallelConfig(device="cpu", processes=2, zero=0, precision="fp32", micro_batch_size=1)

    def fetched():
        return [path for method, path in list(s3_service.requests) if method == "GET"]

    shares, examples = [], manifest.dataset(TRAIN).rows.sum()
    for rank in range(2):
        # What the rank reads in a whole epoch, found by reading it from the disk.
        with mock.patch.object(StoredFile, "checked", autospec=True, side_effect=StoredFile.checked) as opening:
            list(Loader(manifest, local, 2, layout, rank).prefetch(range(examples // 2)))
        own = {f"/{remote.shards.path}/{call.args[0].path}".replace("//", "/") for call in opening.call_args_list}
        move_to_machine(monkeypatch, tmp_path / f"node-{rank}")
        s3_service.requests.clear()
        # Within the first window. Every epoch deals the shards to the lanes afresh.
        with closing(Loader(manifest, remote, 2, layout, rank).prefetch(range(7))) as steps:
            batch = next(steps)[rank]
            # The files of its whole window and the next come in, though it has read from seven shards at most.
            wait_until(lambda own=own: set(fetched()) >= own)
            assert batch.input_ids.equal(oracle.whole_batch(local.root, 0, 2).input_ids.chunk(2)[rank])
            list(steps)
        assert sorted(fetched()) == sorted(own)
        shares.append(own)
    # Only the shard in which one lane ends and the other begins may go to both, with its two files.
    assert len(shares[0] & shares[1]) <= 2 and len(shares[0] | shares[1]) == 2 * len(manifest.shards)

    cache = move_to_machine(monkeypatch, tmp_path / "small")
    monkeypatch.setenv("MASKWRIGHT_CACHE_SIZE", "20KB")
    for shard in manifest.shards[:12]:
        shard.open(remote.shards)
        assert 0 < sum(files_under(cache).values()) <= 20_000
    (remote.shards / manifest.shards[0].store.path).write_bytes(b"other bytes")
    with pytest.raises(DamagedError, match=f"{bucket}/store/.* is damaged"):
        manifest.shards[0].open(remote.shards)
