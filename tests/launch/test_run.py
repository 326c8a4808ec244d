"""Whole runs through the command, on real processes, and what happens when those die."""

import json
import math
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from pipeline.metrics import read_metrics
from tests.support import json_lines, jsonl, make_texts, maskwright, settings, start, wait_until, wait_until_gone
from tests.training.wandb_log import history_of, read_records
from training.trained import load_trained

STEPS = 120
RUN = {
    "train__steps": STEPS,
    "train__lr": 2e-3,
    "train__zero": 2,
    "train__checkpoint_every": 20,
    "train__eval_every": 50,
    "launch__processes": 2,
}


def arguments(output, **changes):
    return ["run", "bert", *settings("bert", output=output, **(RUN | changes))]


def steady(run):
    """The metrics that a clock does not move."""
    rows = read_metrics(run / "metrics.jsonl")
    return [{key: value for key, value in row.items() if key != "tokens_per_second"} for row in rows]


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    """From raw text, in a folder whose own modules have our packages' names, with no compiler in reach."""
    folder = tmp_path_factory.mktemp("my project")
    shutil.copytree(corpus, folder / "texts")
    (folder / "training").mkdir()
    for name in ("training/__init__.py", "preprocess.py", "pipeline.py", "launch.py"):
        (folder / name).write_text("raise SystemExit('the user`s module was imported')")
    no_compiler = {"CXX": "/missing", "CC": "/missing", "TORCH_EXTENSIONS_DIR": str(folder / "built")}
    result = maskwright(*arguments("run", corpus="texts", wandb__mode=None), cwd=folder, env=no_compiler)
    assert result.stdout == f"{folder}/run/export\n"
    assert f"Training {STEPS}/{STEPS}" in result.stderr and "attention by sdpa" in result.stderr
    shutil.rmtree(folder / "texts")
    return folder / "run"


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy", symlinks=True)


def test_the_run_folder(finished):
    names = {path.name for path in finished.iterdir()}
    assert names == {"config.yaml", "tokenizer", "data", "checkpoints", "metrics.jsonl", "logs", "export"}
    assert json_lines(maskwright("verify", finished, "--json"))[0]["checkpoints"] == [80, 100, 120]
    stored = [path for name in ("data", "checkpoints", "export") for path in (finished / name).rglob("*.*")]
    assert {path.suffix for path in stored} == {".arrow", ".json", ".safetensors", ".model"}
    rows = read_metrics(finished / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    assert rows[0].keys() == {"step", "loss", "mlm_loss", "nsp_loss", "lr", "grad_norm", "tokens", "tokens_per_second"}
    validated = {row["step"]: row["valid_loss"] for row in rows if "valid_loss" in row}
    assert list(validated) == [50, 100, 120] and validated[120] < rows[0]["loss"] - 1


def test_the_wandb_client_got_the_config_and_every_row(finished):
    records = list(read_records(finished))
    assert history_of(records) == read_metrics(finished / "metrics.jsonl")
    run = next(record.run for record in records if record.HasField("run"))
    assert json.loads(next(item.value_json for item in run.config.update if item.key == "train"))["steps"] == STEPS
    assert any(record.metric.step_metric == "step" for record in records)


def test_fill_mask_and_export_agree(finished, tmp_path):
    maskwright("export", finished, f"output={tmp_path}/again")
    (from_run,) = json_lines(maskwright("fill-mask", finished, "Bado [MASK] kime [MASK]", "--json", "--top-k", 2))
    (from_export,) = json_lines(maskwright("fill-mask", tmp_path / "again", from_run["text"], "--json", "--top-k", 2))
    assert [len(candidates) for candidates in from_run["masks"]] == [2, 2]
    assert from_run == from_export
    assert "no [MASK]" in maskwright("fill-mask", finished, "nothing to fill", status=2).stderr


def test_the_same_command_skips_what_is_done_and_another_is_refused(copy):
    def times():
        return {path: path.stat().st_mtime_ns for path in copy.rglob("*") if path.suffix in (".safetensors", ".jsonl")}

    before = times()
    assert "Training is done" in maskwright(*arguments(copy)).stderr
    assert "train.lr: was 0.002, now 0.1" in maskwright(*arguments(copy, train__lr=0.1), status=2).stderr
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("dropout: 0.1", "dropout: 0.2"))
    assert "model.dropout" in maskwright("train", config, status=2).stderr
    assert times() == before


