"""What each model may and may not see, and the models that transformers has no class for."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from pipeline.config.load import open_run
from pipeline.sampling.example import Example
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from tests.support import RECURRENT, SENTENCE_ENCODERS, TABLES
from tests.training import oracle, reference
from training.data.batch import Batch
from training.layers.state import RecurrentState
from training.monitoring.flops import model_flops

CAUSAL = ("gpt", "gpt2", "llama", "transformer-xl", "t-dmca", "ulmfit", "siatl", "elmo")
PLAIN_SOFTMAX = {"model__adaptive_cutoffs": None}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def all_predicted(*rows, continues=False):
    return Batch.of([Example.of(np.array(row), np.arange(len(row))) for row in rows], continues)


def may_see(recipe, batch, position):
    """[targets]: whose prediction may depend on the input at `position`, by each method's paper."""
    targets = batch.target_indices
    start, end = next(pair for pair in pairwise(batch.sequence_offsets.tolist()) if pair[1] > position)
    inside = (start <= targets) & (targets < end)
    if recipe in CAUSAL:
        return inside & (targets >= position)
    if recipe == "cove" and not batch.segment_ids[position]:  # The target is the next sequence.
        return batch.sequence_of(targets) == batch.sequence_of(torch.tensor(position)) + 1
    if recipe == "cove":
        return inside & (targets >= position)
    if recipe == "xlnet":
        return inside & (batch.levels[targets] > batch.levels[position])
    if recipe == "unilm":
        visible = oracle.unilm_visibility(batch.segment_ids[start:end])
        return inside & visible[(targets - start).clamp(0, end - start - 1), position - start]
    return inside


def has_every_case(recipe, batch):
    """Whether a batch has all of UniLM's masks, or a row in which ModernBERT must keep documents apart."""
    if recipe == "unilm":
        return set(batch.labels["mode_label"].tolist()) == {0, 1, 2, 3}
    return recipe != "modernbert" or len(batch.sequence_offsets) > len(batch.row_offsets)


