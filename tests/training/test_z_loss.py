from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from pipeline.config.load import load_config, open_run
from pipeline.errors import InputError
from pipeline.shards.manifest import Manifest
from tests.support import SENTENCE_ENCODERS, TABLES
from training.data.loader import Loader
from training.distributed.parallel_config import ParallelConfig
from training.layers import cross_entropy, regions
from training.layers.state import RecurrentState
from training.models.build import build_model


@pytest.mark.parametrize(("compiled", "in_bf16"), [(False, False), (True, False), (False, True)])
def test_the_value_and_the_gradient_are_plain_torchs(monkeypatch, compiled, in_bf16):
    monkeypatch.setitem(cross_entropy.CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setitem(cross_entropy.PART_LOGITS, "cpu", 70 * 50)
    monkeypatch.setattr(regions, "BACKEND", "aot_eager")
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((600, 16), (50, 16), (50,))]
    targets = torch.randint(50, (600,))
    with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
        with regions.compiling(600) if compiled else nullcontext():
            score = cross_entropy.vocabulary_loss(*inputs, targets, 0.05)
        logits = F.linear(*inputs).float()
    plain, z_loss = F.cross_entropy(logits, targets), 0.05 * logits.logsumexp(1).square().mean()
    torch.testing.assert_close([score.loss / 600, score.z_loss / 600], [plain, z_loss])
    gradients = [torch.autograd.grad(loss, inputs) for loss in (score.loss, 600 * (plain + z_loss))]
    torch.testing.assert_close(
        *gradients, **{"rtol": 2**-6, "atol": 2**-4} if in_bf16 else {"rtol": 1e-4, "atol": 1e-5}
    )


def test_a_model_has_it_in_training_alone_or_else_refuses_it(prepared, recipe):
    config, run = open_run(prepared(recipe))
    if recipe in (*SENTENCE_ENCODERS, *TABLES, "contrastive", "elmo", "transformer-xl"):
        with pytest.raises(InputError, match="one softmax over its whole vocabulary"):
            load_config(str(run.config), ["train.z_loss=1e-4"])
        if recipe != "elmo":
            return
    config = load_config(str(run.config), ["train.z_loss=1e-4", *["model.softmax=full"] * (recipe == "elmo")])
    manifest, layout = (
        Manifest.of(run),
        ParallelConfig(device="cpu", processes=1, zero=0, precision="fp32", micro_batch_size=2),
    )
    model = build_model(config.in_phases[0], manifest.load_tokenizer(run).vocab_size)
    model.attach_data(manifest, run)
    batch = Loader(manifest, run, 2, layout, 0).micro_batches(0)[0]
    with torch.no_grad():
        assert model.train()(batch, RecurrentState())[model.TERM].z_loss > 0
        assert model.eval()(batch, RecurrentState())[model.TERM].z_loss is None
