"""Every recipe under the real DeepSpeed engine: one loss curve on any layout, and resuming."""

import shutil
from dataclasses import dataclass, field
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from pipeline import recipes
from pipeline.config.load import load_config
from pipeline.metrics import read_metrics
from pipeline.run_folder import open_run
from pipeline.shards.manifest import Manifest
from tests.support import settings
from tests.training import oracle
from tests.training.group import run_in_group
from training.checkpoint import Checkpoint
from training.data.loader import validation_batches
from training.layout import Layout

STAGES = range(4)
# The rate, the decay and the clipping are all strong enough to show in ten steps.
BASE = {
    "model__dropout": 0,
    "train__lr": 2e-3,
    "train__warmup": 2,
    "train__schedule": "linear",
    "train__clip": 0.5,
    "train__optimizer__weight_decay": 0.3,
    "train__micro_batch_size": 2,
    "train__checkpoint_every": 5,
}
RATES = [2e-3 * share for share in (0.5, 1, *(eighths / 8 for eighths in range(8, 0, -1)))]
DROPOUT = {"model__dropout": 0.1, "model__attention_dropout": 0.1}


@dataclass
class Case:
    name: str
    zero: int
    changes: dict = field(default_factory=dict)
    resumes: str = ""  # that case's step 5
    poison: int = 0


def cases_on(processes, recipe):
    cases = [Case(f"plain-{processes}-{zero}", zero) for zero in STAGES]
    if processes == 1:
        cases += [Case("dropout-1", 1, DROPOUT), Case("whole-batch", 1, {"train__micro_batch_size": 8})]
        return cases + [Case(f"moved-{zero}", 3 - zero, DROPOUT, f"dropout-2-{zero}") for zero in STAGES]
    for zero in STAGES:
        cases += [
            Case(f"dropout-2-{zero}", zero, DROPOUT),
            Case(f"resumed-{zero}", zero, DROPOUT, f"dropout-2-{zero}"),
            Case(f"bf16-{zero}", zero, {"train__precision": "bf16"}),
            Case(f"fp16-{zero}", zero, {"train__precision": "fp16"}),
        ]
    cases += [Case("fp16-resumed", 2, {"train__precision": "fp16"}, "fp16-2")]
    if recipe == "bert":
        cases += [Case(f"poisoned-{zero}", zero, {"train__precision": "fp16"}, poison=3) for zero in STAGES]
        cases += [Case("poisoned-resumed", 1, {"train__precision": "fp16"}, "poisoned-1")]
    return cases


