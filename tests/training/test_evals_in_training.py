"""Scoring tasks in two processes under the real engine."""

import json
import shutil

import numpy as np
import pytest
import torch

from launch import api
from launch.commands.report.run import write_report
from launch.stages.order import run_stages
from pipeline.config.load import load_config
from pipeline.run.metrics import read_metrics
from pipeline.sampling.example import Example
from tests.beir import made_up, write_beir
from tests.support import dropouts, entries_of, make_texts, settings, steady
from tests.tasks import task_of
from tests.training.group import final_state, run_in_group
from training.data.batch import Batch
from training.distributed import replica
from training.models.build import build_model

pytestmark = pytest.mark.long

BF16 = {"train__precision": "bf16", "train__zero": 3}
# By name: the recipe, its tasks, and its settings.
CASES = {
    "unscored": ("llama", [], BF16),
    "decoder": ("llama", ["choice", "cloze", "search"], BF16),
    "stopped": ("llama", ["choice", "cloze", "search"], BF16),
    "encoder": ("bert", ["probe"], BF16 | {"train__zero": 2, "train__sequence_parallel": 2}),
    "averaged": (
        "ulmfit",
        ["cloze"],
        {"train__zero": 1, "train__optimizer__kind": "asgd", "train__optimizer__average_after": 0.3, "train__lr": 2},
    ),
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Their parts are odd in number, so one process runs the model more often than the other."""
    folder = tmp_path_factory.mktemp("tasks")
    passages = [" ".join(f"Fa {text}".split()[:6]) for text in make_texts(20)]
    (folder / "passages.txt").write_text("\n".join(passages))
    return {
        "choice": task_of("choice", folder, count=40) | {"shots": 1},
        "cloze": {"task": "cloze", "name": "cloze", "valid_file": str(folder / "passages.txt")},
        "probe": task_of("classify", folder, count=300) | {"name": "probe", "layers": [0, -1]},
        "search": {"task": "retrieval", "valid_file": str(write_beir(folder / "search", *made_up(600)))},
    }


@pytest.fixture(scope="module")
def runs(tasks, prepared, corpus, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("scored"), []
    for name, (recipe, scored, changes) in CASES.items():
        changes = changes | dropouts(recipe, 0.1) | {"train__steps": 4, "train__log_every": 4}
        changes |= {"train__checkpoint_every": 3, "train__keep_every": 3, "corpus": corpus}
        given = settings(recipe, output=shutil.copytree(prepared(recipe), folder / name), **changes)
        given.append(f"evals={json.dumps([tasks[task] | {'every': 3} for task in scored])}")
        run_stages(load_config(recipe, given), ["preprocess"])
        if name == "stopped":
            cases.append({"recipe": recipe, "settings": given, "faults": [{"kind": "SIGTERM", "step": 3}]})
        cases.append({"recipe": recipe, "settings": given})
    run_in_group(2, cases, folder)
    return folder


def scores_of(row):
    return {name: value for name, value in row.items() if name.startswith("eval/")}


@pytest.mark.parametrize("name", ["decoder", "encoder", "averaged"])
def test_scores_are_those_of_evaluate_on_the_checkpoint(runs, tasks, name):
    rows = [row for row in read_metrics(runs / name / "metrics.jsonl") if scores_of(row)]
    assert [row["step"] for row in rows] == [3, 4]
    for row in rows:
        model = api.load(runs / name, row["step"])
        scores = {task: model.evaluate(tasks[task]) for task in CASES[name][1]}
        counts = {"records", "documents"}
        expected = {f"eval/{task}/{key}": own[key] for task, own in scores.items() for key in own.keys() - counts}
        assert scores_of(row) == expected


@pytest.mark.parametrize("name", ["decoder", "stopped"])
def test_scoring_leaves_training_as_it_is(runs, name):
    torch.testing.assert_close(final_state(runs / name), final_state(runs / "unscored"), rtol=0, atol=0)


@torch.no_grad()
def test_the_replica_holds_one_block_at_a_time(monkeypatch):
    monkeypatch.setattr(replica, "side_group", lambda _: None)
    monkeypatch.setattr(replica.dist, "all_reduce", lambda *_: None)  # As in a group of one.
    shape = {"model__layers": 3, "model__heads": 4, "model__kv_heads": 2, "model__tie_embeddings": False}
    config, held = load_config("llama", settings("llama", **shape)), []
    trained, batch = build_model(config, 401).eval(), Batch.of([Example.of(np.arange(9), np.arange(9))])
    with torch.device("meta"):
        model = build_model(config, 401).eval()

    def gather(name):
        filled = [own for own, weight in model.named_parameters() if not weight.is_meta]
        held.append({own.partition("blocks.")[2].partition(".")[0] for own in (*filled, name) if "blocks." in own})
        return trained.get_parameter(name)

    with replica.Replica(model, trained, gather).filled():
        assert torch.equal(model.logits(batch), trained.logits(batch))
    assert set(map(frozenset, held)) == set(map(frozenset, ["", "0", "1", "2"]))
    assert all(weight.is_meta for weight in model.parameters())


def test_a_stop_cuts_the_scoring_short_and_the_run_resumes(runs):
    assert "Stopped by SIGTERM, with step 3 saved" in (runs / "stopped/logs/stops-0.txt").read_text()
    assert [row["step"] for row in steady(runs / "stopped") if "eval/choice/accuracy" in row] == [4]
    assert steady(runs / "stopped")[-1] == steady(runs / "decoder")[-1]


def test_scores_reach_the_journal_and_the_report(runs, tmp_path):
    assert scores_of(entries_of(runs / "decoder", "row")[-1]["row"]) == scores_of(steady(runs / "decoder")[-1])
    page = write_report(str(runs / "decoder"), tmp_path / "report.html").read_text()
    assert "choice: accuracy by character" in page and "cloze: perplexity" in page
