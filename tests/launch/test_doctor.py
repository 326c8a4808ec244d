"""The checks of a machine, as a user meets them: `doctor`, the start of a run, and the GPU benchmark."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.without_pydantic import recipe_config
from pipeline.config.load import load_config
from tests.support import maskwright, maskwright_here, settings

ROOT = Path(__file__).parents[2]
# A process computes SDPA too large, or dies where it would check a kernel.
FAULTS = """
import os
if fault := os.environ.get(f"FAULT_{os.environ.get('RANK')}"):
    import torch.nn.functional as F
    sound = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda *arguments: 2 * sound(*arguments) if fault == "wrong" else os._exit(9)
"""


def at_start(folder, code):
    """An environment in which each Python process first runs `code`."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def test_doctor_passes_a_sound_machine():
    found = json.loads(maskwright("doctor", "--json").stdout)
    assert found["ok"] and found["devices"][0].startswith("CPU") and not any(one["problem"] for one in found["checks"])
    assert [one["process"] for one in found["checks"] if one["by"] == "gloo"] == [0, 1]
    assert sum(one["by"] == "sdpa" and 0 < one["error"] < 0.05 for one in found["checks"]) == 11


@pytest.mark.parametrize(
    ("fault", "words"),
    [("wrong", "Process 0, local by sdpa: its"), pytest.param("dead", "status 9", marks=pytest.mark.long)],
)
def test_doctor_names_what_fails(tmp_path, monkeypatch, fault, words):
    for name, value in (at_start(tmp_path, FAULTS) | {"FAULT_0": fault}).items():
        monkeypatch.setenv(name, value)
    result = maskwright_here("doctor", status=1)
    assert words in result.stdout and "FAILED" in result.stdout and "gloo ok" in result.stdout


@pytest.mark.long
def test_a_run_gives_up_a_kernel_that_fails_on_one_process(bert_run, corpus, tmp_path):
    arguments = settings("bert", corpus=corpus, output=bert_run, launch__processes=2, train__steps=2)
    result = maskwright("train", "bert", *arguments, env=at_start(tmp_path, FAULTS) | {"FAULT_1": "wrong"})
    assert result.stderr.count("Attention by sdpa failed its check on process 1") == 1
    assert "attention by products" in result.stderr


def test_the_gpu_benchmark_runs_from_a_bare_checkout(tmp_path):
    missing = ["deepspeed", "apache_beam", "pydantic", "pydantic_core", "wandb", "orjson", "upath", "datasets"]
    environment = os.environ | at_start(tmp_path, f"import sys; sys.modules.update(dict.fromkeys({missing}))")
    command = [sys.executable, ROOT / "benchmarks/gpu_speed.py", "--tiny", "--output", tmp_path / "figures.json"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    parts = json.loads((tmp_path / "figures.json").read_text())["parts"]
    assert all(len(part["ms"]) >= 2 for part in parts.values()) and len(parts) == 14
    assert all(5 < parts[f"{recipe} step"]["loss"] < 8 for recipe in ("bert", "gpt2", "xlnet"))  # ln 400 is 6.


@pytest.mark.parametrize("name", ["bert", "gpt2", "xlnet"])
def test_the_gpu_benchmark_has_the_recipes_own_models(name):
    built, loaded = recipe_config(name, {}), load_config(name)
    assert (built.model, built.objective) == (loaded.model, loaded.objective)
