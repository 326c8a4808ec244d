"""The preprocessing stage. What depends on Beam runs through the command, and the rest in this process."""

import gzip
import json
import re
import shutil
from unittest import mock

import psutil
import pytest

from launch.commands.inspect import show_documents
from launch.commands.verify import verify_run
from pipeline import recipes
from pipeline.config.load import open_run
from pipeline.errors import InputError
from pipeline.shards.dataset import TRAIN, VALID, Dataset
from pipeline.shards.manifest import Manifest
from preprocess.tokenize.encode import DocumentEncoder
from tests.support import (
    RECURRENT,
    SENTENCE_ENCODERS,
    TABLES,
    json_lines,
    jsonl,
    make_texts,
    maskwright,
    prepare_here,
    settings,
    start,
    wait_until,
    wait_until_gone,
)


def manifest_of(root):
    return Manifest.of(open_run(root)[1])


def preprocess(corpus, output, recipe="bert", status=0, **changes):
    return maskwright("preprocess", recipe, *settings(recipe, corpus=corpus, output=output, **changes), status=status)


def modified(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.arrow")}


def test_every_document_is_stored_or_counted(prepared, recipe, capsys):
    report = verify_run(prepared(recipe))
    show_documents(prepared(recipe), None, as_json=True)
    stored = {row["id"]: " ".join(row["text"].split()) for row in map(json.loads, capsys.readouterr().out.splitlines())}
    if recipe == "infersent":
        assert report["documents"] == len(stored) == 300
        return
    if recipe in ("cove", "elmo"):  # One has other text, and the other unknown words.
        assert (report["documents"], len(stored)) == (600 if recipe == "cove" else 245,) * 2
        return
    texts = [text for count, seed in ((120, 1), (110, 2), (5, 3), (5, 4), (5, 5)) for text in make_texts(count, seed)]
    assert (report["documents"], report["dropped"]) == (245, {"empty": 2})
    if recipe in RECURRENT + SENTENCE_ENCODERS + TABLES:  # Whole words keep no spaces.
        texts = [re.sub("([.!?])", r" \1", text) for text in texts]
    assert sorted(text.lower() for text in stored.values()) == sorted(" ".join(text.lower().split()) for text in texts)
    assert {"large-0", "packed-109", "small-0.txt@0"} <= stored.keys()
    assert report["shards"] > 4


def test_validation_documents_never_reach_training(prepared, recipe):
    if recipe == "glove":
        pytest.skip("It holds out cells, as test_tables.py checks")
    run, manifest = open_run(prepared(recipe))[1], manifest_of(prepared(recipe))

    def documents(split):
        return {
            (shard.store.content, row)
            for phase in range(len(manifest.config.phase_shares))
            for shard, part in manifest.dataset(Dataset(split, phase))
            for columns in part.file.read(run.shards)
            for row in columns["ranges"].values[:, 0].tolist()
        }

    training, validation = documents("train"), documents("valid")
    assert training.isdisjoint(validation)
    assert 10 < len(validation) < (90 if recipe == "cove" else 40) and len(training) > 200


@pytest.mark.parametrize(("recipe_name", "workers"), [("xlnet", 1), ("ernie", 2)])
@pytest.mark.long
def test_content_does_not_depend_on_the_runner_workers_place_or_batch(prepared, corpus, tmp_path, recipe_name, workers):
    moved = shutil.copytree(corpus, tmp_path / "moved")
    preprocess(moved, tmp_path / "run", recipe_name, preprocess__workers=workers, train__batch_size=6)
    assert manifest_of(tmp_path / "run").fingerprint == manifest_of(prepared(recipe_name)).fingerprint
    assert not list((tmp_path / "run").rglob(".*"))


def test_a_killed_worker_ends_a_local_job(tmp_path):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_bytes(jsonl(make_texts(2000)))
    changes = {"data__shard_size": "8KB", "preprocess__workers": 2}
    job = start("preprocess", "bert", *settings("bert", corpus=corpus, output=tmp_path / "run", **changes))
    store = tmp_path / "run" / "data" / "store"
    wait_until(lambda: list(store.rglob("*.json")))
    (driver,) = job.children()
    family = job.children(recursive=True)
    listening = [socket.laddr.ip for socket in driver.net_connections() if socket.status == psutil.CONN_LISTEN]
    driver.children()[0].kill()
    _, errors = job.communicate(timeout=60)
    assert job.returncode == 1 and "A preprocessing worker was killed by signal 9" in errors
    assert listening and all(address.endswith("127.0.0.1") for address in listening)
    wait_until_gone(family)


def test_runs_that_share_a_folder_tokenise_once_and_mine_once(bert_run, corpus, tmp_path):
    data = bert_run / "data"
    shared = {"corpus": corpus, "data__dir": data, "tokenizer__algorithm": "bpe", "tokenizer__lowercase": True}
    stores = modified(data / "store")
    with mock.patch.object(DocumentEncoder, "columns", side_effect=AssertionError("tokenised again")):
        for name in sorted({*recipes.names()} - {*RECURRENT, *SENTENCE_ENCODERS, *TABLES}):
            other = manifest_of(prepare_here(name, output=tmp_path / name, seed=1, **shared))
            assert other.tokenizer == manifest_of(bert_run).tokenizer
        units = modified(data / "units")
        prepare_here("roberta", output=tmp_path / "phrases", objective__masking="phrase", **shared)
    assert stores and modified(data / "store") == stores
    assert units and modified(data / "units") == units


@pytest.mark.long
def test_runs_may_fill_a_shared_folder_at_the_same_time(prepared, corpus, tmp_path):
    outputs = [tmp_path / "first", tmp_path / "second"]
    shared = {"corpus": corpus, "data__dir": tmp_path / "shared"}
    jobs = [start("preprocess", "bert", *settings("bert", output=output, **shared)) for output in outputs]
    errors = [job.communicate(timeout=240)[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], errors
    for output in outputs:
        assert verify_run(output)["fingerprint"] == manifest_of(prepared("bert")).fingerprint


def test_a_lost_shard_is_rebuilt(bert_run, corpus):
    manifest = manifest_of(bert_run)
    for file in (manifest.shards[0].store, manifest.shards[1].examples["train"].file):
        (bert_run / "data" / file.path).unlink()
    assert "is missing" in maskwright("verify", bert_run, status=1).stderr
    prepare_here("bert", corpus=corpus, output=bert_run)
    assert json_lines(maskwright("verify", bert_run, "--json"))[0]["fingerprint"] == manifest.fingerprint


def test_own_validation_corpus_given_tokenizer_and_automatic_passes(corpus, tmp_path):
    (tmp_path / "valid.jsonl").write_bytes(jsonl([*make_texts(6, seed=9), "\x01\u200b"], "valid"))
    changes = {"tokenizer__vocab_size": None, "data__valid_fraction": None, "data__passes": None}
    changes |= {"tokenizer__pretrained": "google-bert/bert-base-uncased", "data__valid": tmp_path / "valid.jsonl"}
    prepare_here("modernbert", corpus=corpus, output=tmp_path / "run", train__steps=None, train__epochs=2.5, **changes)
    manifest = manifest_of(tmp_path / "run")
    assert (manifest.totals(TRAIN)["documents"], manifest.totals(VALID)["documents"]) == (245, 6)
    assert manifest.dropped == {"empty": 2, "no_tokens": 1}
    assert open_run(tmp_path / "run")[0].data.passes == 3


def test_the_tokenizers_sample_is_drawn_from_the_whole_corpus(tmp_path):
    """The last quarter of the one file is in other letters, and the sample is a tenth of the file."""
    texts = make_texts(600)
    texts[450:] = [text.lower().translate(str.maketrans("aeioubdfgk", "αειουβδφγκ")) for text in texts[450:]]
    (tmp_path / "corpus.jsonl.gz").write_bytes(gzip.compress(jsonl(texts)))
    changes = {"tokenizer__sample_size": "25KB", "tokenizer__algorithm": "unigram", "tokenizer__vocab_size": 380}
    prepare_here("bert", corpus=tmp_path / "corpus.jsonl.gz", output=tmp_path / "run", **changes)
    tokenizer = manifest_of(tmp_path / "run").load_tokenizer(open_run(tmp_path / "run")[1])
    assert set("αειουβδφγκ") <= set("".join(map(tokenizer.piece, range(380))))


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (jsonl(make_texts(30)), {"tokenizer__vocab_size": 30000}, "too small for tokenizer.vocab_size=30000"),
        (jsonl(["".join(map(chr, range(0xA000, 0xA200)))] * 9), {}, "too small for the corpus's characters"),
        (jsonl([" ".join(make_texts(30))]), {}, "need two training documents"),
        (jsonl([" ".join(filter(str.isalpha, text.split())) for text in make_texts(50)]), {}, "two sentences"),
        (jsonl(["", " "]), {}, "has no text"),
    ],
    ids=["few-pieces", "many-characters", "one-document", "single-sentences", "blank"],
)
def test_a_corpus_that_cannot_serve_is_refused(tmp_path, content, changes, message):
    (tmp_path / "corpus.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepare_here("bert", corpus=tmp_path / "corpus.jsonl", output=tmp_path / "run", **changes)
    assert not (tmp_path / "run" / "data" / "manifest.json").exists()


def test_a_mistake_that_a_worker_finds_gets_one_message(tmp_path):
    (tmp_path / "corpus.jsonl").write_bytes(jsonl(make_texts(90)) + b"{broken\n")
    errors = preprocess(tmp_path / "corpus.jsonl", tmp_path / "run", status=2).stderr
    assert "corpus.jsonl, line 91: not valid JSON" in errors.splitlines()[-1] and errors.count("Error") == 1
    assert not (tmp_path / "run" / "data" / "manifest.json").exists()


def test_a_mended_corpus_gets_a_tokenizer_of_its_own(prepared, corpus, tmp_path):
    (tmp_path / "one.jsonl").write_bytes(jsonl([" ".join(make_texts(30, seed=7))]))
    with pytest.raises(InputError, match="two training documents"):
        prepare_here("bert", corpus=tmp_path / "one.jsonl", output=tmp_path / "run")
    prepare_here("bert", corpus=corpus, output=tmp_path / "run")
    assert manifest_of(tmp_path / "run").fingerprint == manifest_of(prepared("bert")).fingerprint


def test_real_chinese_text(real_data, tmp_path):
    corpus = real_data / "corpus" / "zh" / "wikipedia-00.jsonl.gz"
    the_recipes_own = dict.fromkeys(["tokenizer__vocab_size", "data__seq_len", "data__shard_size"])
    report = verify_run(prepare_here("bert", corpus=corpus, output=tmp_path, data__passes=1, **the_recipes_own))
    with gzip.open(corpus) as file:
        assert report["documents"] == len([json.loads(line) for line in file])
    assert report["unknown_tokens"] == 0
    assert report["train"]["cut_off"] < 0.2 * report["train"]["tokens"]  # Far more, if sentences were not found.
    stored = manifest_of(tmp_path).shards[0].examples["train"]
    assert stored.file.size < stored.file.rows[0] * 128