@pytest.fixture(scope="module")
def runs(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("promises")
    for processes in (2, 1):
        jobs = []
        for recipe in recipes.names():
            for case in cases_on(processes, recipe):
                output = shutil.copytree(prepared(recipe), folder / recipe / case.name)
                jobs.append(
                    {
                        "recipe": recipe,
                        "settings": settings(recipe, output=output, train__zero=case.zero, **(BASE | case.changes)),
                        "checkpoint": case.resumes and f"{folder}/{recipe}/{case.resumes}/checkpoints/step-00000005",
                        "poison": case.poison,
                    }
                )
        run_in_group(processes, jobs, folder)
    return folder


def curve(run, key="loss"):
    return [row[key] for row in read_metrics(run / "metrics.jsonl") if key in row]


def final_state(run):
    parts = sorted((run / "checkpoints" / "step-00000010").glob("*.safetensors"))
    return {name: tensor for part in parts for name, tensor in load_file(part).items()}


def assert_identical(first, second):
    assert curve(first)[-5:] == curve(second)[-5:]
    torch.testing.assert_close(final_state(first), final_state(second), rtol=0, atol=0)


@pytest.fixture
def plain_torch(prepared, recipe):
    return curves_by_plain_torch(prepared(recipe), recipe)


@cache
def curves_by_plain_torch(root, recipe):
    config = load_config(recipe, settings(recipe, **BASE))
    model = oracle.in_transformers(oracle.untrained(root, config), root.parent / "oracle")
    losses, norms = oracle.plain_loop(
        model, [oracle.whole_batch(root, step) for step in range(10)], RATES, config.train
    )
    assert losses[-1] < losses[0] - 0.1 and min(norms) > config.train.clip
    _, run = open_run(root)
    layout = Layout(device="cpu", processes=1, zero=0, precision="fp32", micro_batch_size=13)
    ((valid, _),) = validation_batches(Manifest.of(run), run, 13, layout, rank=0)
    return {"loss": losses, "grad_norm": norms, "valid_loss": [oracle.their_loss(model, valid).item()]}


@pytest.mark.parametrize("name", [f"plain-{count}-{zero}" for count in (1, 2) for zero in STAGES] + ["whole-batch"])
def test_fp32_agrees_with_a_plain_torch_loop(runs, recipe, plain_torch, name):
    for key, expected in plain_torch.items():
        assert curve(runs / recipe / name, key) == pytest.approx(expected, abs=1e-5, rel=0), key
    assert curve(runs / recipe / name, "lr") == pytest.approx(RATES)


@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("fp16", 1e-3)])
def test_mixed_precision_follows_fp32(runs, recipe, plain_torch, zero, precision, tolerance):
    run = runs / recipe / f"{precision}-{zero}"
    assert curve(run) == pytest.approx(plain_torch["loss"], abs=tolerance)
    assert curve(run, "grad_norm") == pytest.approx(plain_torch["grad_norm"], rel=5 * tolerance)
    assert curve(run) != curve(runs / recipe / f"plain-2-{zero}")
    assert {tensor.dtype for tensor in final_state(run).values()} == {torch.float32}


@pytest.mark.parametrize("zero", STAGES)
def test_dropout_does_not_depend_on_the_layout(runs, recipe, zero):
    expected = curve(runs / recipe / "dropout-1")
    assert curve(runs / recipe / f"dropout-2-{zero}") == pytest.approx(expected, abs=1e-5, rel=0)
    assert expected != pytest.approx(curve(runs / recipe / "plain-1-1"), abs=1e-3)


@pytest.mark.parametrize("zero", STAGES)
def test_resuming_on_the_same_layout_is_bit_identical(runs, recipe, zero):
    assert curve(runs / recipe / f"resumed-{zero}", "step") == [6, 7, 8, 9, 10]
    assert_identical(runs / recipe / f"resumed-{zero}", runs / recipe / f"dropout-2-{zero}")


def test_resuming_in_fp16_is_bit_identical(runs, recipe):
    assert_identical(runs / recipe / "fp16-resumed", runs / recipe / "fp16-2")


@pytest.mark.parametrize("zero", STAGES)
def test_resuming_on_another_layout_keeps_the_curve(runs, recipe, zero):
    moved, stayed = runs / recipe / f"moved-{zero}", runs / recipe / f"dropout-2-{zero}"
    assert curve(moved) == pytest.approx(curve(stayed)[5:], abs=1e-5, rel=0)
    assert curve(moved, "tokens") == curve(stayed, "tokens")[5:]


@pytest.mark.parametrize("zero", STAGES)
def test_an_overflow_on_one_process_skips_the_step_on_all(runs, zero):
    run = runs / "bert" / f"poisoned-{zero}"
    progress = Checkpoint.open(run / "checkpoints" / "step-00000010").marker.progress
    assert [norm is None for norm in curve(run, "grad_norm")] == [step == 3 for step in range(1, 11)]
    assert (progress.skipped_steps, progress.loss_scale) == (1, 2**15)
    assert curve(run)[3:] == pytest.approx(curve(runs / "bert" / "poisoned-0")[3:], abs=1e-3)


def test_the_loss_scale_survives_a_resume(runs):
    assert_identical(runs / "bert" / "poisoned-resumed", runs / "bert" / "poisoned-1")


def test_the_processes_share_the_writing(runs):
    sizes = [file.size for file in Checkpoint.open(runs / "bert/plain-2-3/checkpoints/step-00000010").marker.files]
    assert len(sizes) == 2 and min(sizes) > 0.8 * max(sizes)
