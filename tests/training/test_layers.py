from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.marks import SEQUENCE
from pipeline.samplers.example import Example
from training.data.batch import Batch
from training.layers import cross_entropy
from training.layers.attention import attend, attend_varlen
from training.layers.block import ACTIVATIONS
from training.layers.dropout import dropout
from training.layers.visibility import Visibility


def batch_of(rows):
    """`rows` lists the lengths of each row's sequences."""
    marks = [np.concatenate([[SEQUENCE] + [0] * (length - 1) for length in row]) for row in rows]
    return Batch.of([replace(Example.of(np.zeros_like(row), np.arange(0)), marks=row) for row in marks])


def plain_attention(query, key, value, offsets, left, right):
    """The definition, one sequence at a time. A side of -1 has no limit."""
    mixed = []
    for q, k, v in zip(*(part.split(offsets.diff().tolist()) for part in (query, key, value)), strict=True):
        scores = torch.einsum("iad,jad->aij", q, k) / q.shape[-1] ** 0.5
        ahead = torch.arange(len(q))[None] - torch.arange(len(q))[:, None]
        hidden = ((left >= 0) & (-ahead > left)) | ((right >= 0) & (ahead > right))
        mixed.append(torch.einsum("aij,jad->iad", scores.masked_fill(hidden, -torch.inf).softmax(-1), v))
    return torch.cat(mixed)


@pytest.mark.parametrize("rows", [[[9], [9]], [[9], [3], [1]], [[4, 5], [9]], [[2, 1, 6], [3, 2], [1]]])
@pytest.mark.parametrize("reach", [None, 2, 7, 8])
@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_matches_the_definition(rows, reach, causal):
    torch.manual_seed(0)
    batch = batch_of(rows)
    inputs = [torch.randn(len(batch.input_ids), 2, 8, requires_grad=True) for _ in range(3)]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # Fails if the call would leave the fused path.
        ours = attend(*inputs, Visibility(batch, causal), reach, dropout=0.0)
    expected = plain_attention(*inputs, batch.sequence_offsets, reach or -1, 0 if causal else reach or -1)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (ours, expected)))


@pytest.mark.parametrize("reach", [None, 2])
@pytest.mark.parametrize("causal", [False, True])
def test_the_cuda_kernel_is_asked_for_the_same_attention(monkeypatch, reach, causal):
    """The kernel needs a GPU. Its call is checked on `meta`, and its arguments by their documented meaning."""
    batch = batch_of([[2, 7], [5]])
    on_meta = [torch.empty(14, 2, 8, device="meta", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    mixed = attend_varlen(*on_meta, Visibility(batch.to(torch.device("meta")), causal), reach)
    assert mixed.shape == torch.autograd.grad(mixed.sum(), on_meta)[0].shape == (14, 2, 8)

    def by_definition(query, key, value, offsets, key_offsets, longest, longest_key, window_size):
        assert offsets.dtype == torch.int32 and offsets is key_offsets and min(longest, longest_key) >= 7
        return plain_attention(query, key, value, offsets, *window_size)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", by_definition)
    inputs = torch.randn(3, 14, 2, 8)
    visibility = Visibility(batch, causal)
    torch.testing.assert_close(attend_varlen(*inputs, visibility, reach), attend(*inputs, visibility, reach, 0.0))


@pytest.mark.parametrize("spread", [1, 60])
@pytest.mark.parametrize("with_bias", [True, False])
def test_chunked_cross_entropy_matches_torch(monkeypatch, spread, with_bias):
    monkeypatch.setitem(cross_entropy._CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(1000, 16) * spread, torch.randn(50, 16), torch.randn(50)][: 2 + with_bias]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    targets = torch.randint(50, (1000,))
    states, weight, *bias = (tensor.requires_grad_() for tensor in inputs)
    score = cross_entropy.vocabulary_loss(states, weight, bias[0] if bias else None, targets)
    assert torch.equal(score.hits, F.linear(*exact).argmax(1) == targets) and score.hits.any()
    ours = score.loss / 1000
    expected = F.cross_entropy(F.linear(*exact), targets)
    assert ours.item() == pytest.approx(expected.item(), rel=1e-6)
    gradients = [gradient.float() for gradient in torch.autograd.grad(expected, exact)]
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("targets", [0, 300])
def test_cross_entropy_in_bf16_and_in_parts_of_a_chunk_matches_torchs_autocast(monkeypatch, targets):
    monkeypatch.setattr(cross_entropy, "_CACHED_LOGITS", 7 * 50)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((targets, 16), (50, 16), (50,))]
    answers = torch.randint(50, (targets,))
    with torch.autocast("cpu", torch.bfloat16):
        ours = cross_entropy.vocabulary_loss(*inputs, answers).loss
        expected = F.cross_entropy(F.linear(*inputs), answers, reduction="sum")
    torch.testing.assert_close(ours, expected)
    gradients = [torch.autograd.grad(loss, inputs) for loss in (ours, expected)]
    torch.testing.assert_close(*gradients, rtol=2**-6, atol=2**-6)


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
