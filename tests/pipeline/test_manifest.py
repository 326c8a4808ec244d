"""The manifest's summary, index and records say what a plain list of the shards would."""

import hashlib
import json
import pickle
import random
import shutil
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from launch.commands.verify import verify_run
from pipeline.audit.overlap import newly_held_out
from pipeline.config.load import load_config, open_run
from pipeline.errors import DamagedError, InputError
from pipeline.run.files import check_run_folder
from pipeline.shards.dataset import TRAIN, VALID, Dataset
from pipeline.shards.manifest import Manifest, table
from pipeline.shards.reader import ExampleReader
from pipeline.shards.store import ALL_HASHES
from tests.support import prepare_here
from training.data.bookmarks import _matches


def made_up_file(draw, folder, passes=1):
    """Some are drawn twice, as shards and phases share files."""
    number = draw.randrange(150)
    key, rows = hashlib.sha256(f"{folder}{number}".encode()).hexdigest(), [number % 7 + one for one in range(passes)]
    return {"path": f"{folder}/{key[:32]}.arrow", "size": number, "sha256": key, "rows": rows, "content": key[32:]}


def made_up_shard(draw):
    examples = {
        name: {
            "file": made_up_file(draw, f"examples/{name}", passes),
            **{key: draw.randrange(1000) for key in ("documents", "tokens", "example_tokens")},
            "cut_off": [draw.randrange(9)] * passes,
            "subsampled": [],
        }
        for name, passes in (("train", 3), ("valid", 1), ("train-2", 3))
        if draw.random() < 0.7
    }
    return {
        "store": made_up_file(draw, "store"),
        "held_out_below": draw.choice([0, 2**60, ALL_HASHES]),
        "examples": examples,
        "units": None,
        "removed": draw.choice([None, made_up_file(draw, "removed")]),
        "source": draw.randrange(3),
        "links": None,
        "counts": [],
    }


@pytest.fixture
def first_version(tmp_path):
    """The path of a manifest of version 1, and its record."""
    draw, config = random.Random(0), load_config("bert", ["corpus=text", "output=run"]).model_dump(mode="json")
    record = {"format_version": 1, "config": config, "inputs": "a", "tokenizer": "b", "dropped": {}}
    record |= {"documents": 1, "tokens": 1, "unknown_tokens": 0, "entities": made_up_file(draw, "entities")}
    record["shards"] = [made_up_shard(draw) for _ in range(200)]
    (path := tmp_path / "manifest.json").write_text(json.dumps(record))
    return path, record


@pytest.mark.parametrize("form", ["version 1", "saved", "copied", "pickled"])
def test_every_form_gives_what_the_plain_records_do(first_version, tmp_path, monkeypatch, form):
    monkeypatch.setattr(table, "_BYTES_AT_ONCE", 5000)
    path, record = first_version
    if form != "version 1":
        Manifest.load(path).save(path)
    if form == "copied":
        Manifest.load(path).save(path := tmp_path / "fork/manifest.json")
        shutil.rmtree(tmp_path / "manifest-parts")
    manifest, shards = Manifest.load(path), record["shards"]
    if form == "pickled":
        manifest = pickle.loads(pickle.dumps(manifest))
    assert [shard.model_dump() for shard in manifest.shards] == shards
    assert [shard.model_dump() for shard in manifest.shards[::-7]] == shards[::-7]
    assert manifest.shards[-1].model_dump() == shards[-1] and manifest.has_validation_corpus

    own_files = ([one["store"], one["removed"], *(part["file"] for part in one["examples"].values())] for one in shards)
    files = [*(file for own in own_files for file in own if file), record["entities"]]
    contents = json.dumps(["b", [file["content"] for file in files]])
    assert manifest.fingerprint == hashlib.sha256(contents.encode()).hexdigest()[:32]
    distinct = {file["path"]: file for file in files}
    assert len(distinct) < len(files) and manifest.size == sum(file["size"] for file in distinct.values())
    examples = sum(sum(file["rows"]) for name, file in distinct.items() if name.startswith("examples"))
    assert manifest.statistics()["examples"] == examples

    for dataset in (TRAIN, VALID, Dataset("train", 1), Dataset("valid", 1)):
        found = manifest.dataset(dataset)
        wanted = [(one, one["examples"][str(dataset)]) for one in shards if str(dataset) in one["examples"]]
        assert [(shard.model_dump(), part.model_dump()) for shard, part in found] == wanted
        assert found.rows.tolist() == [part["file"]["rows"] for _, part in wanted]
        assert found.tokens.tolist() == [part["tokens"] for _, part in wanted]
        assert found.sources.tolist() == [shard["source"] for shard, _ in wanted]
        for source in (None, 0, 2):
            totals = Counter()
            for part in (part for shard, part in wanted if source in (None, shard["source"])):
                totals.update(documents=part["documents"], tokens=part["tokens"])
                totals.update(examples=part["file"]["rows"][0], cut_off=part["cut_off"][0])
            assert manifest.totals(dataset, source) == totals


