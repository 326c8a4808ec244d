"""No text that is held out for validation is also trained on."""

import hashlib
import json
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest

from launch.commands.verify import verify_run
from pipeline.config.load import open_run
from pipeline.errors import InputError
from pipeline.shards.manifest import Manifest
from preprocess.corpus.groups import Corpus
from tests.support import jsonl, make_texts, prepare_here

TEXTS = list(dict.fromkeys(make_texts(130)))
WORDS = {"tokenizer__algorithm": "words", "tokenizer__sample_size": "null"}  # The quickest tokenizer to make.
OWN_CORPUS = WORDS | {"data__valid_fraction": None}


def written(path, texts):
    path.write_bytes(jsonl(texts, path.stem))
    return path


def sides(root):
    """The manifest, and the ids of the training and of the validation documents."""
    _, run = open_run(root)
    manifest, ids = Manifest.of(run), {"train": set(), "valid": set()}
    for shard in manifest.shards:
        store = shard.open(run.shards)
        for split, rows in store.split(shard.held_out_below).items():
            ids[split] |= set(map(store.document_id, rows))
    return manifest, ids["train"], ids["valid"]


@pytest.mark.parametrize("dedup", ["off", "exact"])
def test_copies_of_a_validation_corpus_leave_training(tmp_path, capsys, dedup):
    corpus = written(tmp_path / "train.jsonl", [*TEXTS[:120], TEXTS[3], TEXTS[0], f" {TEXTS[121]} \n"])
    valid = written(tmp_path / "valid.jsonl", [TEXTS[3], f" {TEXTS[119]}\n", *TEXTS[120:]])
    settings = OWN_CORPUS | {"data__valid": valid, "curate__dedup": dedup}
    root = prepare_here("gpt2", corpus=corpus, output=tmp_path / "run", **settings)
    manifest, train, held_out = sides(root)
    gone = {3, 119, 120, 122} | ({121} if dedup == "exact" else set())
    assert train == {f"train-{row}" for row in range(123) if row not in gone} and len(held_out) == len(TEXTS) - 118
    assert manifest.dropped == ({"in_validation": 4} if dedup == "off" else {"in_validation": 2, "duplicate": 3})
    assert verify_run(root)["problems"] == []
    assert f"Left out of training: {manifest.dropped['in_validation']} documents" in capsys.readouterr().err
    shown = map(json.loads, (root / "logs/dropped-documents.jsonl").read_text().splitlines())
    assert Counter(entry["reason"] for entry in shown) == manifest.dropped


def test_a_corpus_that_is_all_in_validation_is_refused(tmp_path):
    corpus, valid = (written(tmp_path / name, TEXTS[:20]) for name in ("train.jsonl", "copy.jsonl"))
    with pytest.raises(InputError, match="all 20 training documents is also in the validation corpus"):
        prepare_here("gpt2", corpus=corpus, data__valid=valid, output=tmp_path / "run", **OWN_CORPUS)


def test_runs_that_share_shards_each_drop_their_own_and_rebuild_them(tmp_path):
    shared = OWN_CORPUS | {"corpus": written(tmp_path / "train.jsonl", TEXTS), "data__dir": tmp_path / "data"}
    everything = {f"train-{row}" for row in range(len(TEXTS))}

    def prepare(row):
        valid = written(tmp_path / f"valid-{row}.jsonl", [TEXTS[row]])
        return sides(prepare_here("gpt2", output=tmp_path / str(row), data__valid=valid, **shared))

    (first, without_5, _), (_, without_99, _) = prepare(5), prepare(99)
    assert (everything - without_5, everything - without_99) == ({"train-5"}, {"train-99"})
    plain, train, valid = sides(prepare_here("gpt2", output=tmp_path / "plain", **shared))
    assert train | valid == everything and plain.shards[0].store == first.shards[0].store
    (tmp_path / "data" / first.shards[0].removed.path).unlink()
    prepare(5)
    assert verify_run(tmp_path / "5")["fingerprint"] == first.fingerprint


def test_the_document_that_a_small_source_must_hold_out_leaves_the_others(tmp_path):
    by_hash = sorted(TEXTS, key=lambda text: int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little"))
    corpus = f"[{written(tmp_path / 'large.jsonl', by_hash)}, {written(tmp_path / 'small.jsonl', by_hash[-10:])}]"
    root = prepare_here("gpt2", corpus=corpus, output=tmp_path / "run", **WORDS)
    manifest, train, valid = sides(root)
    assert "small-0" in valid and f"large-{len(TEXTS) - 10}" not in train | valid
    assert manifest.dropped == {"in_validation": 1} and verify_run(root)["problems"] == []


@pytest.mark.parametrize(
    ("corpus", "valid"),
    [("[{fixed}, {raw}]", None), ("[{other}, {raw}]", "{fixed}"), ("[{other}, {fixed}]", "{raw}")],
)
def test_a_copy_is_found_though_only_one_source_repairs_it(tmp_path, corpus, valid):
    garbled = [f"CafÃ© {text}" for text in TEXTS[:60]]
    sources = {
        "fixed": f"{{path: {written(tmp_path / 'fixed.jsonl', garbled)}, curate: {{repair_unicode: true}}}}",
        "raw": written(tmp_path / "raw.jsonl", garbled),
        "other": written(tmp_path / "other.jsonl", TEXTS[60:]),
    }
    settings = OWN_CORPUS | {"data__valid": valid.format(**sources)} if valid else WORDS
    root = prepare_here("gpt2", corpus=corpus.format(**sources), output=tmp_path / "run", **settings)
    manifest, *ids = sides(root)
    train, held_out = ({name.partition("-")[2] for name in side if "other" not in name} for side in ids)
    assert held_out and train == set(map(str, range(60))) - held_out
    assert manifest.dropped["in_validation"]


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["word2vec", "glove"])
def test_validation_files_within_a_source_take_the_place_of_the_fraction(recipe, tmp_path):
    (folder := tmp_path / "set").mkdir()
    written(folder / "a.jsonl", TEXTS[:100])
    written(folder / "b.jsonl", TEXTS[99:])
    divide = Corpus.groups

    def groups(corpus, size):
        return [replace(group, held_out=group.pieces[0].file.name == "b.jsonl") for group in divide(corpus, size)]

    with mock.patch.object(Corpus, "groups", groups):
        root = prepare_here(recipe, corpus=folder, output=tmp_path / "run")
    _, train, valid = sides(root)
    assert train == {f"a-{row}" for row in range(99)} and len(valid) == len(TEXTS) - 99
    assert verify_run(root)["problems"] == []
