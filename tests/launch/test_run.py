"""Whole runs through the command, on real processes."""

import json
import math
import shutil

import pytest
from safetensors.numpy import load_file

from launch import api
from launch.stages.forking import fork_config
from launch.stages.order import run_stages
from pipeline.errors import InputError
from pipeline.run.metrics import read_metrics
from tests.launch.reference_run import STEPS, arguments
from tests.support import (
    entries_of,
    json_lines,
    jsonl,
    make_texts,
    maskwright,
    maskwright_here,
    prepare_here,
    settings,
    steady,
)
from training.inference.load_model import load_trained


def test_the_run_folder(finished):
    names = {path.name for path in finished.iterdir()}
    assert names == {"config.yaml", "tokenizer", "data", "checkpoints", "metrics.jsonl", "logs", "export"}
    assert json_lines(maskwright("verify", finished, "--json"))[0]["checkpoints"] == [80, 100, 120]
    stored = [path for name in ("data", "checkpoints", "export") for path in (finished / name).rglob("*.*")]
    assert {path.suffix for path in stored} == {".arrow", ".json", ".jsonl", ".safetensors", ".model"}
    assert {path.stat().st_mode for path in stored} == {(finished / "config.yaml").stat().st_mode}  # by the umask
    rows = read_metrics(finished / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    assert rows[0].keys() == {
        *("step", "loss", "mlm_loss", "nsp_loss", "mlm_accuracy", "nsp_accuracy", "lr", "grad_norm", "skipped_steps"),
        *("tokens", "tokens_per_second", "step_seconds", "data_wait_seconds", "memory_gb", "mfu"),
    }
    assert all(0 < row["mfu"] < 1 and 0.1 < row["memory_gb"] < 4 for row in rows)
    validated = {row["step"]: row["valid_loss"] for row in rows if "valid_loss" in row}
    assert list(validated) == [50, 100, 120] and validated[120] < rows[0]["loss"] - 1


def test_fill_mask_and_export_agree(finished, tmp_path):
    maskwright("export", finished, f"output={tmp_path}/again")
    (from_run,) = json_lines(maskwright_here("fill-mask", finished, "Bado [MASK] kime [MASK]", "--json", "--top-k", 2))
    (from_export,) = json_lines(maskwright("fill-mask", tmp_path / "again", from_run["text"], "--json", "--top-k", 2))
    assert [len(candidates) for candidates in from_run["masks"]] == [2, 2]
    assert from_run == from_export == api.load(finished).fill_mask([from_run["text"]], top_k=2)[0]
    assert "no [MASK]" in maskwright_here("fill-mask", finished, "nothing to fill", status=2).stderr


def test_the_same_command_skips_what_is_done_and_another_is_refused(copy):
    def times():
        return {path: path.stat().st_mtime_ns for path in copy.rglob("*") if path.suffix in (".safetensors", ".jsonl")}

    before = times()
    assert "Training is done" in maskwright_here(*arguments(copy)).stderr
    assert "train.lr: was 0.002, now 0.1" in maskwright_here(*arguments(copy, train__lr=0.1), status=2).stderr
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("dropout: 0.1", "dropout: 0.2"))
    assert "model.dropout" in maskwright("train", config, status=2).stderr
    assert times() == before


@pytest.mark.long
def test_an_extension_on_another_layout_passes_over_a_damaged_checkpoint(finished, copy):
    part = copy / "checkpoints" / "step-00000120" / "part-00001.safetensors"
    part.write_bytes(part.read_bytes()[:-1] + b"\x55")
    assert "is damaged" in maskwright("verify", copy, status=1).stderr
    errors = maskwright(*arguments(copy, train__steps=150, launch__processes=1, train__zero=3)).stderr
    assert "Passing over this checkpoint" in errors and "Resuming from step 100 of 150" in errors
    assert (copy / "checkpoints" / "damaged-step-00000120" / part.name).is_file()
    assert "processes 2 → 1, zero 2 → 3" in errors
    assert steady(copy)[:100] == steady(finished)[:100]
    assert [row["step"] for row in steady(copy)] == list(range(1, 151))
    assert json.loads((copy / "export" / "maskwright.json").read_text())["step"] == 150


def test_an_export_reads_only_the_weights_and_passes_over_damaged_ones(copy, tmp_path):
    def damage(kind):
        part = copy / "checkpoints/step-00000120/part-00001.safetensors"
        largest = max((one for name, one in load_file(part).items() if name.startswith(kind)), key=lambda one: one.size)
        content = bytearray(part.read_bytes())
        content[content.index(largest.tobytes())] ^= 1
        part.write_bytes(content)

    def exported_step(name):
        maskwright_here("export", copy, f"output={tmp_path / name}")
        return json.loads((tmp_path / name / "maskwright.json").read_text())["step"]

    damage("exp_avg/")
    assert exported_step("last") == load_trained(str(copy)).step == 120
    damage("weight/")
    assert exported_step("earlier") == load_trained(str(copy)).step == 100
    assert "is damaged" in maskwright_here("export", copy, "--step", 120, f"output={tmp_path}/no", status=1).stderr
    assert not (tmp_path / "no").exists()


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(copy):
    for marker in copy.glob("checkpoints/*/checkpoint.json"):
        marker.unlink()
    assert "Every checkpoint" in maskwright_here(*arguments(copy), status=1).stderr
    shutil.rmtree(copy / "checkpoints")
    assert "no checkpoint to continue from" in maskwright_here(*arguments(copy), status=2).stderr


