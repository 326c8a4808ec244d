"""`export --data`: transformers' models compute our loss from its rows."""

import json
import shutil
import subprocess
import sys

import datasets
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

from launch import cli
from launch.commands.data_export import folder as data_export
from launch.commands.data_export.folder import MARKER_NAME, export_data
from launch.commands.inspect import stored_examples
from launch.commands.verify import verify_run
from pipeline.config.load import open_run
from pipeline.errors import InputError
from pipeline.io.paths import copy_file, files_under, place
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest import Manifest
from tests.support import prepare_here
from tests.training import oracle
from training.data.batch import Batch


def rows_of(folder, split="train", phase=1):
    paths = sorted(folder.glob(f"phase-{phase}/{split}-*.parquet"))
    return [row for path in paths for row in pq.read_table(path).to_pylist()]


def examples_of(root, dataset=TRAIN, pass_number=0):
    _, run = open_run(root)
    return list(stored_examples(Manifest.of(run), run, dataset, pass_number))


def our_losses(model, examples):
    batch = Batch.of(examples)
    counts = model.counts(batch)
    return {name: score.loss / counts[name] for name, score in model(batch).items() if counts[name]}


def as_inputs(row):
    """A batch of one, with masks built as docs/guides/data.md builds them."""
    names = "input_ids", "labels", "shift_labels", "token_type_ids", "position_ids", "next_sentence_label"
    inputs = {name: torch.tensor([row[name]]) for name in names if name in row}
    if "attention_levels" in row:
        levels = torch.tensor(row["attention_levels"])
        inputs["attention_mask"] = (levels <= levels[:, None])[None, None]
    elif "position_ids" in row and "shift_labels" not in row:
        parts = (inputs["position_ids"][0] == 0).cumsum(0)
        inputs["attention_mask"] = (parts == parts[:, None])[None, None]
    if "attention_mask" in inputs:
        inputs["attention_mask"] = torch.where(inputs["attention_mask"], 0.0, -torch.inf)
    return inputs


@pytest.mark.parametrize(
    "name", ["bert", "roberta", "spanbert", "ernie", "unilm", "modernbert", "gpt", "gpt2", "apart"]
)
@torch.no_grad()
def test_transformers_computes_our_loss(prepared, corpus, tmp_path, name):
    if name == "apart":
        changes = {"corpus": corpus / "small-0.txt", "objective__isolate_documents": True}
        changes |= {"tokenizer__vocab_size": None, "tokenizer__pretrained": prepared("gpt2") / "tokenizer"}
        root = prepare_here("gpt2", output=tmp_path / "run", **changes)
    else:
        root = prepared(name)
    # A mask that we pass takes the place of ModernBERT's local one too.
    trained = oracle.randomised(root, **({"model__local_window": "null"} if name == "modernbert" else {}))
    theirs = oracle.in_transformers(trained, tmp_path / "model")
    export_data(root, tmp_path / "data", passes=1)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "data" / file).read_bytes() == (tmp_path / "model" / file).read_bytes()

    rows = rows_of(tmp_path / "data")[:12]
    for row, example in zip(rows, examples_of(root), strict=False):
        ours, inputs = our_losses(trained.model, [example]), as_inputs(row)
        expected = sum(loss for term, loss in ours.items() if term != "sbo_loss")
        if row.get("next_sentence_label") == -100:  # transformers would take the mean of no pairs.
            logits = theirs(**inputs).prediction_logits
            loss = F.cross_entropy(logits[0], inputs["labels"][0])
        else:
            loss = theirs(**inputs, **({"use_cache": False} if name == "apart" else {})).loss
        torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)
        if name == "gpt2":  # With `labels` alone, only the last token's target is left out.
            shorter = F.cross_entropy(trained.model.logits(Batch.of([example]))[:-1], inputs["shift_labels"][0, :-1])
            torch.testing.assert_close(theirs(inputs["input_ids"], labels=inputs["labels"]).loss, shorter)
        if name == "spanbert":
            assert row["span_boundaries"] == example.boundaries.tolist()
    if name in ("modernbert", "apart"):
        assert any(row["position_ids"].count(0) > 1 for row in rows)
    if name in ("bert", "ernie", "unilm"):
        assert {row["next_sentence_label"] for row in rows} >= {1, -100 if name == "unilm" else 0}


