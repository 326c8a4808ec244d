"""A read-only install with a read-only home, as in a container."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import settings

# Root is held to the modes of files too, once it has no capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []


@pytest.fixture
def python(tmp_path):
    if UNPRIVILEGED and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to give up its rights")
    install, home, temporary = tmp_path / "install", tmp_path / "home", tmp_path / "tmp"
    for package in ("launch", "pipeline", "preprocess", "training"):
        shutil.copytree(Path(__file__).parents[2] / package, install / package)
    home.mkdir(), temporary.mkdir()
    subprocess.run(["chmod", "-R", "a-w", install, home], check=True)
    kept = {name: os.environ[name] for name in ("PATH", "WANDB_MODE", "WANDB_ERROR_REPORTING", "OMP_NUM_THREADS")}
    own = {"HOME": str(home), "PYTHONPATH": str(install), "TMPDIR": str(temporary), "CUDA_VISIBLE_DEVICES": ""}

    def run(code, *arguments):
        command = [*UNPRIVILEGED, sys.executable, "-P", "-c", code, *arguments]
        done = subprocess.run(command, env=kept | own, cwd=home, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert not any(home.iterdir())
        return done

    yield run
    subprocess.run(["chmod", "-R", "u+w", install, home], check=True)


def test_a_kernel_is_compiled_and_cached_though_numba_was_imported_first(python, tmp_path):
    python("import numba; from pipeline.rng import permutation; permutation(0, 3)")
    assert list((tmp_path / "tmp").rglob("rng.permute-*.nbc"))


@pytest.mark.long
def test_a_whole_run_needs_no_home(python, corpus, tmp_path):
    given = settings("bert", corpus=corpus, output=tmp_path / "run", train__steps=2, wandb__mode="offline")
    said = python("from launch.cli import main; main()", "run", "bert", *given, "launch.env.NCCL_DEBUG=WARN").stderr
    assert (tmp_path / "run/export/model.safetensors").is_file() and "Weights & Biases: offline" in said
    logs = "".join(path.read_text() for path in (tmp_path / "run/logs").glob("*.log"))
    assert "denied" not in said + logs
    assert list((tmp_path / "run/logs/wandb").rglob("*.table.json"))
