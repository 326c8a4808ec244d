"""Merging a large shuffle's files. The limits are lowered, so that small data takes several levels."""

import pickle
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from pipeline.config.load import open_run
from pipeline.shards.manifest import Manifest
from preprocess.beam import merge, record_file, shuffle
from preprocess.beam.record_file import KeyRange, RecordFile
from preprocess.beam.reduce import Reduction
from preprocess.beam.shuffle import Partition, Shuffle, as_records, partitions_with
from preprocess.curation import blocks, dedup
from preprocess.job import Stage
from tests.support import jsonl, make_texts, prepare_here

EDGES = np.array([0, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)


@contextmanager
def low_limits(fan_in, file_size):
    with (
        mock.patch.multiple(shuffle, MOST_UNMERGED_FILES=1, FAN_IN=fan_in, MERGED_FILE_SIZE=file_size),
        mock.patch.multiple(record_file, _MOST_SAMPLES=8, HEAD_SIZE=record_file._DESCRIPTION_SIZE + 64),
        mock.patch.object(merge, "_BATCH_SIZE", file_size),
    ):
        yield


def merge_stages(folder, expected_shards):
    reader = Stage("Reading", list, print, lambda job: [folder])
    return merge.with_merges(SimpleNamespace(expected_shards=expected_shards), [reader])[:-1]


def add_files(folder, count):
    """Returns the records as tuples, by key and then by file name and place. Half of the keys crowd one range."""
    draw, added = np.random.default_rng(0), {}
    pool = np.concatenate([draw.integers(top, size=60, dtype=np.uint64) for top in (2**64, 2**20)] + [EDGES])
    for number in range(count):
        size, kind = draw.choice([0, 1, 70, 150]), (np.uint8, np.uint16, np.int64)[number % 3]
        records = as_records(
            key=draw.choice(pool, size), count=draw.integers(np.iinfo(kind).max, size=size, dtype=kind)
        )
        Shuffle(folder).add(str(number), records)
        added[str(number)] = records.tolist()
    return sorted((record for name in sorted(added) for record in added[name]), key=lambda record: record[0])


@pytest.mark.parametrize(("expected_shards", "runs"), [(1, 20), (3, 7), (9, 3), (20, 1), (500, 1)])
def test_records_and_their_order_do_not_depend_on_how_far_they_are_merged(tmp_path, expected_shards, runs):
    with low_limits(3, 4000):
        expected = add_files(tmp_path, 20)
        for stage in merge_stages(tmp_path, expected_shards):
            tasks = stage.plan(None)
            for task in tasks[::-1] + tasks[:1]:
                assert stage.run(None, pickle.loads(pickle.dumps(task)))["files"] <= 2 * 3
        merged = Shuffle(tmp_path).merged()
        assert (merged.level.runs if merged.level else len(merged.names())) == runs
        assert merged.count() == len(expected)
        for keys in [*(Partition(index, 7).keys for index in range(7)), *(KeyRange(k, k) for k in EDGES.tolist())]:
            found = sorted(np.concatenate(merged.read(keys)).tolist(), key=lambda record: record[0])
            assert found == [record for record in expected if keys.first <= record[0] <= keys.last]


def test_a_level_is_read_only_once_it_is_whole_and_only_for_the_files_that_it_merged(tmp_path):
    with low_limits(3, 500):
        add_files(tmp_path, 3)
        (stage,) = merge_stages(tmp_path, 3)
        last, *others = stage.plan(None)
        for task in others:
            stage.run(None, task)
        assert others and Shuffle(tmp_path).merged().level is None and stage.plan(None) == [last]
        stage.run(None, last)
        assert Shuffle(tmp_path).merged().level.runs == 1 and not stage.plan(None)
        Shuffle(tmp_path).add("0", as_records(key=EDGES, count=EDGES))
        assert Shuffle(tmp_path).merged().level is None


def test_a_crowded_range_is_merged_in_batches(tmp_path):
    keys = np.random.default_rng(0).permutation(30_000).astype(np.uint64)
    for number, part in enumerate(np.split(keys, 3)):
        Shuffle(tmp_path).add(str(number), as_records(key=part))
    files = [RecordFile.open(Shuffle(tmp_path).path(name)) for name in "012"]
    with mock.patch.object(merge, "_BATCH_SIZE", 8 * 4000):
        sizes = [sum(len(file.read(batch)) for file in files) for batch in merge._batches(files, Partition(0, 9).keys)]
    assert sum(sizes) == len(keys) and max(sizes) <= 4000 + 3 * files[0].step


@pytest.mark.parametrize("count", [0, 1, 2, 7, 21])
def test_the_partitions_with_some_keys_are_those_that_overlap_them(count):
    own = [Partition(index, count).keys for index in range(count)]
    for keys in (Partition(index, total).keys for total in (1, 3, 7, 8, 50) for index in range(total)):
        overlapping = [index for index, one in enumerate(own) if one.first <= keys.last and keys.first <= one.last]
        assert list(partitions_with(keys, count)) == overlapping


def test_a_corpus_of_a_thousand_shards_gains_no_stage(tmp_path):
    assert [len(merge_stages(tmp_path, shards)) for shards in (1, 1024, 1025, 470_000)] == [0, 0, 2, 3]


@pytest.mark.parametrize(
    ("recipe", "changes", "readers"),
    [
        ("glove", {"curate__dedup": "near"}, {"counted", "keys", "alike", "equal", "signatures", "words", "cells"}),
        ("bert", {"objective__masking": "phrase"}, {"units", "reduced"}),
    ],
)
def test_merging_changes_no_shard(tmp_path, monkeypatch, recipe, changes, readers):
    monkeypatch.setattr(blocks, "_MOST_SHARDS", 1)
    monkeypatch.setattr(dedup, "_KEYS_IN_A_PARTITION", 700)
    texts = make_texts(30)
    (tmp_path / "a.jsonl").write_bytes(jsonl([*texts, *texts[:5], *(text.upper() for text in texts[20:25])]))
    changes = {"corpus": tmp_path / "a.jsonl", "data__shard_size": "4KB", **changes}
    plain = Manifest.of(open_run(prepare_here(recipe, output=tmp_path / "plain", **changes))[1])
    monkeypatch.setattr(Reduction, "partitions", lambda self: self.added.partitions(2500))
    with low_limits(2, 150_000), mock.patch.object(Shuffle, "read", autospec=True, side_effect=Shuffle.read) as read:
        merged = Manifest.of(open_run(prepare_here(recipe, output=tmp_path / "merged", **changes))[1])
    assert list(merged.shards) == list(plain.shards) and len(plain.shards) > 2
    if "keys" in readers:
        assert merged.dropped == {"duplicate": 5, "near_duplicate": 5}
    folders = {call.args[0].folder for call in read.call_args_list if call.args[0].level}
    assert {(one.parent if one.name == "added" else one).name.partition("-")[0] for one in folders} == readers
