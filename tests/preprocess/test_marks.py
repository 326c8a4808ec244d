"""Only a run that needs marks makes them, and whichever runs used its folder before, it gets the same data."""

import gzip
import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest

from launch.cli.runs import inspect
from pipeline.config.load import load_config, open_run
from pipeline.errors import InputError
from pipeline.sampling.build import build_sampler
from pipeline.shards.arrow_file import content_hash
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import IN_ENTITY
from preprocess.data_format import DATA_FORMAT, data_format_of
from preprocess.tokenize.encode import DocumentEncoder
from tests.support import jsonl, make_texts, prepare_here, settings

ALIKE = {"tokenizer__algorithm": "bpe", "tokenizer__lowercase": False, "data__shard_size": "4KB", "data__passes": 1}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A file that is split, one that is unpacked into chunks, and a filter that drops some of both."""
    folder = tmp_path_factory.mktemp("small")
    (folder / "split.jsonl").write_bytes(jsonl([*make_texts(25, seed=1), " "], "split"))
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(jsonl(make_texts(60, seed=2), "packed")))
    return ALIKE | {"corpus": folder, "curate__min_chars": 60}


@pytest.fixture(scope="module")
def alone(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return {name: prepare_here(name, output=folder / name, **small) for name in ("llama", "bert")}


def manifest_of(root):
    return Manifest.of(open_run(root)[1])


def stores_of(root):
    return [shard.open(open_run(root)[1].shards) for shard in manifest_of(root).shards]


def written(data):
    """Without the indices of chunks, which are saved again whenever their file is unpacked."""
    paths = (path for path in data.glob("store/**/*.*") if path.suffix != ".chunks")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def copy_of_data(root, folder):
    return shutil.copytree(root / "data", folder / "shared")


def test_a_later_run_adds_only_its_marks(alone, small, tmp_path):
    before = written(data := copy_of_data(alone["llama"], tmp_path))
    assert list(data.rglob("*.chunks")) and manifest_of(alone["llama"]).dropped["too_short"]
    assert not any(store.has_marks for store in stores_of(alone["llama"]))
    later = prepare_here("bert", output=tmp_path / "run", data__dir=data, **small)
    assert manifest_of(later).fingerprint == manifest_of(alone["bert"]).fingerprint
    after = written(data)
    assert before.items() < after.items()
    assert {path.stem.endswith("-marks") for path in after.keys() - before.keys()} == {True}

    for shard in manifest_of(later).shards:
        (data / shard.units.path).unlink()
    (lost := data / manifest_of(later).shards[0].store.path).unlink()
    prepare_here("bert", output=later, data__dir=data, **small)
    assert (
        manifest_of(later).is_present(data) and manifest_of(later).fingerprint == manifest_of(alone["bert"]).fingerprint
    )
    rewritten = {path for path, _ in before.items() - written(data).items()}
    assert {path.name[:32] for path in rewritten} == {lost.name[:32]}


def test_a_later_run_leaves_marks_that_it_does_not_need(alone, small, tmp_path):
    data = copy_of_data(alone["bert"], tmp_path)
    with mock.patch.object(DocumentEncoder, "columns", side_effect=AssertionError("tokenised again")):
        later = prepare_here("llama", output=tmp_path / "run", data__dir=data, **small)
    assert manifest_of(later).fingerprint == manifest_of(alone["llama"]).fingerprint
    with pytest.raises(AttributeError, match="needs_marks"):
        len(stores_of(later)[0].sentence_bounds)


def test_text_that_changed_unnoticed_is_not_marked(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(jsonl(make_texts(12)))
    shared = ALIKE | {"corpus": path, "data__dir": tmp_path / "shared"}
    prepare_here("llama", output=tmp_path / "first", **shared)
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"?", b"!"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match=r"a\.jsonl, .* no longer gives the tokens"):
        prepare_here("bert", output=tmp_path / "second", **shared)


def test_format_1_has_the_same_columns_in_one_file_and_is_kept(alone, small, tmp_path):
    shared = small | {"data__dir": (data := tmp_path / "shared")}
    with mock.patch("preprocess.prepare.data_format_of", return_value=1):
        old = prepare_here("llama", output=tmp_path / "old", **shared)
    own_files = [shard.store.content for shard in manifest_of(old).shards]
    assert own_files == [content_hash([store.columns]) for store in stores_of(alone["bert"])]
    before = written(data)
    sharer = prepare_here("bert", output=tmp_path / "sharer", **shared)
    assert written(data) == before and manifest_of(sharer).data_format == 1

    fingerprint = manifest_of(old).fingerprint
    shutil.rmtree(data / "store")
    assert manifest_of(prepare_here("llama", output=old, **shared)).fingerprint == fingerprint


@pytest.mark.parametrize(("recorded", "expected"), [({}, 1), ({"data_format": 2}, 2)])
def test_a_checkpoint_tells_the_format_to_its_run_and_to_a_fork(tmp_path, recorded, expected):
    (step := tmp_path / "run/checkpoints/step-00000004").mkdir(parents=True)
    (step / "checkpoint.json").write_text(json.dumps({"format_version": 2} | recorded))
    run, other = (load_config("llama", [f"output={tmp_path / name}"]) for name in ("run", "other"))
    fork = other.model_copy(update={"fork_from": str(step)})
    assert list(map(data_format_of, (run, fork, other))) == [expected, expected, 2]


def test_data_of_a_later_format_is_not_made_again_in_this_one(tmp_path):
    (step := tmp_path / "checkpoints/step-00000004").mkdir(parents=True)
    (step / "checkpoint.json").write_text(json.dumps({"format_version": 2, "data_format": DATA_FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade it"):
        data_format_of(load_config("llama", [f"output={tmp_path}"]))


def test_equal_tokens_with_other_marks_share_nothing_that_is_made_from_marks(tmp_path):
    rows = [{"id": str(number), "text": text, "names": [[0, 12]]} for number, text in enumerate(make_texts(12))]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "units.txt").write_text(rows[0]["text"].split()[0])
    shared = ALIKE | {"corpus": tmp_path / "a.jsonl", "data__dir": tmp_path / "shared", "objective__masking": "entity"}
    shared["objective__units"] = tmp_path / "units.txt"
    plain = prepare_here("bert", output=tmp_path / "plain", **shared)
    named = prepare_here("bert", output=tmp_path / "named", corpus__entities_field="names", **shared)
    assert manifest_of(plain).shards[0].store.content == manifest_of(named).shards[0].store.content
    few, many = (np.count_nonzero(stores_of(root)[0].marks.values & IN_ENTITY) for root in (plain, named))
    assert few < many


@pytest.mark.parametrize(
    "arguments",
    [
        "llama",
        "gpt2",
        "transformer-xl",
        "ulmfit",
        "modernbert",
        "modernbert objective.masking=ngram objective.valid_masking=basic objective.span_boundary=true",
    ],
)
def test_a_method_that_needs_no_marks_makes_the_same_examples_with_them(alone, arguments):
    name, *changes = arguments.split()
    config, marked = load_config(name, [*settings(name), *changes]), stores_of(alone["bert"])[0]
    sampler = build_sampler(config, manifest_of(alone["bert"]).load_tokenizer(open_run(alone["bert"])[1]), TRAIN)

    def made(store):
        ranges = sampler.cut(store, np.arange(len(store)), 0, "shard").ranges
        rows = sampler.lay_out(store, ranges)
        columns = {"ranges": ranges, **sampler.corrupt(rows, 0, "shard")}
        example = sampler.fill(rows, {key: column.values for key, column in columns.items()})
        return content_hash([columns, {"in": example.input_ids, "out": example.target_ids, "set": example.marks >> 8}])

    assert not config.needs_marks and made(marked) == made(marked.without_marks())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("modernbert", ["objective.masking=word"]),
        ("modernbert", ["objective.valid_masking=span"]),
        ("modernbert", ["phases=[{share: 0.5}, {share: 0.5, objective.masking: word}]"]),
        ("llama", ["corpus=a.jsonl", "corpus.words_field=words"]),
    ],
)
def test_settings_that_need_marks(name, changes):
    assert load_config(name, changes).needs_marks


def test_inspect_finds_the_words_that_would_have_been_marked(alone, small, tmp_path, capsys):
    with mock.patch("pipeline.methods.causal.settings.CausalObjective.needs_marks", True):
        marked = prepare_here("llama", output=tmp_path / "run", **small)
        capsys.readouterr()
        inspect(str(marked), as_json=True, rows=30)
    expected = capsys.readouterr().out
    inspect(str(alone["llama"]), as_json=True, rows=30)
    assert stores_of(marked)[0].has_marks and capsys.readouterr().out == expected
