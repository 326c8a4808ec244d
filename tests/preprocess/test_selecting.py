"""Records kept by `corpus.where`, and sources with filters of their own."""

import csv
import json
import random
import sqlite3
from datetime import date
from decimal import Decimal
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from launch.commands import evaluate
from launch.commands.embed import embed_corpus
from pipeline.config.curation import CurateConfig
from pipeline.config.filters import Filters
from pipeline.config.load import load_config, open_run
from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.shards.manifest import Manifest
from preprocess.corpus.documents import read_whole_file
from preprocess.corpus.folders import list_files
from preprocess.corpus.groups import Corpus
from preprocess.corpus.probe import probe_source
from preprocess.corpus.selection import Selection
from preprocess.stages.corpus_sample import draw_samples
from tests.support import jsonl, make_texts, prepare_here
from training.export.folder import without_paths

CHOICES = {
    "score": [None, 0.5, 0.9, 2.7, 3.0, 10.0],
    "year": [None, -1, 9, 10, 2**60 + 1],
    "language": [None, "en", "de", "it's", "nan"],
    "spam": [None, True, False],
    "meta.rank": [None, 1, 2],
}


def make_records(count):
    draw = random.Random(0)
    return [
        {"id": f"r{index}", "text": text} | {name: draw.choice(values) for name, values in CHOICES.items()}
        for index, text in enumerate(make_texts(count))
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The same records in SQLite, and in a file of each format."""
    folder, flat = tmp_path_factory.mktemp("where"), make_records(40)
    database = sqlite3.connect(":memory:")
    database.execute(f"create table records ({', '.join(f'`{name}`' for name in flat[0])})")
    database.executemany("insert into records values (?, ?, ?, ?, ?, ?, ?)", [list(one.values()) for one in flat])
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([flat[0], *(one.values() for one in flat)])
    nested = [one | {"meta": {"rank": rank}} for one in flat for rank in [one.pop("meta.rank")]]
    write_jsonl(folder / "a.jsonl", [{key: value for key, value in one.items() if value is not None} for one in nested])
    table = pa.Table.from_pylist(nested)
    pq.write_table(table.set_column(2, "score", table["score"].cast(pa.float32())), folder / "a.parquet")
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    yield database, folder
    database.close()


def random_condition(draw, depth=2):
    if depth and draw.random() < 0.8:
        left, right = random_condition(draw, depth - 1), random_condition(draw, depth - 1)
        return draw.choice([f"{left} and {right}", f"{left} OR {right}", f"not {left}", f"not ({left} or {right})"])
    field = draw.choice(list(CHOICES))
    values = draw.sample(CHOICES[field][1:], 2)
    one, other = ("'" + value.replace("'", "''") + "'" if isinstance(value, str) else value for value in values)
    tests = ["is null", "is not null", f"== {one}", f"!= {one}", f"in ({one}, {other})", f"not in ({one})"]
    if field != "spam":
        tests += [f"{order} {one}" for order in ("<", "<=", ">", ">=")]
    return f"`{field}` {draw.choice(tests)}"


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.arrow"])
def test_every_format_keeps_what_sqlite_does(saved, name):
    (database, folder), draw = saved, random.Random(1)
    for where in ["score >= 0.9", "score <= 2.7", *(random_condition(draw) for _ in range(40))]:
        (file,) = list_files([Source(path=str(folder / name), where=where)], "corpus")
        expected = [row[0] for row in database.execute(f"select id from records where {where}")]
        assert [document.id for document in read_whole_file(file)] == expected, where


@pytest.mark.parametrize(
    ("where", "value", "is_kept"),
    [
        ("a >= 3", "3,5", True),
        ("a == 2.5", Decimal("2.50"), True),
        ("not a > 3", float("nan"), False),
        ("not a > 3", "NaN", False),
        ("a is null", " ", True),
        ("a >= '2024-01-01'", date(2024, 3, 1), True),
        ("a.b in [1, 2,]", '{"b": 2}', True),
        ("A = 1", 1, True),
    ],
)
def test_values_as_other_programs_write_them(where, value, is_kept):
    assert Selection(where).keeps({"a": value}) == is_kept


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("__import__('os').getcwd()", "cannot be read from"),
        ("len(text) > 3", "in place of a comparison of `len`"),
        ("score >= 3 && year > 1", "Join comparisons by `and`"),
        ("language == en", "text between quotation marks"),
        ("(score > 3", "ends in place of `[)]`"),
        ("score >= '3'", "'10' comes before '9'"),
        ("year in [1, 'a']", "one type"),
        ("language == ''", "is null"),
        ("(" * 999, "nested"),
        ("year > 1 or scor >= 3", "names `scor`, which none of the 40 records .* Choose from id, text, .*score"),
        ("meta.rnk is null", "names `meta.rnk`"),
        ("language > 3", r"(line|row) \d+: `language` is .*, but `where` compares it with a number"),
        ("year == true", "compares it with true or false"),
        ("score > 99", "keeps none of the 40 records"),
    ],
)
def test_mistakes_are_refused_with_their_cause(saved, where, cause):
    for path in saved[1].iterdir():
        with pytest.raises((ValueError, InputError), match=cause):
            source = Source(path=str(path), where=where)
            probe_source(source, list_files([source], "corpus"))


def test_plain_text_has_no_fields(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(make_texts(5)))
    source = Source(path=str(tmp_path / "a.txt"), where="score > 3")
    with pytest.raises(InputError, match="no fields for `where`"):
        probe_source(source, list_files([source], "corpus"))


def manifest_of(run):
    return Manifest.of(open_run(run)[1])


def test_a_run_is_that_of_the_records_that_are_kept(tmp_path):
    records = make_records(200)
    kept = [one for one in records if (one["score"] or 0) >= 3]
    sources = {
        "selected": {"corpus": write_jsonl(tmp_path / "all.jsonl", records), "corpus__where": "score >= 3"},
        "plain": {"corpus": write_jsonl(tmp_path / "kept.jsonl", kept)},
    }
    for name, source in sources.items():
        prepare_here("gpt2", output=tmp_path / name, data__shard_size="1MB", **source)
    selected, plain = (manifest_of(tmp_path / name) for name in sources)
    assert selected.fingerprint == plain.fingerprint  # It covers the tokenizer.
    assert selected.dropped == {"not_selected": len(records) - len(kept)}
    shown = list(map(json.loads, (tmp_path / "selected/logs/dropped-documents.jsonl").read_text().splitlines()))
    left_out = [{"reason": "not_selected", "id": one["id"], "text": one["text"]} for one in records if one not in kept]
    assert len(shown) == 20 and all(entry in left_out for entry in shown)
    size = sum(len(one["text"]) for one in kept)
    (sample,) = draw_samples(Corpus.of(selected.config).groups(10**6), size // 2)
    assert sample.text == pytest.approx(size)
    assert sample.scale == pytest.approx(2, rel=0.2)


def test_records_that_are_left_out_do_not_thin_out_the_bad_ones(tmp_path):
    records = [{"text": text, "score": 3} for text in make_texts(30)] + [{"text": None, "score": 3}] * 10
    path = write_jsonl(tmp_path / "a.jsonl", records + [{"text": "Low.", "score": 0}] * 1000)
    with pytest.raises(InputError, match=r"10 of the 40 records of .* that `where` does not leave out \(25%\)"):
        prepare_here("gpt2", corpus=path, corpus__where="score >= 3", output=tmp_path / "run")


def test_a_source_has_its_own_filters_and_shares_deduplication(tmp_path):
    web, code = make_texts(80), [f"x{index} = [{index}];" for index in range(10)]
    long = [text for text in web if len(text) >= 100]
    (tmp_path / "web.jsonl").write_bytes(jsonl(web))
    (tmp_path / "code.jsonl").write_bytes(jsonl([*code, long[0]]))

    def prepare(name, own):
        corpus = f"[{tmp_path}/web.jsonl, {{path: {tmp_path}/code.jsonl, curate: {own}}}]"
        shared = {"curate__min_chars": 100, "curate__dedup": "exact", "data__dir": tmp_path / "data"}
        prepare_here("gpt2", corpus=corpus, output=tmp_path / name, **shared)
        return manifest_of(tmp_path / name)

    first, second = prepare("first", "{}"), prepare("second", "{max_chars: 50}")
    assert first.dropped == {"too_short": len(web) - len(long), "duplicate": 1}
    assert second.dropped == {"too_short": len(web) - len(long), "too_long": 1}
    assert first.documents == second.documents == len(long) + len(code)
    paths = [{shard.source: shard.store.path for shard in one.shards} for one in (first, second)]
    assert paths[0][0] == paths[1][0] and paths[0][1] != paths[1][1]


def test_embed_refuses_the_filters_that_it_would_not_apply(tmp_path):
    with pytest.raises(InputError, match=r"Remove corpus\.curate"):
        embed_corpus("model", ["corpus=a", "corpus.curate.min_chars=5", f"output={tmp_path}/a.npy"], None, None, None)


def test_a_key_for_all_sources_keeps_their_other_filters():
    config = load_config("gpt2", ["corpus=[a, {path: b, curate: {languages: en}}]", "corpus.curate.min_chars=5"])
    assert [(one.curate.min_chars, one.curate.languages) for one in config.corpus] == [(5, []), (5, ["en"])]


def test_a_dotted_key_can_turn_the_sources_filters_off(tmp_path):
    lines = ["recipe: gpt2", "corpus: [a, {path: b, curate: {languages: en}}]", "corpus.curate: {}"]
    (path := tmp_path / "a.yaml").write_text("\n".join([*lines, "data: {valid: c}", "curate: {min_chars: 5}"]))
    assert [one.curate for one in load_config(str(path)).sources] == [Filters(), Filters(), None]
    assert load_config("gpt2", ["corpus=a", "corpus.curate={}"]).corpus[0].curate == Filters()
    assert load_config(str(path), ["corpus.curate.max_chars=9"]).corpus[1].curate == Filters(max_chars=9)


@pytest.mark.parametrize(
    ("trained", "given", "expected"),
    [
        (["corpus={path: a, curate: {repair_unicode: true, min_chars: 9}}"], "b", [True]),
        (["corpus=[a, {path: b, curate: {}}]", "curate.repair_unicode=true"], "[a, b, c]", [True, False, True]),
        (["corpus=a", "curate.repair_unicode=true"], "{path: b, curate: {}}", [False]),
    ],
)
def test_evaluate_repairs_text_as_training_did(tmp_path, monkeypatch, tokenizers_by_kind, trained, given, expected):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        (tmp_path / name).write_text("Some text.")
    monkeypatch.setattr(evaluate, "run_stages", lambda config, _: configs.append(config))
    config, configs = load_config("gpt2", trained), []
    model = SimpleNamespace(config=config, phase=0, tokenizer=tokenizers_by_kind("given-verbatim")[0])
    evaluate._prepare(model, [f"corpus={given}"], tmp_path / "scoring")
    used = [configs[0].curate.with_filters(source.curate) for source in configs[0].corpus]
    assert used == [CurateConfig(repair_unicode=repairs) for repairs in expected]
    assert without_paths(config).curate.repair_unicode


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["corpus={path: a, curate: {dedup: near}}"], "across all sources"),
        (["corpus={path: a, curate: {exclude: b}}"], "every source"),
        (["corpus={path: a, curate: {}}", "curate.min_chars=5"], "curate.min_chars has no effect"),
        (["corpus=a", "corpus.curate={min_char: 5}"], "`min_char` is not a setting"),
        (["corpus=a", "curate.exclude={path: b, curate: {}}"], "takes no `curate`"),
        (["corpus=a", "corpus.where=score >"], "`where` ends in place of a number"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        load_config("gpt2", settings)
