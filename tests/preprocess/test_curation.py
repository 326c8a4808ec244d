"""Repair, the filters, and the removal of copies and of evaluation text."""

import json
import random
import re
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, strategies

from pipeline.config.load import load_config, open_run
from pipeline.errors import InputError
from pipeline.shards.dataset import TRAIN, VALID
from pipeline.shards.manifest import Manifest
from preprocess.beam.shuffle import Partition, Shuffle, as_records
from preprocess.curation import blocks, dedup, minhash
from preprocess.curation.curator import Curator
from preprocess.curation.words import read_words, runs_of
from tests.support import jsonl, make_texts, prepare_here

PLAIN = "The ferry leaves the harbour at seven, and the passengers watch the town grow small behind them."


def write(path, documents):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"id": name, "text": text}) + "\n" for name, text in documents.items()))
    return path


def kept_ids(root):
    _, run = open_run(root)
    stores = [shard.open(run.shards) for shard in Manifest.of(run).shards]
    return {store.document_id(row) for store in stores for row in np.flatnonzero(store.kept)}


def jaccard(first, second):
    words = [re.findall(r"\w+", text.lower()) for text in (first, second)]
    a, b = ({tuple(text[i : i + 5]) for i in range(len(text) - 4)} for text in words)
    return len(a & b) / len(a | b)


def edited(text, share, draw):
    return " ".join(
        f"x{draw.random()}"[:8].replace(".", "") if draw.random() < share else word for word in text.split(" ")
    )


@given(strategies.lists(strategies.sampled_from(["Ab", "ab", "é1", "Éé", " ", "\n", ",", "—", "中文 "]), max_size=30))
def test_words_and_their_runs_are_equal_exactly_where_the_texts_are(parts):
    text = "".join(parts)
    expected = re.findall(r"中文|[abé1]+", text.lower())
    words, counts = read_words(text.encode())
    pairs = list(pairwise(expected))
    for ours, theirs in ((words.tolist(), expected), (runs_of(words, 2).tolist(), pairs)):
        assert list(map(ours.index, ours)) == list(map(theirs.index, theirs))
    assert counts.sum() == len(text) and counts[1] == text.count(",") + text.count("—")


def test_signatures_estimate_the_jaccard_similarity():
    draw = random.Random(0)
    texts = [" ".join(f"w{draw.randrange(9999)}" for _ in range(300)) for _ in range(200)]
    others = [edited(text, draw.uniform(0, 0.2), draw) for text in texts]
    signed = (minhash.signatures_of([text.encode() for text in side]) for side in (texts, others))
    errors = minhash.similarity(*signed) - list(map(jaccard, texts, others))
    assert abs(errors.mean()) < 0.006 and errors.std() < 0.035  # The standard error is at most 1 / 32.


def test_a_shuffle_hands_each_record_to_one_partition(tmp_path):
    keys = np.append(np.random.default_rng(0).integers(2**64, size=999, dtype=np.uint64), np.uint64([0, 2**64 - 1]))
    shuffle = Shuffle(tmp_path)
    for name, part in enumerate(np.split(np.arange(len(keys)), [0, 400])):
        shuffle.add(str(name), as_records(key=keys[part], pair=np.column_stack([part, -part])))
    found = np.concatenate([part for index in range(7) for part in shuffle.read(Partition(index, 7).keys)])
    assert sorted(found["pair"][:, 0]) == list(range(shuffle.count())) and shuffle.count() == len(keys)
    assert (keys[found["pair"][:, 0]] == found["key"]).all()


def test_each_filter_drops_its_own_and_is_counted(tmp_path):
    draw = random.Random(0)
    good = {
        f"good-{i}": " ".join(draw.sample(PLAIN.split(), 17)) + f" {PLAIN} " + text[:20]
        for i, text in enumerate(make_texts(60))
    }
    question = "Which of the seven bridges over the river was the first one to be built from iron?"
    bad = {
        "too_short": "Too little.",
        "too_long": PLAIN * 11,
        "repetition": "Buy the best shoes in town now. " * 9,
        "symbols": "The table is ### |-- *** {} [] <> ;; :: == ++ ~~ and so on",
        "language": "Die Fähre verlässt den Hafen um sieben Uhr, und die Reisenden sehen die Stadt kleiner werden.",
        "overlap": f"{PLAIN} Quiz: {question.upper()[6:-9]}, they asked.",
    }
    near_miss = {"twelve-words": f"{PLAIN} {' '.join(question.split()[:12])} nobody knew."}
    garbled = {"garbled": f"{PLAIN} The cafÃ© is shut\x07, and so is the cafe\u0301."}
    corpus, exam = write(tmp_path / "text.jsonl", good | bad | near_miss | garbled), tmp_path / "exam.jsonl"
    exam.write_text(json.dumps({"question": question}) + "\n" + json.dumps({"question": "The ferry leaves"}))
    limits = {"min_chars": 20, "max_chars": 1000, "max_repetition": 0.5, "max_symbols": 0.3, "languages": "en,fr"}
    limits |= {"repair_unicode": True, "exclude": exam, "exclude__field": "question"}
    curate = {f"curate__{key}": value for key, value in limits.items()}
    root = prepare_here("gpt2", corpus=corpus, output=tmp_path / "run", tokenizer__vocab_size=320, **curate)
    _, run = open_run(root)
    manifest = Manifest.of(run)
    assert manifest.dropped == dict.fromkeys(bad, 1) and kept_ids(root) == {*good, *near_miss, *garbled}
    store = manifest.shards[-1].open(run.shards)
    assert manifest.repaired == 1
    assert (
        manifest.load_tokenizer(run)
        .decode(store.tokens[len(store) - 1].tolist())
        .endswith("café is shut, and so is the café.")
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["curate.languages=[en, english]"], "has `english`. Choose from"),
        (["curate.min_chars=9", "curate.max_chars=8"], "no document would be left"),
        (["curate.near_threshold=0.9"], "no effect without curate.dedup=near"),
        (["curate.exclude_words=8"], "no effect without curate.exclude"),
        (["curate.exclude=/missing/*.jsonl"], "curate.exclude: no files"),
    ],
)
def test_a_mistake_in_curation_is_found_before_any_work(settings, message):
    with pytest.raises(InputError, match=message):
        Curator(load_config("bert", settings).curate).check()


