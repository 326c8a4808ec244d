"""Commands that start no worker."""

import fcntl
import re
import subprocess
import sys

import pytest

from tests.support import json_lines, maskwright, settings


def test_help_imports_nothing_slow():
    program = "import sys, launch.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pydantic", "torch", "apache_beam", "pyarrow"} & set(loaded)
    listed = re.findall(r"^  ([a-z-]+) ", maskwright("--help").stdout.split("Commands:")[1], re.MULTILINE)
    assert listed == ["demo", "recipes", "run", "preprocess", "train", "inspect", "verify", "export", "fill-mask"]


def test_recipes():
    assert [line.split()[0] for line in maskwright("recipes").stdout.splitlines()] == ["bert", "modernbert"]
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
        ("recipes gpt5", "no recipe `gpt5`"),
        ("inspect run", "not a run folder"),
        ("fill-mask run text", "neither a run folder"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(corpus, tmp_path, arguments, message):
    result = maskwright(*arguments.format(corpus=corpus).split(), status=2, cwd=tmp_path)
    assert result.stdout == "" and result.stderr.count("\n") == 1 and message in result.stderr
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_a_folder_that_is_not_ours_is_left_alone(corpus, tmp_path):
    (tmp_path / "config.yaml").write_text("recipe: bert  # mine\n")
    result = maskwright("run", tmp_path / "config.yaml", f"corpus={corpus}", f"output={tmp_path}", status=2)
    assert "not a run folder" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["recipe: bert  # mine\n"]


def test_prepared_data_is_not_overwritten(bert_run, corpus):
    before = (bert_run / "config.yaml").read_text()
    result = maskwright("preprocess", "bert", *settings("bert", output=bert_run, data__seq_len=64), status=2)
    assert "data.seq_len: was 48, now 64" in result.stderr
    other = settings("bert", output=bert_run, corpus=corpus / "large.jsonl")
    assert "corpus: was" in maskwright("preprocess", "bert", *other, status=2).stderr
    assert (bert_run / "config.yaml").read_text() == before


def test_a_live_run_folder_is_refused(bert_run):
    with (bert_run / "logs" / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another job" in maskwright("train", "bert", *settings("bert", output=bert_run), status=2).stderr


def test_inspect_as_json(prepared, recipe):
    rows = json_lines(maskwright("inspect", prepared(recipe), "--json", "--rows", 40, "--pass", 7))
    assert len(rows) == 40
    for row in rows:
        assert len({len(row[key]) for key in ("tokens", "input_ids", "pieces", "word_starts", "segment_ids")}) == 1
        changed = {
            i for i, (token, shown) in enumerate(zip(row["tokens"], row["input_ids"], strict=True)) if token != shown
        }
        assert changed <= set(row["target_positions"])
        assert row["pieces"].count("[SEP]") == len(row["documents"])
        assert all(start for piece, start in zip(row["pieces"], row["word_starts"], strict=True) if piece[0] == "▁")
        assert ("pair_label" in row) == (recipe == "bert")
        assert recipe != "bert" or row["pair_label"] == (row["documents"][0] != row["documents"][1])


def test_inspect_in_colour(prepared):
    shown = maskwright("inspect", prepared("bert"), "--rows", 20, env={"FORCE_COLOR": "1", "TERM": "xterm"}).stdout
    examples = shown.split("\n", 1)[1]
    for masked_replaced_kept_or_second in (r"1;33m\[\S+\]", r"1;31m\[\S+→\S+\]", r"1;32m\[=\S+\]", r"36m▁"):
        assert re.search(rf"\x1b\[{masked_replaced_kept_or_second}", examples)
