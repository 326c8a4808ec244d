"""What keeps a large corpus's folders, listings and plans small."""

import re
from unittest import mock

import numpy as np
import pytest
import s3fs

from pipeline.config.load import load_config, open_run
from pipeline.errors import DamagedError
from pipeline.io.fan_out import Listing
from pipeline.io.paths import files_under, place, remove
from pipeline.io.storage import StoredFile, digest
from pipeline.shards.manifest import Manifest
from preprocess import sequences
from preprocess.beam.runners import relay, tickets
from preprocess.beam.runners.installation import versions
from preprocess.beam.runners.task_store import Mailbox
from preprocess.corpus.groups import Corpus
from preprocess.curation import held_out
from preprocess.job import Job, Stage
from preprocess.sequences import Mapped, long_digest, selected, spooled
from preprocess.stages import markers, vocabulary
from preprocess.stages.vocabulary import SAMPLE, TRAIN_TOKENIZER
from tests.support import jsonl, make_texts, prepare_here


def test_every_file_of_a_shard_lies_under_its_key_and_small_batches_change_none(tmp_path):
    texts = make_texts(40)
    (tmp_path / "a.jsonl").write_bytes(jsonl([*texts, *texts[:3]]))
    (tmp_path / "b.jsonl").write_bytes(jsonl([f" {text}" for text in texts[30:]]))
    changes = {"corpus": tmp_path / "a.jsonl", "data__valid": tmp_path / "b.jsonl", "data__shard_size": "8KB"}
    changes |= {"curate__dedup": "exact", "objective__masking": "phrase", "output": tmp_path / "run"}
    changes["data__valid_fraction"] = None
    run = open_run(prepare_here("bert", **changes))[1]
    whole, files = Manifest.of(run), files_under(run.shards)
    assert whole.dropped == {"duplicate": 3, "in_validation": 10}
    for folder in ("store", "examples", "removed", "units"):
        names = files_under(run.shards / folder)
        assert names and all(re.fullmatch(r"([0-9a-f]{2})/\1[0-9a-f]{30}[^/]+", name) for name in names)
        (run.shards / folder / max(name for name in names if name.endswith(".arrow"))).unlink()
    remove(run.shards / "removed")
    run.manifest.unlink()
    with (
        mock.patch.object(markers, "_BATCH_SIZE", 2),
        mock.patch.object(held_out, "_HASHES_AT_ONCE", 3),
        mock.patch.multiple(sequences, _BUFFER_SIZE=1000, _ITEMS_AT_ONCE=2),
    ):
        prepare_here("bert", **changes)
    assert Manifest.of(run).fingerprint == whole.fingerprint and files_under(run.shards).keys() == files.keys()
    assert not run.scratch.exists()


def test_many_groups_do_not_enlarge_the_tokenizers_sample(tmp_path):
    """Each group of the large source has a share of some 100 bytes, and a passage of 1,000."""
    (tmp_path / "large.jsonl").write_bytes(jsonl([f"{number:04d}" * 250 for number in range(200)]))
    (tmp_path / "small.jsonl").write_bytes(jsonl(["A few words."]))
    given = [f"corpus=[{tmp_path}/large.jsonl, {tmp_path}/small.jsonl]", f"output={tmp_path}/run"]
    config = load_config("bert", [*given, "tokenizer.sample_size=20KB"])
    job = Job(config, Corpus.of(config).groups(1000))
    for task in SAMPLE.plan(job):
        SAMPLE.work(job, task)
    with mock.patch.object(vocabulary, "train_tokenizer") as train, mock.patch.object(vocabulary, "share_tokenizer"):
        TRAIN_TOKENIZER.work(job, None)
    *large, small = train.call_args.args[0]
    assert len(job.groups) > 100 and small == b"A few words."
    assert {int(passage[:4]) // 50 for passage in large} == {0, 1, 2, 3}
    assert sum(map(len, large)) <= 20_000


@pytest.mark.parametrize("count", [0, 1, 2, 3, 50])
def test_lazy_sequences_give_what_lists_would(count):
    records = [StoredFile(path="é" * number, size=number % 7, sha256="") for number in range(count)]
    with mock.patch.multiple(sequences, _BUFFER_SIZE=200, _ITEMS_AT_ONCE=2):
        kept = spooled(StoredFile, records)
        assert list(kept) == records and list(kept[::-3]) == records[::-3]
        rows = Mapped(StoredFile.model_dump, kept)
        assert long_digest(1, rows, {"b": 1, "a": []}, rows) == digest(1, list(rows), {"b": 1, "a": []}, list(rows))
    largest_first = selected(kept, range(0, count, 2), np.array([record.size for record in records], int))
    assert list(largest_first) == sorted(records[::2], key=lambda record: -record.size)


def test_a_bucket_is_listed_and_emptied_a_page_at_a_time(bucket, monkeypatch):
    call, sizes = s3fs.S3FileSystem.call_s3, {f"{number % 2}/{number}": number for number in range(5)}
    folder = place(bucket) / "store"
    for name, size in sizes.items():
        (folder / name).write_bytes(bytes(size))
    (place(bucket) / "stores").write_bytes(b"a neighbour")
    pages = []

    def in_small_pages(system, method, **options):
        pages.append(call(system, method, **options, MaxKeys=2))
        return pages[-1]

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", in_small_pages)
    listing = Listing(folder)
    assert len(pages) == 3 and {name: listing.get(name) for name in sizes} == sizes
    assert folder / "0/0" in listing and folder / "1/0" not in listing
    remove(folder)
    assert list(files_under(place(bucket))) == ["stores"]


def _plan(_):
    return Mapped(str, range(5))


def _work(_, task):
    return {"sum": int(task)}


def test_a_long_plan_goes_through_a_signed_file_and_each_report_is_listed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(tickets, "MOST_CARRIED", 4)
    job = Job(load_config("bert", [f"corpus={tmp_path}/text", f"output={tmp_path}/run"]), [])
    stages = [Stage("only", _plan, _work)]
    mailbox = Mailbox(str(job.task_folder), tuple(versions().items()), (), b"key")
    mailbox.post(job, stages)
    with mock.patch.object(relay.events, "advance") as advance:
        own = relay._Relay(mailbox, job, stages)
        own._show_life()
        issued = mailbox.plan(0)
        name, start, end = issued[1]
        content = bytearray(mailbox.path(f"0/{name}").read_bytes())
        for index in (0, 1, 2, 0, 3):
            assert mailbox.work(0, index, issued[index]) == {"sum": index}
            own.catch_up()
            assert not files_under(mailbox.path("0/news"))
        assert [call.args for call in advance.call_args_list] == [("only", 1)] * 4
        mailbox.path(f"0/{name}").write_bytes(content[: issued[4][1]] + content[start:end])
        with pytest.raises(DamagedError, match="not what this job wrote"):
            mailbox.work(0, 4, issued[4])
        mailbox.path(f"0/{name}").write_bytes(content)
        assert mailbox.work(0, 4, issued[4]) == {"sum": 4}
        own.catch_up()
        assert own.stage is None