@pytest.mark.needs("ernie")
def test_datasets_loads_every_phase_split_and_pass(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(data_export, "TOKENS_IN_A_GROUP", 48 * 50)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # It would report the download.
    root, folder = prepared("ernie"), tmp_path / "data"
    export_data(root, folder)
    manifest = Manifest.of(open_run(root)[1])
    files = [
        pq.ParquetFile(folder / file["path"]) for file in json.loads((folder / MARKER_NAME).read_text())["files"][2:]
    ]
    assert len(files) == sum(len(shard.examples) for shard in manifest.shards)
    assert sum(file.metadata.num_rows for file in files) == manifest.statistics()["examples"]
    assert max(file.metadata.row_group(0).num_rows for file in files) == 50
    loaded = datasets.load_dataset("parquet", data_dir=str(folder / "phase-2"), cache_dir=str(tmp_path / "cache"))
    for split, dataset, number in (("train", Dataset("train", 1), 1), ("validation", Dataset("valid", 1), 0)):
        inputs = [row["input_ids"] for row in loaded[split].to_list() if row["pass_number"] == number]
        assert inputs == [example.input_ids.tolist() for example in examples_of(root, dataset, number)]


def test_only_its_own_files_are_replaced(prepared, tmp_path, monkeypatch):
    root, mine = prepared("gpt2"), tmp_path / "tokenizer.json"
    mine.write_text("mine")
    for taken in (tmp_path, mine):
        with pytest.raises(InputError, match="not an export of this data"):
            export_data(root, taken)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"tokenizer.json": "mine"}

    folder = tmp_path / "data"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pq.ParquetWriter, "write_table", lambda *_: 1 / 0)
        export_data(root, folder)
    assert not rows_of(folder) and not json.loads((folder / MARKER_NAME).read_text())["files"]
    (folder / "notes.txt").write_text("mine")
    for passes in (2, 1):
        export_data(root, folder, passes)
        assert {row["pass_number"] for row in rows_of(folder)} == set(range(passes))
    assert (folder / "notes.txt").read_text() == "mine"
    with pytest.raises(InputError, match="not an export of this data"):
        export_data(prepared("gpt"), folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data": True, "passes": 3}, "beyond the 2"),
        ({"data": True, "step": 0}, "--step has no effect"),
        ({"passes": 1}, "without --data"),
    ],
)
def test_a_flag_that_cannot_hold_is_refused(prepared, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        cli.models.export(str(prepared("gpt2")), f"output={tmp_path}/data", **flags)
    assert not any(tmp_path.iterdir())


def test_the_command_needs_no_torch(prepared, tmp_path, monkeypatch, capsys):
    script = (
        "import sys; sys.modules['torch'] = None; import launch.commands.data_export.folder, launch.commands.verify"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    root = shutil.copytree(prepared("gpt2"), tmp_path / "run")
    capsys.readouterr()
    with monkeypatch.context() as patch:
        for module in ("torch", "training.inference.load_model"):
            patch.setitem(sys.modules, module, None)
        cli.models.export(str(root), data=True)
    assert capsys.readouterr().out == f"{root}/export-data\n"
    assert rows_of(root / "export-data")


def test_a_run_in_object_storage_is_verified_and_exported_there(prepared, bucket, tmp_path):
    root = prepared("gpt2")
    for name in files_under(root):
        copy_file(root / name, place(bucket) / "run" / name)
    assert verify_run(f"{bucket}/run") == verify_run(root)
    export_data(root, tmp_path / "here")
    cli.models.export(f"{bucket}/run", f"output={bucket}/data", data=True)
    assert files_under(place(bucket) / "data") == files_under(tmp_path / "here")
    assert (place(bucket) / "data" / MARKER_NAME).read_text() == (tmp_path / "here" / MARKER_NAME).read_text()
    with pytest.raises(InputError, match="not an export of this data"):
        export_data(root, place(bucket) / "run")
