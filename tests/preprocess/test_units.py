"""The stages run in this process, on a real store."""

import json
import math
import random
import re
import shutil
import string
from collections import Counter

import numpy as np
import pytest

from pipeline.config.load import load_config
from pipeline.errors import InputError
from pipeline.shards.marks import IN_ENTITY, IN_PHRASE, WORD
from pipeline.shards.store import Store
from pipeline.tokenizer.folder import cached_tokenizer, save_tokenizer, tokenizer_digest
from pipeline.tokenizer.pretrained import load_pretrained
from preprocess.corpus.groups import Corpus
from preprocess.job import Job
from preprocess.phrases import check_units, report_units, unit_files, unit_stages
from preprocess.phrases.list_file import read_list
from preprocess.phrases.side_files import UnitPlan
from preprocess.stages.store_stage import TOKENISE
from tests.support import jsonl

BOTH = IN_PHRASE | IN_ENTITY


def configure(folder, *settings):
    places = [f"corpus={folder / 'corpus.jsonl'}", f"output={folder / 'run'}"]
    return load_config("bert", [*places, "objective.masking=entity", "objective.valid_masking=phrase", *settings])


def run_stages(job, order=list):
    """Returns the number of tasks."""
    done = 0
    for stage in (TOKENISE, *unit_stages(job.config)):
        for task in order(stage.plan(job)):
            stage.work(job, task)
            done += 1
    shutil.rmtree(job.run.scratch, ignore_errors=True)
    return done


@pytest.fixture(scope="module")
def small_wordpiece(tmp_path_factory):
    """It lower-cases, strips accents, and loads at once."""
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "new", "the", *letters, *string.punctuation]
    pieces += [*(f"##{letter}" for letter in letters), *"他在北京大学和中国。生一二三上下不小水日月木田長白山"]
    path = tmp_path_factory.mktemp("wordpiece") / "vocab.txt"
    path.write_text("\n".join(pieces))
    return load_pretrained(str(path), lowercase=True)


@pytest.fixture
def mark(tmp_path, tokenizers_by_kind, small_wordpiece):
    def mark(texts=None, entries=None, settings=(), tokenizer=None):
        if texts:
            (tmp_path / "corpus.jsonl").write_bytes(texts if isinstance(texts, bytes) else jsonl(texts))
        if entries:
            (tmp_path / "units.txt").write_text("\n".join(entries))
            settings = [*settings, f"objective.units={tmp_path / 'units.txt'}"]
        config = configure(tmp_path, *settings)
        job = Job(config, Corpus.of(config).groups(config.data.shard_size))
        save_tokenizer(tokenizers_by_kind(tokenizer)[0] if tokenizer else small_wordpiece, job.run.tokenizer)
        run_stages(job)
        return job

    return mark


def squeezed(texts):
    return ["".join(text.lower().split()) for text in texts]


def marked(job, bit):
    """The text of each document's units, without case or spaces."""
    tokenizer = cached_tokenizer(job.run.tokenizer, tokenizer_digest(job.run.tokenizer))
    units = {}
    for task, file in zip(UnitPlan.of(job).tasks, unit_files(job), strict=True):
        store = Store.open(job.run.shards, task.shard.file, task.shard.marks)
        ((marks,),) = (batch.values() for batch in file.read(job.run.shards))
        assert np.array_equal(marks.offsets, store.marks.offsets)
        assert np.array_equal(marks.values & (store.marks.values | 255 - BOTH), store.marks.values)
        for row in range(len(store)):
            edges = np.flatnonzero(np.diff(marks[row] & bit, prepend=0, append=0)).reshape(-1, 2)
            assert all(start and marks[row][start - 1] & WORD for start, _ in edges)
            texts = [tokenizer.decode(store.tokens[row][start - 1 : end].tolist()) for start, end in edges]
            units[store.document_id(row)] = squeezed(texts)
    return units


