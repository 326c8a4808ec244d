"""Compiled regions, as Dynamo traces them. `test_compiled_runs.py` has whole runs, and Inductor."""

from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._inductor import compile_fx
from torch._subclasses import FakeTensorMode

from pipeline.config.load import open_run
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from tests.support import TRANSFORMERS, dropouts
from tests.training import oracle
from training.data.batch import Batch
from training.data.loader import Loader
from training.layers import regions
from training.layers.state import RecurrentState
from training.models.coupled_model import CoupledModel


@pytest.fixture
def counter(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(regions, "BACKEND", CompileCounter())
    return regions.BACKEND


def loss_and_gradients(model, batch, compiled):
    torch.manual_seed(0)
    with regions.compiling(256) if compiled else nullcontext(), torch.autocast("cpu", torch.bfloat16):
        loss = sum(score.loss for score in model(batch, RecurrentState()).values())
    return loss, torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_no_batch_after_the_first_compiles_anything(prepared, counter, name):
    """A graph break would raise. The batches differ in size, and the last has no target."""
    root, graphs = prepared(name), []
    model, (_, run) = oracle.randomised(root, **dropouts(name, 0.1)).model.train(), open_run(root)
    reader = ExampleReader(Manifest.of(run), run, TRAIN)
    batches = [oracle.whole_batch(root, step, rows) for step, rows in enumerate((8, 2, 8, 4, 16, 6, 1, 3, 5))]
    for batch in [*batches, Batch.of([reader.read(0, 0, row).without_targets() for row in range(2)])]:
        loss_and_gradients(model, batch, True)
        graphs.append(counter.frame_count)
    assert graphs == graphs[:1] * 10 and 3 <= graphs[0] <= 11
    found, expected = (loss_and_gradients(model, batches[0], compiled) for compiled in (True, False))
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.02)


def test_all_blocks_share_their_graphs(prepared, counter):
    graphs = []
    for layers in (2, 6):
        model = oracle.randomised(prepared("modernbert"), model__layers=layers).model.train()
        loss_and_gradients(model, oracle.whole_batch(prepared("modernbert")), True)
        graphs.append(counter.frame_count)
    # The embeddings, before attention without a norm and with one, after it, the last norm, the head and the softmax.
    assert graphs == [7, 7]


def test_code_for_a_gpu_checks_the_alignment_of_weights_too():
    with FakeTensorMode():
        weight = torch.empty(64, device="cuda")
    assert not compile_fx.get_input_idxs_to_check([weight], [0])
    with regions.compiling(256):
        assert compile_fx.get_input_idxs_to_check([weight], [0]) == [0]


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_dropout_does_not_depend_on_the_micro_batch(prepared, name):
    _, run = open_run(prepared(name))
    model = oracle.randomised(prepared(name), model__dropout=0.3).model.train()

    def loss_of(size, step_key):
        batches = Loader(Manifest.of(run), run, 8, oracle.one_process(size), 0).micro_batches(0)
        keyed = [batch.with_token_keys(step_key, index * size) for index, batch in batches.items()]
        if isinstance(model, CoupledModel):
            vectors, tags = (torch.cat(list(map(part, keyed))) for part in (model.encode, model.tags))
            return model.compare(vectors, tags, slice(0, len(vectors)))[model.TERM].loss.item()
        return sum(score.loss for batch in keyed for score in model(batch, RecurrentState()).values()).item()

    assert loss_of(2, step_key=0) == pytest.approx(loss_of(8, step_key=0), rel=1e-5)
    assert loss_of(8, step_key=1) != pytest.approx(loss_of(8, step_key=0), rel=1e-4)
