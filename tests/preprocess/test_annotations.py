"""What a record says about its text must reach the marks, with every tokenizer."""

import json
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies

from pipeline.config.load import load_config
from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.shards.marks import IN_ENTITY, IN_PHRASE, PARAGRAPH, RESPONSE, SENTENCE, TURN, WORD
from pipeline.tokenizer.folder import save_tokenizer
from preprocess.corpus import probe
from preprocess.corpus.detect import detect_form
from preprocess.corpus.documents import read_documents
from preprocess.corpus.folders import list_files
from preprocess.corpus.groups import Corpus
from preprocess.job import Job
from preprocess.readers.cursor import Piece
from preprocess.stages.store_stage import TOKENISE
from preprocess.stages.stored import StoredGroup, marker_paths
from preprocess.tokenize.chinese import ChineseSegmenter
from preprocess.tokenize.encode import DocumentEncoder
from tests.support import tokens_and_marks
from tests.tokenizer_zoo import awkward_text, split_tokens

FIELDS = {f"{kind}_field": kind for kind in ("words", "entities", "phrases", "turns")}
JIEBA = ChineseSegmenter()
warm_encoder = cache(DocumentEncoder)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path, records, fields=FIELDS):
    (file,) = list_files([Source(path=str(write(path / "a.jsonl", records)), **fields)], "corpus")
    return list(read_documents(Piece(file), detect_form(file)))


def encode(tokenizer, path, record):
    """After another document, so that no offset starts at 0."""
    documents = read(path, [{"text": "Plain é."}, record])
    tokens, marks = tokens_and_marks(
        warm_encoder(tokenizer, JIEBA),
        [document.text for document in documents],
        [document.annotations for document in documents],
    )
    assert not (marks[0] & (IN_ENTITY | IN_PHRASE | TURN | RESPONSE)).any()
    return tokens[1], marks[1]


def units(tokenizer, tokens, marks, inside):
    starts = marks & inside == 0
    is_unit = np.diff(np.flatnonzero(starts), append=len(marks)) > 1
    return [text for text, kept in zip(split_tokens(tokenizer, tokens, starts), is_unit, strict=True) if kept]


@pytest.fixture(params=["bpe", "byte_bpe", "google-bert/bert-base-chinese"])
def tokenizer(request, tokenizers_by_kind):
    return tokenizers_by_kind(request.param)[0]


def test_supplied_words_replace_the_segmenters(tokenizer, tmp_path):
    record = {"text": "北京大学 很好。\u3000go! on-line", "words": ["北", "京大", "学很", " ", "好。", "go! on-line"]}
    tokens, marks = encode(tokenizer, tmp_path, record)
    assert split_tokens(tokenizer, tokens, marks & WORD) == ["北", "京大", "学很", "好。", "go!on-line"]
    assert split_tokens(tokenizer, tokens, marks & SENTENCE) == ["北京大学很好。", "go!on-line"]


def test_spans_stay_apart_and_the_longest_wins(tokenizer, tmp_path):
    text = "我们在北京大学学习中文， new  york is it"
    entities = [[5, 8], {"start": 3, "end": 7, "label": "ORG"}, [7, 9, "X"], [12, 23], [3, 7]]
    tokens, marks = encode(tokenizer, tmp_path, {"text": text, "entities": entities, "phrases": [[1, 5]]})
    assert units(tokenizer, tokens, marks, IN_ENTITY) == ["北京大学", "学习", "newyork"]
    assert units(tokenizer, tokens, marks, IN_PHRASE) == ["们在北京"]
    assert split_tokens(tokenizer, tokens, marks & WORD)[:5] == ["我", "们", "在", "北京", "大学"]


@pytest.mark.parametrize(
    ("turns", "responses"),
    [
        (["你好\r\n吗", " ", "who", "it is\n"], [False, False, True]),
        ([{"speaker": s, "text": t} for s, t in ((7, "你好\n吗"), (0, "who"), (2, "it is"))], [False, True, True]),
        (
            [{"role": r, "content": c} for r, c in (("system", "你好\n吗"), ("a", None), ("b", "who"), ("a", "it is"))],
            [False, False, True],
        ),
    ],
)
def test_turns(tokenizer, tmp_path, turns, responses):
    tokens, marks = encode(tokenizer, tmp_path, {"turns": turns})
    assert split_tokens(tokenizer, tokens, marks & TURN) == ["你好吗", "who", "itis"]
    for mark in (PARAGRAPH, SENTENCE):
        assert split_tokens(tokenizer, tokens, marks & mark) == ["你好", "吗", "who", "itis"]
    assert (marks[marks & TURN != 0] & RESPONSE != 0).tolist() == responses
    assert np.count_nonzero(marks & RESPONSE) == sum(responses)


def test_spans_of_a_dialogue_count_in_its_turns_as_given(tokenizer, tmp_path):
    record = {"turns": [" 你好\r\n", "", "在北京吗"], "entities": [[8, 10]]}
    assert read(tmp_path, [record])[0].text.decode() == " 你好\r\n\n在北京吗"
    assert units(tokenizer, *encode(tokenizer, tmp_path, record), IN_ENTITY) == ["北京"]


