"""Stores a few small runs as today's code writes them. It makes the archives that are missing, and keeps the others.

python -m tests.stored.make_runs
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from pipeline.config import parsing
from pipeline.io.storage import Marker
from pipeline.run.files import CHECKPOINT_FORMAT_VERSION
from pipeline.shards import arrow_file
from preprocess.data_format import DATA_FORMAT
from tests.support import json_lines, jsonl, make_texts, maskwright_here, prepare_here, settings
from tests.training.group import run_in_group

VERSION = max(parsing.FORMAT_VERSION, arrow_file.FORMAT_VERSION, Marker.FORMAT_VERSION, CHECKPOINT_FORMAT_VERSION)
ARCHIVES = [f"format-{version}" for version in range(1, VERSION + 1)]
ARCHIVES += [f"data-format-{version}" for version in range(2, DATA_FORMAT + 1)]
# The runs of each version, which between them have what is new in it.
RECIPES = {
    # Pairs, masks, ranks, a carried memory, Muon's state, side files, and three kinds of tokenizer. A fine-tuned
    # `classifier` lies beside them.
    "format-1": {
        "bert": {"curate__dedup": "near"},
        "xlnet": {},
        "llama": {"train__optimizer__kind": "muon"},
        "glove": {},
    },
    # A checkpoint's tensors in fragments.
    "format-2": {"llama": {"train__optimizer__kind": "muon", "train__zero": 3}},
    # A manifest in parts, fanned-out folders, and shards with a side file of marks and with none.
    "data-format-2": {"bert": {"curate__dedup": "near", "data__shard_size": "8KB"}, "llama": {}},
}


def archive_of(version):
    return Path(__file__).with_name(f"{version}.tar.xz")


def what_it_gives(run):
    def said(*arguments):
        return json_lines(maskwright_here(*arguments, "--json"))

    scores = {name: value for name, value in said("evaluate", run, "--rows", 8)[0].items() if value is not None}
    return {"examples": said("inspect", run, "--rows", 3), "scores": scores}


def make(version):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (corpus := folder / "text.jsonl").write_bytes(jsonl(make_texts(60)))
        small = {"model__width": 16, "train__steps": 4, "train__checkpoint_every": 2, "launch__processes": 2}
        small["model__dropout"] = 0  # Then one process can continue the curve of two.
        cases = []
        for recipe, changes in RECIPES[version].items():
            given = {"corpus": corpus, "output": folder / recipe} | small | changes
            prepare_here(recipe, **given)
            cases.append({"recipe": recipe, "settings": settings(recipe, **given)})
        with tempfile.TemporaryDirectory() as scratch:
            run_in_group(2, cases, Path(scratch), {"CUDA_VISIBLE_DEVICES": ""})
        expected = {recipe: what_it_gives(folder / recipe) for recipe in RECIPES[version]}
        (folder / "expected.json").write_text(json.dumps(expected))
        for logs in folder.glob("*/logs"):
            shutil.rmtree(logs)  # They name this machine.
        with tarfile.open(archive_of(version), "x:xz") as archive:
            archive.add(folder, ".")


if __name__ == "__main__":
    for version in ARCHIVES:
        if not archive_of(version).exists():
            make(version)
