"""The real Beam job, through the command."""

import gzip
import json
import shutil

import psutil
import pytest

from pipeline.run_folder import open_run
from pipeline.shards.manifest import Manifest
from tests.support import (
    json_lines,
    jsonl,
    make_texts,
    maskwright,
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
    return {path: path.stat().st_mtime_ns for path in folder.glob("*.arrow")}


def test_every_document_is_stored_or_counted(prepared, recipe):
    run = prepared(recipe)
    (report,) = json_lines(maskwright("verify", run, "--json"))
    stored = {row["id"]: row["text"] for row in json_lines(maskwright("inspect", run, "--documents", "--json"))}
    texts = [text for count, seed in ((120, 1), (110, 2), (5, 3), (5, 4), (5, 5)) for text in make_texts(count, seed)]
    assert (report["documents"], report["dropped"]) == (245, {"empty": 2})
    assert sorted(text.lower() for text in stored.values()) == sorted(" ".join(text.lower().split()) for text in texts)
    assert {"large-0", "packed-109", "small-0.txt@0"} <= stored.keys()
    assert report["shards"] > 4


def test_validation_documents_never_reach_training(prepared, recipe):
    def documents(*options):
        rows = json_lines(maskwright("inspect", prepared(recipe), "--json", *options))
        return {name for row in rows for name in row["documents"]}

    training, validation = documents() | documents("--pass", 1), documents("--valid")
    assert training.isdisjoint(validation)
    assert 10 < len(validation) < 40 and len(training) > 200


def test_content_does_not_depend_on_workers_or_place(prepared, corpus, tmp_path):
    preprocess(shutil.copytree(corpus, tmp_path / "moved"), tmp_path / "run", preprocess__workers=1)
    assert manifest_of(tmp_path / "run").fingerprint == manifest_of(prepared("bert")).fingerprint
    assert not list((tmp_path / "run").rglob(".*"))


def test_a_killed_worker_ends_the_job_and_a_rerun_does_the_rest(tmp_path):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_bytes(jsonl(make_texts(3000)))
    changes = {"data__shard_size": "8KB", "preprocess__workers": 2}
    job = start("preprocess", "bert", *settings("bert", corpus=corpus, output=tmp_path / "run", **changes))
    store = tmp_path / "run" / "data" / "store"
    finished = wait_until(lambda: list(store.glob("*.json")))[0]
    (driver,) = job.children()
    family = job.children(recursive=True)
    listening = [socket.laddr.ip for socket in driver.net_connections() if socket.status == psutil.CONN_LISTEN]
    driver.children()[0].kill()
    _, errors = job.communicate(timeout=60)
    assert job.returncode == 1 and "A preprocessing worker was killed by signal 9" in errors
    assert listening and all(address.endswith("127.0.0.1") for address in listening)
    wait_until_gone(family)

    written = finished.stat().st_mtime_ns
    preprocess(corpus, tmp_path / "run", **changes)
    preprocess(corpus, tmp_path / "undisturbed", **changes)
    assert finished.stat().st_mtime_ns == written
    assert manifest_of(tmp_path / "run").fingerprint == manifest_of(tmp_path / "undisturbed").fingerprint


def test_runs_that_share_a_folder_tokenise_once(bert_run, corpus, tmp_path):
    before = modified(bert_run / "data" / "store")
    preprocess(corpus, tmp_path / "other", "modernbert", data__dir=bert_run / "data", tokenizer__lowercase=True, seed=1)
    assert modified(bert_run / "data" / "store") == before
    assert manifest_of(tmp_path / "other").tokenizer == manifest_of(bert_run).tokenizer


def test_runs_may_fill_a_shared_folder_at_the_same_time(prepared, corpus, tmp_path):
    outputs = [tmp_path / "first", tmp_path / "second"]
    shared = {"corpus": corpus, "data__dir": tmp_path / "shared"}
    jobs = [start("preprocess", "bert", *settings("bert", output=output, **shared)) for output in outputs]
    errors = [job.communicate(timeout=240)[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], errors
    for output in outputs:
        (report,) = json_lines(maskwright("verify", output, "--json"))
        assert report["fingerprint"] == manifest_of(prepared("bert")).fingerprint


def test_a_lost_shard_is_rebuilt(bert_run, corpus):
    manifest = manifest_of(bert_run)
    for file in (manifest.shards[0].store, manifest.shards[1].examples["train"].file):
        (bert_run / "data" / file.path).unlink()
    assert "is missing" in maskwright("verify", bert_run, status=1).stderr
    preprocess(corpus, bert_run)
    assert json_lines(maskwright("verify", bert_run, "--json"))[0]["fingerprint"] == manifest.fingerprint


def test_own_validation_corpus_given_tokenizer_and_automatic_passes(corpus, tmp_path):
    (tmp_path / "valid.jsonl").write_bytes(jsonl([*make_texts(6, seed=9), "\x01\u200b"], "valid"))
    changes = {"tokenizer__vocab_size": None, "data__valid_fraction": None, "data__passes": None}
    changes |= {"tokenizer__pretrained": "google-bert/bert-base-uncased", "data__valid": tmp_path / "valid.jsonl"}
    preprocess(corpus, tmp_path / "run", "modernbert", train__steps=None, train__epochs=2.5, **changes)
    manifest = manifest_of(tmp_path / "run")
    assert (manifest.totals("train")["documents"], manifest.totals("valid")["documents"]) == (245, 6)
    assert manifest.dropped == {"empty": 2, "no_tokens": 1}
    assert open_run(tmp_path / "run")[0].data.passes == 3


def test_the_tokenizers_sample_is_drawn_from_the_whole_corpus(tmp_path):
    """The last quarter of the one file is in other letters, and the sample is a tenth of the file."""
    texts = make_texts(600)
    texts[450:] = [text.lower().translate(str.maketrans("aeioubdfgk", "αειουβδφγκ")) for text in texts[450:]]
    (tmp_path / "corpus.jsonl.gz").write_bytes(gzip.compress(jsonl(texts)))
    changes = {"tokenizer__sample_size": "25KB", "tokenizer__algorithm": "unigram", "tokenizer__vocab_size": 380}
    preprocess(tmp_path / "corpus.jsonl.gz", tmp_path / "run", **changes)
    tokenizer = manifest_of(tmp_path / "run").load_tokenizer(open_run(tmp_path / "run")[1])
    assert set("αειουβδφγκ") <= set("".join(map(tokenizer.piece, range(380))))


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (jsonl(make_texts(90)) + b"{broken\n", {}, "corpus.jsonl, line 91: not valid JSON"),
        (jsonl(make_texts(30)), {"tokenizer__vocab_size": 30000}, "too small for tokenizer.vocab_size=30000"),
        (jsonl(["".join(map(chr, range(0x4E00, 0x5000)))] * 9), {}, "too small for the corpus's characters"),
        (jsonl([" ".join(make_texts(30))]), {}, "need two training documents"),
        (jsonl([" ".join(filter(str.isalpha, text.split())) for text in make_texts(50)]), {}, "two sentences"),
        (jsonl(["", " "]), {}, "has no text"),
    ],
    ids=["broken", "few-pieces", "many-characters", "one-document", "single-sentences", "blank"],
)
def test_a_corpus_that_cannot_serve_gets_one_message(tmp_path, content, changes, message):
    (tmp_path / "corpus.jsonl").write_bytes(content)
    errors = preprocess(tmp_path / "corpus.jsonl", tmp_path / "run", status=2, **changes).stderr
    assert message in errors.splitlines()[-1] and errors.count("Error") == 1
    assert not (tmp_path / "run" / "data" / "manifest.json").exists()


def test_a_mended_corpus_gets_a_tokenizer_of_its_own(prepared, corpus, tmp_path):
    (tmp_path / "one.jsonl").write_bytes(jsonl([" ".join(make_texts(30, seed=7))]))
    preprocess(tmp_path / "one.jsonl", tmp_path / "run", status=2)
    preprocess(corpus, tmp_path / "run")
    assert manifest_of(tmp_path / "run").fingerprint == manifest_of(prepared("bert")).fingerprint


def test_real_chinese_text(real_data, tmp_path):
    corpus = real_data / "corpus" / "zh" / "wikipedia-00.jsonl.gz"
    maskwright("preprocess", "bert", f"corpus={corpus}", f"output={tmp_path}", "model.size=tiny", "data.passes=1")
    (report,) = json_lines(maskwright("verify", tmp_path, "--json"))
    with gzip.open(corpus) as file:
        assert report["documents"] == len([json.loads(line) for line in file])
    assert report["unknown_tokens"] == 0
    assert report["train"]["cut_off"] < 0.2 * report["train"]["tokens"]  # Far more, if sentences were not found.
    stored = manifest_of(tmp_path).shards[0].examples["train"]
    assert stored.file.size < stored.file.rows[0] * 128