def test_a_list_may_be_saved_in_the_usual_ways(tmp_path):
    text = '\ufeffNew York\tentity\r\n\r\n noun phrase \t\r\n\t\n"Washington, D.C."\tEntity \t\n北京\tphrase'
    (tmp_path / "list").write_bytes(text.encode())
    expected = [("New York", IN_ENTITY), ("noun phrase", BOTH), ("Washington, D.C.", IN_ENTITY), ("北京", IN_PHRASE)]
    assert list(read_list(tmp_path / "list")) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read: there is no such file"),
        (b"\n \n", "is empty"),
        (b"a b\n\nNew York\tplace\n", "line 3: 'place' follows the tab"),
        (b"a b\tentity\t12\n", "line 1: 'entity\\t12' follows the tab"),
        (b"a b\n\tentity\n", "line 2: nothing stands before the tab"),
        (b"a b\nNew York,entity\n", "line 2: `entity` must follow a tab"),
        ("a b\nSão Paulo\n".encode("latin-1"), "line 2: byte 0xe3 is not UTF-8"),
        ("a b\n".encode("utf-16-le"), "is binary"),
    ],
)
def test_a_bad_list_is_refused_with_its_place(tmp_path, content, message):
    if content is not None:
        (tmp_path / "units.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"units.txt.*{re.escape(message)}"):
        check_units(configure(tmp_path, f"objective.units={tmp_path / 'units.txt'}"))


@pytest.mark.parametrize("tokenizer", ["bpe", "bpe-lowercase", None, "openai-community/gpt2"])
def test_a_list_is_matched_whatever_the_tokenizer(mark, tokenizer, capsys):
    cases = {
        "New York City is in (New York).\n\nNew  York's big.": ["New York City", "New York", "New York"],
        "A New Yorker can renew York. It is New\nYork is old.": [],
        "The Who, and the who.": ["The Who"],
        "in small letters, the who": ["the who"],
        "Ice cream is a part of AT&T.": ["Ice cream", "AT&T"],
        "他在北京大学和中国北京。大学生": ["北京大学", "中国北京"],
    }
    entries = ["New York", "New York City", "York City is", "The Who", "ice cream", "Ice cream", "apart", "AT&T"]
    job = mark(list(cases), [*entries, "北京 大学", "中国北京", "京大", "北京。大学生"], tokenizer=tokenizer)
    expected = {f"doc-{number}": squeezed(units) for number, units in enumerate(cases.values())}
    assert marked(job, IN_ENTITY) == marked(job, IN_PHRASE) == expected
    report_units(job)
    assert re.search("Found 8 of the 11 entries .* 9 phrase mentions and 9 entity mentions", capsys.readouterr().err)


def test_each_kind_is_matched_leftmost_longest(mark):
    draw = random.Random(0)
    vocabulary = ["red", "fox", "jumpiest", "over", "a"]
    entries = {
        tuple(draw.choices(vocabulary, k=draw.randint(2, 5))): draw.choice(["", "entity", "phrase"]) for _ in range(40)
    }
    documents = [[draw.choices(vocabulary, k=draw.randint(1, 12)) for _ in range(3)] for _ in range(30)]
    texts = [" ".join(" ".join(words) + "!" for words in document) for document in documents]
    job = mark(texts, [f"{' '.join(words)}\t{kind}" for words, kind in entries.items()], ["data.shard_size=2KB"])

    def scan(words, kind):
        while words:
            sizes = [size for size in range(len(words) + 1) if entries.get(tuple(words[:size])) in ("", kind)]
            if sizes:
                yield "".join(words[: sizes[-1]])
            words = words[max(sizes, default=1) :]

    for kind, bit in (("entity", IN_ENTITY), ("phrase", IN_PHRASE)):
        expected = [[unit for words in document for unit in scan(words, kind)] for document in documents]
        assert marked(job, bit) == {f"doc-{number}": units for number, units in enumerate(expected)}


def test_unknown_tokens_never_match_and_a_list_without_matches_is_refused(mark):
    texts = ["The big 😀 is in São Paulo."]
    with pytest.raises(InputError, match=r"No entry of objective\.units=.* occurs"):
        report_units(mark(texts, ["big 🎉", "big 😀", "big is", "\u200b"]))
    assert marked(mark(entries=["big 🎉", "São Paulo"]), IN_ENTITY) == {"doc-0": ["saopaulo"]}


def test_supplied_spans_stop_the_mining_and_a_list_adds_to_them(mark, capsys):
    record = json.dumps({"id": "a", "text": "Ada Lovelace met Charles Babbage.", "spans": [[0, 12]]}).encode()
    job = mark(record, settings=["corpus.entities_field=spans"])
    assert unit_stages(job.config) == [] and not unit_files(job)
    report_units(job)
    assert capsys.readouterr().err.startswith("No phrase is marked")
    job = mark(entries=["Charles Babbage"], settings=["corpus.entities_field=spans"])
    assert marked(job, IN_ENTITY) == {"a": ["adalovelace", "charlesbabbage"]}


def test_other_maskings_need_no_stage():
    assert unit_stages(load_config("bert")) == []


def test_names_are_mined_under_a_lower_casing_tokenizer(mark):
    cases = {
        "The Bank of England is in London.": ["Bank of England"],
        "In Paris I met Jean-Paul Sartre and J. S. Bach.": ["Jean-Paul Sartre", "J. S. Bach"],
        'New York lies far from Rome, Italy. He said: "The Romans left."': ["New York"],
        "We saw Rome\nParis was next, with Ludwig van der Rohe": ["Ludwig van der Rohe"],
        "See One Two Three Four Five Six Seven Eight Nine": [],
    }
    job = mark([*cases, *["A new day in the sun, in New York."] * 5])
    units = marked(job, IN_ENTITY)
    assert [units[f"doc-{number}"] for number in range(len(cases))] == list(map(squeezed, cases.values()))


def planted(count, vocabulary, units, seed=0):
    """Sentences of random words, among which the units keep together."""
    draw = random.Random(seed)
    choices = [*([word] for word in vocabulary), *units]
    return [[word for unit in draw.choices(choices, k=draw.randint(1, 9)) for word in unit] for _ in range(count)]


def test_phrases_are_the_tight_frequent_runs(mark, capsys):
    vocabulary = [consonant + vowel + "t" for consonant in "bcdfg" for vowel in "aeiou"]
    units = [["ice", "cream"], ["in", "spite", "of"], list("wxyz"), ["salt", ",", "pepper"], ["route", "66"]]
    sentences = [*planted(400, vocabulary, units), *[["too", "rare"]] * 4]
    job = mark([" ".join(words).capitalize() for words in sentences], settings=["data.shard_size=8KB"])
    runs = (words[i : i + n] for words in sentences for n in range(1, 5) for i in range(len(words) - n + 1))
    counts = Counter(tuple(run) for run in runs if "".join(run).isalpha())
    total = sum(map(len, sentences)) + 1

    def is_phrase(run):
        if counts[run] < 5:
            return False
        apart = max(counts[run[:cut]] * counts[run[cut:]] for cut in range(1, len(run)))
        return math.log(counts[run] * total / apart) / math.log(total / counts[run]) >= 0.45

    def scan(words):
        while words:
            size = max((n for n in range(2, len(words) + 1) if is_phrase(tuple(words[:n]))), default=1)
            if size > 1:
                yield "".join(words[:size])
            words = words[size:]

    found = marked(job, IN_PHRASE)
    assert found == {f"doc-{number}": list(scan(words)) for number, words in enumerate(sentences)}
    assert {unit for units in found.values() for unit in units} == {"icecream", "inspiteof", "wxyz"}
    report_units(job)
    assert f"{sum(map(len, found.values()))} phrase mentions and 0 entity mentions" in capsys.readouterr().err


def test_entities_without_case_are_tight_collocations(mark):
    sentences = planted(200, "一二三上下不中大小水日月木田", [list("北京"), list("長白山")])
    job = mark(["".join(words) + "。" for words in sentences], settings=["data.segmenter=characters"])
    assert {unit for units in marked(job, IN_ENTITY).values() for unit in units} == {"北京", "長白山"}


def test_held_out_text_is_marked_but_not_mined(mark, tmp_path):
    (tmp_path / "valid.jsonl").write_bytes(jsonl(["Hot dog, ice cream."] * 9, "valid"))
    job = mark(["Ice cream."] * 5, settings=[f"data.valid={tmp_path / 'valid.jsonl'}"])
    assert marked(job, IN_PHRASE)["valid-0"] == ["icecream"]


@pytest.mark.parametrize("entries", [None, ["ice cream"]])
def test_a_rerun_skips_what_is_done_and_rebuilds_what_is_lost(mark, entries):
    texts = [" ".join(words) for words in planted(80, "abcdefghij", [["ice", "cream"]])]
    job = mark(texts, entries, ["data.shard_size=1024"])
    files = list(unit_files(job))
    assert len(files) > 1 and run_stages(job) == 0
    (job.run.shards / files[0].path).unlink()
    assert run_stages(job, reversed) and list(unit_files(job)) == files
    assert all(file.is_present(job.run.shards) for file in files)


@pytest.mark.parametrize("text", ["A", "...", "A B"])
def test_the_smallest_corpora_are_mined(mark, text):
    assert marked(mark([text]), IN_PHRASE) == {"doc-0": []}
