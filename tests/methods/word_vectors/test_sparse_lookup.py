"""The lookups and the sampling loss, by the CPU's kernels and by the operators that a GPU runs, against autograd."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from training.methods.word_vectors import cpu_kernels, sparse_lookup
from training.methods.word_vectors.sparse_lookup import bag_means, sampling_loss

WORDS = 101


@pytest.fixture(params=["kernels", "operators"])
def either_path(request, monkeypatch):
    if request.param == "operators":
        monkeypatch.setattr(sparse_lookup, "_suits_cpu_kernels", lambda _: False)


def problem(predictions, width, scale=1):
    """Two tables, and bags, targets and negatives of which some are -1."""
    generator = torch.Generator().manual_seed(width)

    def ids(least, beyond, *shape):
        return torch.randint(least, beyond, shape, generator=generator)

    tables = [(scale * torch.randn(WORDS, width, generator=generator)).requires_grad_() for _ in range(2)]
    sizes, targets, negatives = ids(1, 6, predictions), ids(-20, WORDS, predictions), ids(-20, WORDS, predictions, 3)
    return *tables, ids(0, WORDS, int(sizes.sum())), sizes, targets.clamp(min=-1), negatives.clamp(min=-1)


def ours(words, outputs, inputs, sizes, targets, negatives):
    loss = sampling_loss(bag_means(words, inputs, sizes), outputs, targets, negatives)
    return loss.detach(), *torch.autograd.grad(loss / 7, (words, outputs))


def by_autograd(words, outputs, inputs, sizes, targets, negatives):
    states = F.embedding_bag(inputs, words.double(), sizes.cumsum(0) - sizes, mode="mean")
    noise = F.logsigmoid(-(outputs.double()[negatives] * states[:, None]).sum(2)) * (negatives >= 0)
    loss = -(F.logsigmoid((outputs.double()[targets] * states).sum(1)) + noise.sum(1))[targets >= 0].sum()
    return loss.detach().float(), *torch.autograd.grad(loss / 7, (words, outputs))


@pytest.mark.parametrize(("predictions", "width", "scale"), [(90, 1, 1), (90, 100, 0.3), (9, 300, 0.1), (40, 2, 30)])
def test_the_loss_and_both_gradients_are_autograds(either_path, predictions, width, scale):
    given = problem(predictions, width, scale)
    torch.testing.assert_close(ours(*given), by_autograd(*given))


def test_a_batch_without_predictions_has_no_loss_and_no_gradient(either_path):
    assert not any(result.any() for result in ours(*problem(0, 8)))


def test_a_weight_that_is_not_finite_shows_in_the_loss_and_the_gradients(either_path):
    given = problem(90, 8)
    given[1].data[given[4].max()] = torch.nan
    assert all(result.isnan().any() for result in ours(*given))


def test_a_word_beyond_the_table_is_an_error(either_path):
    with pytest.raises(IndexError):
        sampling_loss(torch.ones(1, 4), torch.ones(3, 4), torch.tensor([1]), torch.tensor([[3]]))


@pytest.mark.parametrize("threads", [2, 3, 9])
def test_no_bit_depends_on_the_number_of_threads(threads):
    given = problem(200, 50)
    alone = ours(*given)
    with (
        mock.patch.object(cpu_kernels, "_LEAST_VALUES_FOR_A_THREAD", 1),
        mock.patch.object(torch, "get_num_threads", return_value=threads) as asked,
    ):
        torch.testing.assert_close(ours(*given), alone, rtol=0, atol=0)
    assert asked.call_count == 3
