"""Commands that start no worker."""

import fcntl
import json
import re
import shlex
import subprocess
import sys
from typing import get_args

import pytest
import typer

from launch import cli
from pipeline import recipes
from pipeline.config.load import load_config
from pipeline.config.tasks import Kind
from pipeline.errors import InputError
from tests.support import json_lines, maskwright, settings


def refusal(*arguments):
    """The message of a command that is refused, without the time that it takes to start."""
    with pytest.raises(InputError) as refused:
        cli.app(list(map(str, arguments)), standalone_mode=False)
    return str(refused.value)


def test_help_imports_nothing_slow():
    program = "import sys, launch.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pydantic", "torch", "apache_beam", "pyarrow"} & set(loaded)
    listed = re.findall(r"^  ([a-z-]+) ", maskwright("--help").stdout.split("Commands:")[1], re.MULTILINE)
    assert " ".join(listed[:10]) == "demo recipes run preprocess train plan fork submit logs cancel"
    assert (
        " ".join(listed[10:])
        == "status report sync inspect verify export fill-mask generate finetune evaluate predict embed compare doctor"
    )


def test_each_commands_help_has_an_example_that_it_parses():
    for name, command in typer.main.get_command(cli.app).commands.items():
        example = command.get_help(command.context_class(command)).partition("Example:")[2]
        program, own, *arguments = shlex.split(example.partition(">")[0])
        assert (program, own) == ("maskwright", name)
        command.make_context(name, list(arguments))
        if own in ("run", "preprocess", "plan", "submit", "recipes"):
            load_config(arguments[0], [one for one in arguments if "=" in one])
    assert set(re.findall(r"task=(\w+)  ", cli.models.finetune.__doc__)) == set(get_args(Kind))