def test_plain_json_and_arrow_read_the_documented_parts(first_version, tmp_path):
    path, record = first_version
    Manifest.load(path).save(path)
    listed = json.loads(path.read_text())["shard_table"]
    lines = (tmp_path / listed["records"]["path"]).read_bytes()
    assert list(map(json.loads, lines.splitlines())) == record["shards"]
    row = pa.ipc.open_file(tmp_path / listed["index"]["path"]).read_all().to_pylist()[5]
    line = lines[slice(*row["record"])]
    assert (
        json.loads(line) == record["shards"][5] and bytes(row["content"]).hex() == json.loads(line)["store"]["content"]
    )
    assert row["checksum"].to_bytes(8, "little") == hashlib.sha256(line).digest()[:8]


@pytest.mark.parametrize("part", ["index", "records"])
def test_a_manifest_that_does_not_name_a_part_is_damaged(first_version, part):
    path, _ = first_version
    Manifest.load(path).save(path)
    del (record := json.loads(path.read_text()))["shard_table"][part]
    path.write_text(json.dumps(record))
    with pytest.raises(DamagedError, match="does not name"):
        Manifest.load(path)


def test_a_users_file_in_the_place_of_the_parts_is_refused(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/manifest-parts").write_text("mine")
    with pytest.raises(InputError, match="holds data/manifest-parts"):
        check_run_folder(tmp_path)


def test_only_what_is_asked_for_is_read(bert_run):
    _, run = open_run(bert_run)
    manifest = Manifest.of(run)
    with mock.patch.object(table, "read_range", side_effect=table.read_range) as reading:
        assert manifest.statistics()["shards"] > 2 and "columns" not in vars(manifest.shard_table)
        assert manifest.is_present(run.shards)
        reader = ExampleReader(manifest, run, TRAIN)
        reader.read_many(np.array([[0, 1, 0], [1, 1, 2]]))
    ((path, start, stop),) = (call.args for call in reading.call_args_list)
    assert json.loads(path.read_bytes()[start:stop]) == manifest.dataset(TRAIN)[1][0].model_dump()


@pytest.mark.parametrize("part", ["index", "records"])
def test_a_damaged_part_is_refused_and_can_be_rebuilt(bert_run, corpus, part):
    _, run = open_run(bert_run)
    path = run.manifest.parent / getattr(Manifest.of(run).shard_table, part).path
    sound = path.read_bytes()
    path.write_bytes(sound.replace(b"source", b"sourcf", 1))
    with pytest.raises(DamagedError, match=f"{path.name} is damaged"):
        Manifest.of(run).shards[0]
    path.unlink()
    assert not Manifest.of(run).is_present(run.shards)
    stale, users = path.with_stem("0" * 32), path.with_stem("notes")
    stale.touch(), users.touch()
    prepare_here("bert", corpus=corpus, output=bert_run)
    assert path.read_bytes() == sound and users.exists() and not stale.exists()


def test_a_file_of_another_size_is_not_present(bert_run):
    _, run = open_run(bert_run)
    (run.shards / Manifest.of(run).dataset(TRAIN)[-1][1].file.path).write_bytes(b"short")
    assert not Manifest.of(run).is_present(run.shards)


def test_verify_holds_the_summary_to_the_records(bert_run):
    _, run = open_run(bert_run)
    record = json.loads(run.manifest.read_text())
    record["shard_table"]["totals"]["train"]["0"]["examples"] += 1
    run.manifest.write_text(json.dumps(record))
    with pytest.raises(DamagedError, match="totals or fingerprint"):
        verify_run(bert_run)


def test_a_raised_threshold_holds_out_what_was_trained_on(prepared):
    _, run = open_run(prepared("bert"))
    before = Manifest.of(run)
    first, *others = before.shards
    trained = len(first.open(run.shards).split(first.held_out_below)["train"])
    now = before.with_shards([first.model_copy(update={"held_out_below": ALL_HASHES}), *others])
    assert newly_held_out(now, run.shards, before, run.shards) == trained > 0
    with mock.patch.object(table, "read_range", side_effect=AssertionError("a record was read")):
        assert newly_held_out(before, run.shards, before, run.shards) == 0


def test_shards_with_the_same_content_are_matched_in_their_order():
    draw = np.random.default_rng(0)
    for _ in range(100):
        ours, theirs = (draw.integers(0, 5, draw.integers(12)).astype("S16") for _ in range(2))
        waiting = defaultdict(list)
        for index, content in enumerate(theirs):
            waiting[content].append(index)
        wanted = [(own, waiting[content].pop(0)) for own, content in enumerate(ours) if waiting[content]]
        assert list(zip(*_matches(ours, theirs), strict=True)) == wanted
