"""Fine-tuning under the real DeepSpeed engine."""

import shutil
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from benchmarks.recurrent_transfer import STAGES
from launch.stages.forking import Origin, fork_config
from launch.stages.order import run_stages
from pipeline.config.load import open_run
from pipeline.config.render import as_yaml
from pipeline.run.folder import RunFolder
from pipeline.run.metrics import read_metrics
from pipeline.shards.manifest import Manifest
from tests.families import REMOVED
from tests.tasks import before_first_step, prepare_finetuning, pretrained, task_of
from tests.training import oracle
from tests.training.group import final_state, run_in_group
from training.checkpoints.folder import latest_checkpoint
from training.data.loader import Loader
from training.inference.load_model import load_trained
from training.phase import in_steps

pytestmark = pytest.mark.long

BASE = ["train.steps=8", "train.batch_size=4", "train.micro_batch_size=1", "train.lr=2e-3", "train.log_every=1"]
BASE += ["train.checkpoint_every=4", "train.keep_checkpoints=0", "train.warmup=0", "train.schedule=constant"]
NO_DROPOUT = "model.dropout=0"
# Each with its recipe, tasks and settings.
RUNS = {
    "mt-dnn": ("bert", ["pairs", "regress", "rank", "span"], ["recipe=mt-dnn"]),
    "layered": (
        "gpt2",
        ["choice"],
        [NO_DROPOUT, "finetune.lm_weight=0.5", "train.layer_decay=0.5", "train.unfreeze_over=0.75"],
    ),
    "features": ("modernbert", ["tag", "classify"], ["finetune.features=true"]),
    "writing": ("unilm", ["seq2seq"], []),
    "ulmfit": (
        "ulmfit",
        ["classify"],
        # A bias before batch norm has a gradient of mere rounding, of which a tiny epsilon would make whole steps.
        [
            *STAGES["ulmfit"],
            "train.micro_batch_size=2",
            "finetune.norm_group=2",
            "finetune.new_words=1",
            "train.steps=12",
            "train.optimizer.eps=1e-4",
        ],
    ),
    "siatl": (
        "siatl",
        ["classify"],
        [*STAGES["siatl"], NO_DROPOUT, "train.lr=2e-3", "train.steps=12", "finetune.lm_weight_decay=[0.5, 4]"],
    ),
    "patient": (
        "bert",
        ["classify"],
        ["train.steps=200", "train.eval_every=2", "train.early_stopping=3", "train.keep_checkpoints=1"],
    ),
}
RUNS = {name: run for name, run in RUNS.items() if run[0] not in REMOVED}