@pytest.fixture
def planted(tmp_path):
    """Originals come first by file name and place, and their copies lie in other files, large and small."""
    draw = random.Random(1)
    texts = [" ".join(make_texts(6, seed=seed)).replace("\n", " ") for seed in range(50)]
    write(tmp_path / "texts/a.jsonl", {f"original-{i}": text for i, text in enumerate(texts)} | {"exact-own": texts[9]})
    write(tmp_path / "texts/b.jsonl", {f"near-{i}": f"{texts[i].upper()} Share this." for i in range(0, 50, 5)})
    write(tmp_path / "texts/c.jsonl", {f"far-{i}": edited(texts[i], 0.08, draw) for i in range(20)})
    for i in range(12):
        write(tmp_path / f"texts/d-{i}.jsonl", {f"exact-{i}": texts[i % 4], f"symbols-{i}": "?!" * (i + 1)})
    return tmp_path / "texts"


@pytest.mark.parametrize(("kind", "shard_size"), [("exact", "20KB"), ("near", "6KB"), ("near", "1MB")])
def test_the_first_copy_stays_however_the_work_is_divided(planted, tmp_path, monkeypatch, kind, shard_size):
    monkeypatch.setattr(blocks, "_MOST_SHARDS", 3)
    monkeypatch.setattr(dedup, "_KEYS_IN_A_PARTITION", 700)
    monkeypatch.setattr(dedup, "_SIGNATURES_IN_A_FILE", 5)
    root = prepare_here("gpt", corpus=planted, output=tmp_path / "run", curate__dedup=kind, data__shard_size=shard_size)
    everything = {json.loads(line)["id"] for path in planted.iterdir() for line in path.read_text().splitlines()}
    gone = ("exact", "near") if kind == "near" else ("exact",)
    assert kept_ids(root) == {name for name in everything if not name.startswith(gone)}
    manifest = Manifest.of(open_run(root)[1])
    assert manifest.dropped == {"duplicate": 13} | ({"near_duplicate": 10} if kind == "near" else {})
    used = manifest.totals(TRAIN) + manifest.totals(VALID)
    assert (used["documents"], used["tokens"]) == (manifest.documents, manifest.tokens)
    assert manifest.documents + sum(manifest.dropped.values()) == len(everything)
    assert not (root / ".scratch").exists()


def test_validation_text_outranks_its_copies_in_the_corpus(planted, tmp_path):
    first = json.loads((planted / "a.jsonl").read_text().partition("\n")[0])["text"]
    valid = write(tmp_path / "z.jsonl", {"held-out": first})
    changes = {"data__valid": valid, "data__valid_fraction": None, "curate__dedup": "near"}
    kept = kept_ids(prepare_here("gpt", corpus=planted, output=tmp_path / "run", **changes))
    assert "held-out" in kept and not {"original-0", "near-0", "exact-0"} & kept


def test_shards_that_were_held_out_do_not_escape_the_evaluation_sets_in_another_run(planted, tmp_path):
    shared = {"data__dir": tmp_path / "data", "curate__exclude": planted / "b.jsonl"}
    held_out = {"data__valid": planted / "b.jsonl", "data__valid_fraction": None}
    assert "near-5" in kept_ids(
        prepare_here("gpt", corpus=planted / "a.jsonl", output=tmp_path / "1", **held_out, **shared)
    )
    both = f"[{planted}/a.jsonl, {planted}/b.jsonl]"
    assert "near-5" not in kept_ids(prepare_here("gpt", corpus=both, output=tmp_path / "2", **shared))


def test_a_run_inside_its_corpus_does_not_read_its_own_side_files(planted):
    arguments = {"corpus": planted, "output": planted / "run", "curate__dedup": "exact"}
    kept = kept_ids(prepare_here("gpt", **arguments))
    (planted / "run/data/manifest.json").unlink()
    assert kept_ids(prepare_here("gpt", **arguments)) == kept


def test_a_stopped_deduplication_redoes_only_its_unfinished_tasks(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_SHARDS", 2)
    arguments = {"corpus": planted, "output": tmp_path / "run", "curate__dedup": "near"}
    with mock.patch.object(minhash, "similarity", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        prepare_here("gpt", **arguments)
    (tmp_path / f"run/data/store/.{'a' * 32}-0000.arrow.0123abcd.tmp").touch()
    fanned_out = next((tmp_path / "run/data/store").rglob("*.arrow"))
    fanned_out.with_name(f".{fanned_out.name}.0123abcd.tmp").touch()
    with mock.patch.object(Shuffle, "add", side_effect=AssertionError):
        assert "near-5" not in kept_ids(prepare_here("gpt", **arguments))
    assert not list((tmp_path / "run").rglob("*.tmp"))


def test_a_corpus_that_curation_empties_says_why(tmp_path):
    (tmp_path / "text.jsonl").write_bytes(jsonl(make_texts(9)))
    changes = {
        "tokenizer__pretrained": "openai-community/gpt2",
        "tokenizer__vocab_size": None,
        "curate__min_chars": 9999,
    }
    with pytest.raises(InputError, match="dropped: 9 too_short"):
        prepare_here("gpt", corpus=tmp_path / "text.jsonl", output=tmp_path / "run", **changes)