@pytest.mark.parametrize("kind", ["byte_bpe", "google-bert/bert-base-chinese"])
@given(turns=strategies.lists(awkward_text, max_size=3), cuts=strategies.sets(strategies.integers(0, 40), max_size=6))
def test_marks_are_well_formed_on_any_text(tokenizers_by_kind, kind, tmp_path, turns, cuts):
    text = "\n".join(turns)
    spans = list(pairwise(sorted(cut for cut in cuts if cut <= len(text))))
    record = {"turns": turns, "words": text.split(), "entities": spans, "phrases": spans[::2]}
    _, marks = encode(tokenizers_by_kind(kind)[0], tmp_path, record)
    assert (marks[:1] & (TURN | IN_ENTITY | IN_PHRASE) == TURN).all()
    for mark, implied in ((RESPONSE, TURN), (TURN, PARAGRAPH), (PARAGRAPH, SENTENCE), (SENTENCE, WORD)):
        assert (marks[marks & mark != 0] & implied).all()
    for inside in (IN_ENTITY, IN_PHRASE):
        is_inside = marks & inside != 0
        assert (marks[1:][is_inside[:-1] & ~is_inside[1:]] & WORD).all()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"words": "a b"}, '`words` is "a b", not a list'),
        ({"words": ["a", 1]}, "`words` holds 1"),
        ({"words": ["a", "c"]}, '`words` has "c" where the text has "b"'),
        ({"words": ["a"]}, '`words` has nothing more where the text has "b"'),
        ({"entities": [0, 1]}, "`entities` holds 0. Write a span"),
        ({"entities": [[0, 1.5]]}, "whole numbers"),
        ({"entities": [{"start": 0}]}, "Write a span"),
        ({"phrases": [[0, 4]]}, "no span of a text of 3 characters"),
        ({"phrases": [[1, 1]]}, "no span"),
        ({"phrases": [[-1, 1]]}, "no span"),
        ({"turns": ["a", {"words": "b"}]}, "turn 2 of `turns`"),
        ({"turns": [{"role": "x", "text": "a"}, "b"]}, "turn 2 of `turns` has no `speaker`"),
        ({"turns": ["x", "y"], "entities": [[0, 1]]}, "which differ"),
        ({"text": None, "turns": None}, "`text` is null"),
    ],
)
def test_malformed_annotations_are_refused_with_their_place(tmp_path, record, message):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{message}"):
        read(tmp_path, [{"text": "fine", "words": None}, {"text": "a b"} | record])


def test_fields_count_only_when_named(tmp_path):
    assert read(tmp_path, [{"text": "a", "words": 1, "turns": ["b"]}], {})[0][1:3] == (b"a", None)
    with pytest.raises(InputError, match=r"no field `text`.*set corpus\.turns_field=messages"):
        read(tmp_path, [{"id": 1, "messages": ["a"]}], {})


@pytest.mark.parametrize("key", FIELDS)
def test_a_field_without_effect_is_refused_or_reported(tmp_path, monkeypatch, capsys, key):
    def check(name, field):
        Corpus.of(load_config("bert", [f"corpus={name}", f"output={tmp_path}/run", f"corpus.{key}={field}"])).probe()

    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(InputError, match=f"`{key}` has no effect.*no JSON, Parquet or Arrow file"):
        check(tmp_path / "a.txt", "late")
    late = {"words_field": ["a"], "turns_field": ["a"]}.get(key, [])
    path = write(tmp_path / "a.jsonl", [{"text": "a"}] * 5 + [{"text": "a", "late": late}])
    check(path, "late")
    with pytest.raises(InputError, match="no record has `typo`"):
        check(path, "typo")
    monkeypatch.setattr(probe, "_RECORDS_TO_PROBE", 3)
    check(path, "late")
    assert "None of the 3 records" in capsys.readouterr().err


def test_shards_count_dialogues_and_supplied_units(tokenizers_by_kind, tmp_path):
    path = write(
        tmp_path / "a.jsonl", [{"turns": ["a", "b"]}, {"turns": []}, {"text": "北京大学", "entities": [[0, 3]]}]
    )
    keys = ["corpus.turns_field=turns", "corpus.entities_field=entities"]
    config = load_config("bert", [f"corpus={path}", f"output={tmp_path}/run", *keys])
    job = Job(config, Corpus.of(config).groups(10**6))
    save_tokenizer(tokenizers_by_kind("byte_bpe")[0], job.run.tokenizer)
    TOKENISE.work(job, job.groups[0])
    stored = StoredGroup.load(marker_paths(job, job.groups)[0])
    assert (stored.shards[0].dialogues, stored.shards[0].supplied_units, stored.dropped) == (1, 2, {"empty": 1})
    assert list(stored.forms) == ["JSONL, text in `text`, entities in `entities`, turns in `turns` (UTF-8)"]