@torch.no_grad()
def test_no_prediction_sees_what_its_method_hides(prepared, recipe):
    """Every input of several rows is changed in turn."""
    if recipe in TABLES:
        pytest.skip("Their examples list each prediction's inputs, which test_tables.py holds to the same")
    if recipe in SENTENCE_ENCODERS:
        pytest.skip("They predict from vectors, which test_sentences.py holds to the same")
    if recipe == "contrastive":
        pytest.skip("It predicts from vectors, which test_contrastive_model.py holds to the same")
    changes = {"modernbert": {"model__local_window": "null"}, "t-dmca": {"model__block_size": "null"}}.get(recipe, {})
    model = oracle.randomised(prepared(recipe), **changes).model
    size = 12 if recipe == "unilm" else 4
    batches = (oracle.whole_batch(prepared(recipe), step=step, batch_size=size) for step in range(1, 20))
    batch = next(batch for batch in batches if has_every_case(recipe, batch))
    if recipe in RECURRENT:  # Else a word fades from the state, or its spelling outweighs its id.
        batch = replace(batch, extras={})
        for name, bias in model.named_parameters():
            if name.endswith(("gate_bias", "ahead.bias", "back.bias", "blocks.0.bias", "blocks.1.bias")):
                bias.view(-1, 4, len(bias) // (8 if "gate" in name else 4))[:, 1] = 3
    before = model.logits(batch)
    assert torch.equal(model.logits(replace(batch, target_ids=batch.target_ids.flip(0), labels={})), before)
    for position in range(0, len(batch.input_ids), 3 if recipe == "unilm" else 1):
        changed = batch.input_ids.clone()
        changed[position] = 100 + (changed[position] == 100)
        moved = (model.logits(replace(batch, input_ids=changed)) != before).any(1)
        assert torch.equal(moved, may_see(recipe, batch, position)), position


@pytest.mark.parametrize(
    ("recipe_name", "changes"),
    [
        ("transformer-xl", PLAIN_SOFTMAX),
        ("transformer-xl", PLAIN_SOFTMAX | {"model__norm": "pre"}),
        ("t-dmca", {}),
        ("t-dmca", {"model__compression": 4, "model__layers": 4, "model__block_size": 64}),
        ("gpt2", {"model__positions": "sinusoidal", "model__position_init_std": "null"}),
    ],
)
@torch.no_grad()
def test_causal_models_match_their_definitions(prepared, recipe_name, changes):
    model = oracle.randomised(prepared(recipe_name), **changes).model
    rows = [torch.randint(400, (length,)) for length in (47, 1, 20, 30)]
    expected = torch.cat([reference.logits_of(model, reference.causal_states(model, row)) for row in rows])
    assert_close(model.logits(all_predicted(*(row.tolist() for row in rows))), expected)


def test_a_batch_with_no_target_has_a_finite_loss_and_every_gradient(prepared, recipe):
    _, run = open_run(prepared(recipe))
    reader, model = ExampleReader(Manifest.of(run), run, TRAIN), oracle.untrained(prepared(recipe)).model
    batch = Batch.of([reader.read(0, 0, row).without_targets() for row in range(2)])
    losses = [score.loss for score in model(batch, RecurrentState()).values()]
    sum(losses).backward()
    assert not any(losses) and not any(model.counts(batch).values())
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_model_runs_in_sixteen_bits(prepared, recipe, dtype):
    model, results = oracle.untrained(prepared(recipe), randomise=recipe in TABLES).model, []  # Zeros round to zeros.
    for enabled in (False, True):
        carried = RecurrentState()
        for step in range(2):
            with torch.autocast("cpu", dtype, enabled):
                scores = model(oracle.whole_batch(prepared(recipe), step, 2), carried)
        loss = sum(score.loss for score in scores.values())
        results.append([loss, torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))])
    torch.testing.assert_close(*results, rtol=1e-2, atol=0)
    assert (results[0] == results[1]) == (recipe == "quick-thoughts")  # It has only GRUs and scores, both in fp32.


def test_no_model_waits_for_its_device(prepared, recipe):
    """On `meta`, reading a value fails, and so does a tensor that was made on the wrong device."""
    model, carried = oracle.randomised(prepared(recipe)).model.train(), RecurrentState()
    model(oracle.whole_batch(prepared(recipe)), RecurrentState())  # Adaptive softmax takes its ranks to the host once.
    model.to("meta")
    for step in range(2):
        scores = model(oracle.whole_batch(prepared(recipe), step).to(torch.device("meta")), carried)
        sum(score.loss for score in scores.values()).backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("name", ["gpt2", "llama", "modernbert", "bert"])
def test_model_flops_match_the_closed_form(prepared, name):
    """In bf16, whose filler must not count, and nor must the 47 words that fill up the vocabulary."""
    model, batch = oracle.untrained(prepared(name)).model, oracle.whole_batch(prepared(name), batch_size=7)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), model_flops(model, batch) as flops:
        model(batch)
    width, tokens, targets = 32, len(batch.input_ids), len(batch.target_ids)
    lengths, starts = batch.sequence_offsets.diff().tolist(), 7 * (name == "bert")
    after_attention = width**2 + (3 if name in ("llama", "modernbert") else 2) * width * 48
    weights = 2 * 3 * width**2 * tokens + after_attention * (tokens + targets + starts) + width * 401 * targets
    weights += width**2 * targets * ("bert" in name) + (width**2 + 2 * width) * starts
    pairs = [sum(length**2 for length in lengths)] * 2
    if name == "modernbert":  # Its second layer sees four tokens to each side.
        pairs[1] = sum(abs(i - j) <= 4 for length in lengths for i in range(length) for j in range(length))
    assert flops.total == 6 * weights + 12 * width * sum(pairs)
