import shutil
from functools import partial

import pytest

from tests.launch.reference_run import STEPS, arguments
from tests.support import maskwright


@pytest.fixture(scope="session")
def finished(corpus, once):
    return once("my project", partial(run_from_text, corpus)) / "run"


def run_from_text(corpus, folder):
    """From raw text, in a folder whose own modules have our packages' names, with no compiler in reach."""
    shutil.copytree(corpus, folder / "texts")
    (folder / "training").mkdir()
    for name in ("training/__init__.py", "preprocess.py", "pipeline.py", "launch.py"):
        (folder / name).write_text("raise SystemExit('the user`s module was imported')")
    no_compiler = {"CXX": "/missing", "CC": "/missing", "TORCH_EXTENSIONS_DIR": str(folder / "built")}
    result = maskwright(*arguments("run", corpus="texts", wandb__mode=None), cwd=folder, env=no_compiler)
    assert result.stdout == f"{folder}/run/export\n"
    assert f"Training {STEPS}/{STEPS}" in result.stderr and "attention by sdpa" in result.stderr
    shutil.rmtree(folder / "texts")


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy", symlinks=True)