@pytest.mark.long
def test_removed_data_is_made_again_as_it_was(finished, copy, corpus):
    shutil.rmtree(copy / "data")
    load_trained(str(copy))
    shutil.copytree(corpus, finished.parent / "texts")
    try:
        assert "Training is done" in maskwright(*arguments(copy)).stderr
    finally:
        shutil.rmtree(finished.parent / "texts")


@pytest.mark.long
def test_a_fork_goes_on_without_the_corpus_and_leaves_its_parent_alone(finished, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in finished.rglob("*") if path.is_file() and "logs" not in path.parts}

    before, fork = contents(), ["fork", finished, "--step", 100, f"output={tmp_path}/fork"]
    changes = ["train.steps=104", "train.lr=1e-4", "launch.processes=1", "wandb.mode=disabled"]
    assert "Resuming from step 100 of 104" in maskwright(*fork, *changes).stderr
    rows = steady(tmp_path / "fork")
    assert rows[:100] == steady(finished)[:100] and len(rows) == 104 and rows[-1]["lr"] < 1e-4
    assert len(entries_of(tmp_path / "fork", "row")) == 104
    assert str(finished) not in (tmp_path / "fork" / "export" / "maskwright.json").read_text()
    assert contents() == before
    run_stages(fork_config(str(finished), None, [fork[-1], *changes]), ["preprocess", "train"])
    with pytest.raises(InputError, match="fork_from: was"):
        run_stages(fork_config(str(finished), 80, [fork[-1], *changes]), ["preprocess", "train"])
    assert steady(tmp_path / "fork") == rows


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        (7, [], "Choose one that it keeps: 80, 100, 120"),
        (None, [], "Raise train.steps"),
        (100, ["model.heads=1"], "model.heads: was 2, now 1"),
        (100, ["tokenizer.lowercase=false"], "keeps the model, its heads, the tokenizer"),
        (100, ["data.seq_len=64"], "other weights .* encoder.positions.weight"),
        (100, ["objective.span_boundary=true"], "other weights .* boundary_head"),
    ],
)
def test_a_fork_that_cannot_be_is_refused_before_its_folder_is_made(finished, tmp_path, step, changes, message):
    with pytest.raises(InputError, match=message):
        run_stages(fork_config(str(finished), step, [f"output={tmp_path}/fork", *changes]), ["preprocess", "train"])
    assert not (tmp_path / "fork").exists()


def test_evaluate_agrees_with_training_and_takes_other_text(finished, tmp_path):
    (own,) = json_lines(maskwright_here("evaluate", finished, "--json"))
    assert own["mlm_loss"] == pytest.approx(steady(finished)[-1]["valid_mlm_loss"], abs=0.5)
    assert own["perplexity"] == pytest.approx(math.exp(own["mlm_loss"])) and own["bits_per_byte"] is None
    (tmp_path / "other.jsonl").write_bytes(jsonl([text[::-1] for text in make_texts(20)]))
    (other,) = json_lines(maskwright("evaluate", finished / "export", f"corpus={tmp_path}/other.jsonl", "--json"))
    assert other["mlm_loss"] > own["mlm_loss"] + 0.5
    (tmp_path / "test.jsonl").write_bytes(jsonl(["Held out."]))
    assert "Name the one to score" in maskwright_here("evaluate", finished, f"corpus={tmp_path}", status=2).stderr


@pytest.mark.long
def test_two_phases_of_different_lengths_resume_and_generate(corpus, tmp_path):
    phases = "[{share: 0.5, data.seq_len: 16, train.batch_size: 12}, {share: 0.5}]"
    command = ["run", "gpt2", *settings("gpt2", corpus=corpus, output=tmp_path / "run", phases=phases)]
    prepare_here("gpt2", corpus=corpus, output=tmp_path / "run", phases=phases)
    maskwright(*command)
    rows = steady(tmp_path / "run")
    assert [row["phase"] for row in rows] == [1] * 5 + [2] * 5
    assert (rows[0]["tokens"], rows[9]["tokens"] - rows[8]["tokens"]) == (12 * 16, 8 * 48)
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "step-00000010")
    assert "Resuming from step 5 of 10" in maskwright(*command).stderr
    assert steady(tmp_path / "run") == rows
    (written,) = json_lines(maskwright("generate", tmp_path / "run/export", "Bado", "--top-k=9", "--json"))
    assert written["whole"] == "Bado" + written["text"] and len(written["tokens"]) > 16


@pytest.mark.long
def test_the_demo(tmp_path):
    smaller = ["train.steps=40", "train.eval_every=20", "train.batch_size=8", "train.eval_examples=64"]
    shown = maskwright("demo", *smaller, cwd=tmp_path).stdout
    losses = [float(line.split()[2]) for line in shown.splitlines() if line.startswith("  step")]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)
    assert "[MASK]" in shown and "Try next" in shown
    assert (tmp_path / "runs" / "demo" / "export" / "model.safetensors").is_file()