@pytest.fixture(scope="module")
def runs(prepared, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("finetuning"), {1: [], 2: []}
    for name, (recipe, kinds, settings) in RUNS.items():
        model = pretrained(prepared(recipe), folder / f"{name}-model", randomise=True)
        tasks = [task_of(kind, folder, count=7, valid_seed=1) for kind in kinds]
        config, run = open_run(prepare_finetuning(model, folder / name, tasks, *BASE, *settings))
        run.config.write_text(as_yaml(in_steps(config, Manifest.of(run))))
        shutil.rmtree(model)
        for processes, zero, resumes in ((2, 3, ""), (1, 0, ""), *[(1, 2, f"{name}-3")] * (name != "patient")):
            copy = shutil.copytree(run.root, folder / f"{name}-{zero}")
            start = resumes and f"{folder}/{resumes}/checkpoints/step-00000004"
            cases[processes].append(
                {"recipe": f"{copy}/config.yaml", "settings": [f"train.zero={zero}"], "checkpoint": start}
            )
    for processes in (2, 1):
        run_in_group(processes, cases[processes], folder)
    return folder


def losses(run):
    return [{key: row[key] for key in row if "loss" in key} for row in read_metrics(run / "metrics.jsonl")]


@pytest.mark.parametrize("name", [name for name in RUNS if name != "patient"])
def test_one_curve_on_any_layout_and_across_a_resume(runs, name):
    wanted = [pytest.approx(row, abs=1e-5) for row in losses(runs / f"{name}-3")]
    assert (
        len(wanted) == (12 if name in ("ulmfit", "siatl") else 8)
        and losses(runs / f"{name}-0") == wanted
        and losses(runs / f"{name}-2") == wanted[4:]
    )


def test_layer_wise_rates_and_unfreezing_match_a_plain_loop(runs):
    model, (_, run) = before_first_step(runs / "layered").whole, open_run(runs / "layered")
    loader, named = Loader(Manifest.of(run), run, 4, oracle.one_process(4), 0), dict(model.named_parameters())
    depth_of = {"blocks.1": 1, "blocks.0": 2, "tokens": 3, "positions": 3}
    depths = {name: next((depth for part, depth in depth_of.items() if part in name), 0) for name in named}
    optimizer = torch.optim.AdamW([{"params": [one], "weight_decay": 0.01 * (one.ndim > 1)} for one in named.values()])
    curve = []
    for step in range(8):
        for group, depth in zip(optimizer.param_groups, depths.values(), strict=True):
            group["lr"] = 2e-3 * 0.5**depth * (step >= 2 * depth)
        counts = model.counts(batch := loader.micro_batches(step)[0])
        (loss := sum(score.loss / counts[name] for name, score in model(batch).items())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    assert [row["loss"] for row in losses(runs / "layered-3")] == pytest.approx(curve, abs=1e-5)


def moved_by(runs, name, step):
    before, after = before_first_step(runs / name).flat_state(), load_trained(f"{runs}/{name}-3", step).flat_state()
    return {key for key in before if not torch.equal(before[key], after[key])}


@pytest.mark.needs("siatl")
def test_siatl_matches_three_plain_optimizers(runs):
    """An epoch has two steps."""
    model, (_, run) = before_first_step(runs / "siatl").whole, open_run(runs / "siatl")
    loader, body = Loader(Manifest.of(run), run, 4, oracle.one_process(4), 0), dict(model.lm.named_parameters())
    from_epoch = {
        5: torch.optim.SGD([body.pop("encoder.tokens.weight")], 1e-4),
        2: torch.optim.SGD(body.values(), 0.01),
        1: torch.optim.Adam(model.heads.parameters(), 2e-3),
    }
    curve = []
    for step in range(12):
        counts = model.counts(batch := loader.micro_batches(step)[0])
        task, own = (score.loss / counts[name] for name, score in model(replace(batch, epoch=0)).items())
        (loss := task + own * 0.5 ** min(1, step // 2 / 3)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in (one for epoch, one in from_epoch.items() if step // 2 + 1 >= epoch):
            optimizer.step()
        model.zero_grad()
        curve.append(loss.item())
    assert [row["loss"] for row in losses(runs / "siatl-3")] == pytest.approx(curve, abs=1e-5)
    assert ["encoder.tokens.weight" in moved_by(runs, "siatl", step) for step in (8, 12)] == [False, True]


@pytest.mark.needs("ulmfit")
def test_ulmfit_tunes_its_language_model_and_then_thaws_from_the_top(runs):
    assert [{"lm_loss", "classify_loss"} & {*row} for row in losses(runs / "ulmfit-3")] == [{"lm_loss"}] * 4 + [
        {"classify_loss"}
    ] * 8
    assert not any(key.startswith("heads") for key in moved_by(runs, "ulmfit", 4))
    states = [load_trained(f"{runs}/ulmfit-3", step).flat_state() for step in (4, 8, 12)]
    thawed = [
        {
            part
            for part in ("heads", "blocks.1", "blocks.0", "tokens")
            for key in first
            if part in key and not torch.equal(first[key], second[key])
        }
        for first, second in pairwise(states)
    ]
    assert thawed == [{"heads", "blocks.1"}, {"heads", "blocks.1", "blocks.0", "tokens"}]
    alone = load_trained(f"{runs}/ulmfit-0").flat_state()
    torch.testing.assert_close(alone["heads.0.first_norm.moments"], states[-1]["heads.0.first_norm.moments"])
    assert alone["heads.0.first_norm.steps"] == 8


def test_what_is_frozen_does_not_move(runs):
    assert {key.partition(".")[0] for key in moved_by(runs, "features", 8)} == {"heads", "mixes"}
    assert not any("exp_avg/lm." in name for name in final_state(runs / "features-3"))
    halfway = " ".join(moved_by(runs, "layered", 4))
    assert "blocks.1" in halfway and "blocks.0" not in halfway and "tokens" not in halfway


@pytest.mark.parametrize("zero", [0, 3])
def test_early_stopping_ends_the_run_and_takes_the_best_step(runs, zero):
    rows = [row for row in read_metrics(runs / f"patient-{zero}/metrics.jsonl") if "valid_loss" in row]
    best = max(rows, key=lambda row: row["valid_classify_accuracy"])
    assert rows[-1]["step"] == best["step"] + 6 < 200
    assert load_trained(f"{runs}/patient-{zero}").step == best["step"]


def test_a_fork_of_a_run_that_stopped_early_is_not_done(runs, tmp_path):
    config = fork_config(str(runs / "patient-0"), None, [f"output={tmp_path}/fork", "train.early_stopping=null"])
    run_stages(config, ["preprocess"])
    Origin(config).copy_to(config, Manifest.of(run := RunFolder.of(config)))
    progress = latest_checkpoint(run).marker.progress
    assert progress.best_step is None and not progress.is_done(config.train)
