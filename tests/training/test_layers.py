from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from training.data.batch import Batch
from training.layers import cross_entropy, regions
from training.layers.block import ACTIVATIONS
from training.layers.dropout import FusedDropout, dropout
from training.layers.embedding import Embedding
from training.layers.linear import TokenLinear, usual_rows
from training.layers.norms import LayerNorm, RMSNorm


@pytest.mark.parametrize("spread", [1, 60])
@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
def test_chunked_cross_entropy_matches_torch(monkeypatch, spread, with_bias, compiled):
    monkeypatch.setitem(cross_entropy.CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setattr(regions, "BACKEND", "aot_eager")
    torch.manual_seed(0)
    inputs = [torch.randn(1000, 16) * spread, torch.randn(50, 16), torch.randn(50)][: 2 + with_bias]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    targets = torch.randint(50, (1000,))
    states, weight, *bias = (tensor.requires_grad_() for tensor in inputs)
    with regions.compiling(1000) if compiled else nullcontext():
        score = cross_entropy.vocabulary_loss(states, weight, bias[0] if bias else None, targets)
    assert torch.equal(score.hits, F.linear(*exact).argmax(1) == targets) and score.hits.any()
    ours = score.loss / 1000
    expected = F.cross_entropy(F.linear(*exact), targets)
    assert ours.item() == pytest.approx(expected.item(), rel=1e-6)
    gradients = [gradient.float() for gradient in torch.autograd.grad(expected, exact)]
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("targets", [0, 300])
def test_cross_entropy_in_bf16_and_in_parts_of_a_chunk_matches_torchs_autocast(monkeypatch, targets):
    monkeypatch.setitem(cross_entropy.PART_LOGITS, "cpu", 7 * 50)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((targets, 16), (50, 16), (50,))]
    answers = torch.randint(50, (targets,))
    with torch.autocast("cpu", torch.bfloat16):
        ours = cross_entropy.vocabulary_loss(*inputs, answers).loss
        expected = F.cross_entropy(F.linear(*inputs), answers, reduction="sum")
    torch.testing.assert_close(ours, expected)
    gradients = [torch.autograd.grad(loss, inputs) for loss in (ours, expected)]
    torch.testing.assert_close(*gradients, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("rows", [0, 7, 301, 1024])
def test_filling_up_the_rows_changes_no_product_and_no_gradient(rows):
    torch.manual_seed(0)
    layer, states, pull = TokenLinear(16, 24), torch.randn(rows, 16, requires_grad=True), torch.randn(rows, 24)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        results = layer(states), F.linear(states, layer.weight, layer.bias)
    torch.testing.assert_close(*results)
    inputs = [states, *layer.parameters()]
    ours, expected = ([one.bfloat16() for one in torch.autograd.grad(result, inputs, pull)] for result in results)
    torch.testing.assert_close(ours, expected)


def test_rows_in_bf16_come_in_few_sizes_with_little_waste():
    with torch.autocast("cpu", torch.bfloat16):
        sizes = {rows: usual_rows(rows, torch.device("cpu")) for rows in range(1025, 2049)}
    assert len(set(sizes.values())) == 16 and all(rows <= size < rows * 1.0625 for rows, size in sizes.items())
    assert usual_rows(1025, torch.device("cpu")) == 1025


def test_the_faster_gelu_errs_as_little_as_bf16_does():
    values = torch.linspace(-8, 8, 10_001).bfloat16()
    exact = F.gelu(values.double(), approximate="tanh")
    assert ((ACTIVATIONS["gelu_tanh"](values) - exact).abs() <= 5e-4 + exact.abs() * 2**-8).all()


def test_dropout_drops_independently_at_its_rate_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(200_001, 4)
    result = dropout(ones, 0.1, training=True)
    assert (result == 0).float().mean(0).tolist() == pytest.approx([0.1] * 4, abs=0.003)
    assert (result[:, :2] == 0).all(1).float().mean() == pytest.approx(0.01, abs=0.001)
    assert result.mean() == pytest.approx(1, abs=0.002)
    assert torch.equal(dropout(ones, 0.1, training=False), ones)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_hashed_dropout_cannot_be_told_from_independent_draws(rate):
    torch.manual_seed(0)
    layer, ones = FusedDropout(rate), torch.ones(4096, 1024)
    keys = Batch.of_grid(torch.zeros(32, 128)).with_token_keys(step_key=1, first_row=0).token_keys
    first, second = (layer(ones, layer.draw(ones, keys, use)) for use in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    first, second = (((result == 0).float() - rate) / (rate * (1 - rate)) ** 0.5 for result in (first, second))

    def is_normal(scores):
        return abs(scores.mean()) < 4 / len(scores) ** 0.5 and abs(scores.std() - 1) < 0.1 and scores.abs().max() < 6

    def pairs(matrix):
        return matrix[*torch.triu_indices(*matrix.shape, 1)]

    assert is_normal(first.sum(0) / 64) and is_normal(first.sum(1) / 32) and is_normal((first * second).sum(0) / 64)
    assert is_normal(pairs(first.T @ first) / 64) and is_normal(pairs(first[:1024] @ first[:1024].T) / 32)
    assert layer.eval().draw(ones, keys) is None and layer(ones, None) is ones


@pytest.mark.parametrize("kind", [LayerNorm, RMSNorm, Embedding])
def test_a_gradient_in_bf16_is_summed_over_the_tokens_in_fp32(kind):
    torch.manual_seed(0)
    layer = (Embedding(3, 16) if kind is Embedding else kind(16, 1e-5)).bfloat16()
    inputs = torch.randint(2, (8192,)) if kind is Embedding else (torch.randn(8192, 16) + torch.arange(16)).bfloat16()
    pull = (torch.randn(8192, 16) + 1).bfloat16()
    found = torch.autograd.grad(layer(inputs), list(layer.parameters()), pull)
    exact = kind.__base__.forward(layer.double(), inputs if kind is Embedding else inputs.double())
    expected = torch.autograd.grad(exact, list(layer.parameters()), pull.double())
    torch.testing.assert_close([one.double() for one in found], list(expected), rtol=2**-8, atol=0)


def test_cross_entropy_in_fp16_does_not_overflow_on_many_targets():
    states, weight = torch.ones(70_000, 8), torch.zeros(64, 8, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss = cross_entropy.vocabulary_loss(states, weight, None, torch.zeros(70_000, dtype=torch.int64)).loss
    (gradient,) = torch.autograd.grad(loss / 70_000, weight)
    assert gradient[:2, 0].tolist() == pytest.approx([1 / 64 - 1, 1 / 64], rel=1e-3)
