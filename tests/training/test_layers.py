import pytest
import torch
import torch.nn.functional as F

from training.layers import cross_entropy
from training.layers.dropout import dropout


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


def test_dropout_drops_independently_at_its_rate_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(200_001, 4)
    result = dropout(ones, 0.1, training=True)
    assert (result == 0).float().mean(0).tolist() == pytest.approx([0.1] * 4, abs=0.003)
    assert (result[:, :2] == 0).all(1).float().mean() == pytest.approx(0.01, abs=0.001)
    assert result.mean() == pytest.approx(1, abs=0.002)
    assert torch.equal(dropout(ones, 0.1, training=False), ones)