def test_recipes():
    listed = [line.split()[0] for line in maskwright("recipes").stdout.splitlines()]
    assert listed == [*recipes.names(), "finetune", "mt-dnn"]
    assert "kind: adamax" in maskwright("recipes", "mt-dnn").stdout
    assert "# Share of tokens to predict.\n  mask_rate: 0.3" in maskwright("recipes", "modernbert").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run bert output=run", "No corpus is given"),
        ("run bert corpus={corpus}", "No run folder is given"),
        ("run bert corpus=nowhere/*.gz output=run", "no files match"),
        ("run bert corpus={corpus} output=run train.setps=3", "Did you mean `train.steps`"),
        ("run bert corpus={corpus} output=run corpus.field=body", "line 1: no field `body`"),
        ("run bert corpus={corpus} output=run launch.processes=3", "does not divide"),
        ("run bert corpus={corpus} output={corpus}/large.jsonl", "Cannot write"),
        ("train bert corpus={corpus} output=run", "no prepared data"),
        ("run gpt corpus={corpus} output=run objective.mask_rate=0.2", "not a setting of objective.kind=causal"),
        ("recipes gpt5", "no recipe `gpt5`"),
        ("inspect run", "not a run folder"),
        ("fill-mask ./run text", "does not exist"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(corpus, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    refused = refusal(*arguments.format(corpus=corpus).split())
    assert message in refused and "\n" not in refused and capsys.readouterr() == ("", "")
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_a_folder_that_is_not_ours_is_left_alone(corpus, tmp_path):
    (tmp_path / "config.yaml").write_text("recipe: bert  # mine\n")
    result = maskwright("run", tmp_path / "config.yaml", f"corpus={corpus}", f"output={tmp_path}", status=2)
    assert result.stdout == "" and result.stderr.count("\n") == 1 and "not a run folder" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["recipe: bert  # mine\n"]


def test_prepared_data_is_not_overwritten(bert_run, corpus):
    before = (bert_run / "config.yaml").read_text()
    longer = settings("bert", output=bert_run, data__seq_len=64)
    assert "data.seq_len: was 48, now 64" in refusal("preprocess", "bert", *longer)
    other = settings("bert", output=bert_run, corpus=corpus / "large.jsonl")
    assert "corpus: was" in refusal("preprocess", "bert", *other)
    assert (bert_run / "config.yaml").read_text() == before


def test_a_live_run_folder_is_refused(bert_run):
    with (bert_run / "logs" / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another job" in refusal("train", "bert", *settings("bert", output=bert_run))


@pytest.fixture
def inspect(prepared, capsys):
    """What the command prints, without the time that it takes to start."""

    def run(recipe, **options):
        root = str(prepared(recipe))
        capsys.readouterr()
        cli.runs.inspect(root, **options)
        printed = capsys.readouterr().out
        return list(map(json.loads, printed.splitlines())) if options.get("as_json") else printed

    return run


COMMON_KEYS = {"tokens", "input_ids", "pieces", "word_starts", "phrase_starts", "entity_starts", "segment_ids"}
OWN_KEYS = {
    **{key: {"spans", "pair_label"} for key in ["bert", "bert-wwm", "ernie"]},
    **{key: {"spans"} for key in ["modernbert", "roberta", "spanbert", "mass"]},
    **{key: set() for key in ["gpt", "gpt2", "llama", "transformer-xl", "t-dmca", "ulmfit", "siatl", "cove"]},
    **{key: {"task_label"} for key in ["skip-thoughts", "gensen", "use"]},
    **{key: {"task_label", "answer_label"} for key in ["quick-thoughts", "infersent"]},
    "contrastive": {"spans", "negatives_label"},
    "elmo": {"spelling"},
    "word2vec": {"spans", "input_words", "input_counts", "word_target", "negatives"},
    "doc2vec": {"spans", "input_words", "input_counts", "word_target", "negatives", "text_hash"},
    "glove": {"spans", "target_values"},
    "ernie2": {"spans", "task_label", "task_type_ids", "capitalisation_target", "token_document_target"},
    "ernie-thu": {"spans", "pair_label", "links"},
    "unilm": {"spans", "mode_label", "pair_label"},
    "xlnet": {"spans", "order", "reversed", "pair_label"},
}


def test_inspect_as_json(inspect, recipe):
    rows = inspect(recipe, as_json=True, rows=40, pass_number=7)
    assert len(rows) == 40
    assert set().union(*rows) == COMMON_KEYS | {"documents", "target_positions", "target_ids"} | OWN_KEYS[recipe]
    for row in rows:
        tokens, targets = row["tokens"], row["target_positions"]
        assert {len(row[key]) for key in COMMON_KEYS} == {len(tokens)} and len(row["target_ids"]) == len(targets)
        assert {i for i, shown in enumerate(row["input_ids"]) if shown != tokens[i]} <= set(targets)
        assert all(start for piece, start in zip(row["pieces"], row["word_starts"], strict=True) if piece[0] == "▁")
        if "spans" in row:
            assert [position for span in row["spans"] for position in range(*span)] == targets
        if recipe in ("bert", "bert-wwm", "ernie"):
            assert row["pair_label"] == ((row["documents"][0] == row["documents"][1]) == (recipe == "ernie"))
        if recipe == "unilm":
            assert ("pair_label" in row) == (row["mode_label"] == 0)
        if recipe == "xlnet":
            half = len(tokens) // 2
            assert sorted(row["order"][:half]) + sorted(row["order"][half:]) == list(range(len(tokens)))
            in_p = {target for target in targets if target < half}
            assert set(row["order"][half - len(in_p) : half]) == in_p  # The plain tokens come first.


def test_inspect_as_text(inspect, recipe):
    (row,) = inspect(recipe, as_json=True, rows=1, valid=True)
    legend, _, *lines = inspect(recipe, rows=1, valid=True).partition("second.")
    shown = " ".join("".join(lines).split())
    assert f"{len(row['tokens'])} tokens, {len(row['target_positions'])} targets" in shown
    assert ("predicts the next" in legend) == ("spans" not in row)
    assert ("[1:" in shown) == (recipe == "xlnet")


@pytest.mark.needs("ernie")
def test_inspect_shows_the_phase_that_is_asked_for(inspect, prepared):
    def cuts_words(row):
        chosen = set(row["target_positions"])
        return any((i in chosen) != (i - 1 in chosen) for i, start in enumerate(row["word_starts"]) if not start)

    phases = [inspect("ernie", as_json=True, rows=30, phase=phase) for phase in (None, 1, 2, 3)]
    assert phases[0] == phases[1] and [any(map(cuts_words, rows)) for rows in phases[1:]] == [True, False, False]
    assert json_lines(maskwright("inspect", prepared("ernie"), "--json", "--rows", 30, "--phase", 3)) == phases[3]
    with pytest.raises(InputError, match="--phase 4 is beyond this run, which has 3"):
        inspect("ernie", phase=4)
    with pytest.raises(InputError, match="have no effect"):
        inspect("ernie", phase=1, documents=True)


def test_inspect_in_colour(prepared):
    shown = maskwright("inspect", prepared("bert"), "--rows", 20, env={"FORCE_COLOR": "1", "TERM": "xterm"}).stdout
    examples = shown.split("\n", 1)[1]
    for masked_replaced_kept_or_second in (r"1;33m\[\S+\]", r"1;31m\[\S+→\S+\]", r"1;32m\[=\S+\]", r"36m▁"):
        assert re.search(rf"\x1b\[{masked_replaced_kept_or_second}", examples)