def test_an_extension_on_another_layout_passes_over_a_damaged_checkpoint(finished, copy):
    part = copy / "checkpoints" / "step-00000120" / "part-00001.safetensors"
    part.write_bytes(part.read_bytes()[:-1] + b"\x55")
    assert "is damaged" in maskwright("verify", copy, status=1).stderr
    errors = maskwright(*arguments(copy, train__steps=150, launch__processes=1, train__zero=3)).stderr
    assert "Passing over this checkpoint" in errors and "Resuming from step 100 of 150" in errors
    assert "processes 2 → 1, zero 2 → 3" in errors
    assert steady(copy)[:100] == steady(finished)[:100]
    assert [row["step"] for row in steady(copy)] == list(range(1, 151))
    assert json.loads((copy / "export" / "maskwright.json").read_text())["step"] == 150


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(copy):
    for marker in copy.glob("checkpoints/*/checkpoint.json"):
        marker.unlink()
    assert "Every checkpoint" in maskwright(*arguments(copy), status=1).stderr
    shutil.rmtree(copy / "checkpoints")
    assert "no checkpoint to continue from" in maskwright(*arguments(copy), status=2).stderr


def test_removed_data_is_made_again_as_it_was(finished, copy, corpus):
    shutil.rmtree(copy / "data")
    load_trained(str(copy))
    shutil.copytree(corpus, finished.parent / "texts")
    try:
        assert "Training is done" in maskwright(*arguments(copy)).stderr
    finally:
        shutil.rmtree(finished.parent / "texts")


def test_a_run_killed_in_every_way_ends_bit_identical(finished, bert_run):
    def disturb(step, act):
        job = start(*arguments(bert_run, wandb__mode=None))
        wait_until(lambda: len(read_metrics(bert_run / "metrics.jsonl")) >= step or job.poll() is not None)
        family = job.children(recursive=True)
        act(job)
        _, errors = job.communicate(timeout=60)
        wait_until_gone(family)
        return job.returncode, errors

    def kill_rank_1(job):
        next(child for child in job.children() if child.environ()["RANK"] == "1").kill()

    status, errors = disturb(25, kill_rank_1)
    assert status == 1 and "Training process 1 was killed by signal 9" in errors
    status, errors = disturb(50, lambda job: job.send_signal(signal.SIGTERM))
    assert status == 75 and "Resuming from step" in errors
    assert disturb(80, lambda job: job.kill())[0] == -signal.SIGKILL
    maskwright(*arguments(bert_run, wandb__mode=None))
    assert steady(bert_run) == steady(finished)
    mirrored = {row["step"]: row["loss"] for row in history_of(read_records(bert_run))}
    assert mirrored == {row["step"]: row["loss"] for row in steady(finished)}
    weights = [load_file(run / "export" / "model.safetensors") for run in (bert_run, finished)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(("steps", "message"), [(STEPS, "not been finite for 25 steps"), (8, "loss is not finite")])
def test_a_diverged_run_fails_with_its_cause(bert_run, steps, message):
    errors = maskwright(*arguments(bert_run, train__lr=1e30, train__steps=steps, launch__processes=1), status=1).stderr
    assert message in errors.splitlines()[-1]
    assert not (bert_run / "export").exists()


def test_evaluate_agrees_with_training_and_takes_other_text(finished, tmp_path):
    (own,) = json_lines(maskwright("evaluate", finished, "--json"))
    assert own["mlm_loss"] == pytest.approx(steady(finished)[-1]["valid_mlm_loss"], abs=0.5)
    assert own["perplexity"] == pytest.approx(math.exp(own["mlm_loss"])) and own["bits_per_byte"] is None
    (tmp_path / "other.jsonl").write_bytes(jsonl([text[::-1] for text in make_texts(20)]))
    (other,) = json_lines(maskwright("evaluate", finished / "export", f"corpus={tmp_path}/other.jsonl", "--json"))
    assert other["mlm_loss"] > own["mlm_loss"] + 0.5


def test_two_phases_of_different_lengths_resume_and_generate(corpus, tmp_path):
    phases = "[{share: 0.5, data.seq_len: 16, train.batch_size: 12}, {share: 0.5}]"
    command = ["run", "gpt2", *settings("gpt2", corpus=corpus, output=tmp_path / "run", phases=phases)]
    maskwright(*command)
    rows = steady(tmp_path / "run")
    assert [row["phase"] for row in rows] == [1] * 5 + [2] * 5
    assert (rows[0]["tokens"], rows[9]["tokens"] - rows[8]["tokens"]) == (12 * 16, 8 * 48)
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "step-00000010")
    assert "Resuming from step 5 of 10" in maskwright(*command).stderr
    assert steady(tmp_path / "run") == rows
    (written,) = json_lines(maskwright("generate", tmp_path / "run/export", "Bado", "--top-k=9", "--json"))
    assert written["whole"] == "Bado" + written["text"] and len(written["tokens"]) > 16


def test_the_demo(tmp_path):
    shown = maskwright("demo", "train.steps=40", "train.eval_every=20", cwd=tmp_path).stdout
    losses = [float(line.split()[2]) for line in shown.splitlines() if line.startswith("  step")]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)
    assert "[MASK]" in shown and "Try next" in shown
    assert (tmp_path / "runs" / "demo" / "export" / "model.safetensors").is_file()
