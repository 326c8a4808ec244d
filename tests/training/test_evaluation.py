import math
from dataclasses import replace

import pytest
import torch

from pipeline.config.load import open_run
from pipeline.shards.dataset import TRAIN, VALID
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from tests.support import RECURRENT, jsonl, make_texts, prepare_here
from tests.training import oracle, reference
from training.data.batch import Batch
from training.data.loader import validation_batches
from training.evaluation.held_out_loss import evaluate
from training.layers.state import RecurrentState
from training.models.coupled_model import CoupledModel


def evaluated(model, root, dataset=VALID, limit=None):
    _, run = open_run(root)
    return evaluate(model, Manifest.of(run), run, dataset, limit)


@pytest.fixture(scope="module")
def one_shard(tmp_path_factory):
    """Text in which a character is not a byte."""
    folder, texts = tmp_path_factory.mktemp("evaluation"), [f"{text} Größe" for text in make_texts(60)]
    (folder / "text.jsonl").write_bytes(jsonl(texts))
    shared = {"corpus": folder / "text.jsonl", "data__valid_fraction": 0, "data__shard_size": "1MB"}
    return lambda recipe: prepare_here(recipe, output=folder / recipe, **shared), texts


@pytest.mark.parametrize("recipe_name", ["gpt2", "llama", "t-dmca"])
def test_a_model_that_knows_nothing_scores_in_closed_form(one_shard, recipe_name):
    prepare, texts = one_shard
    trained = oracle.untrained(root := prepare(recipe_name))
    trained.model.embeddings.data.zero_()
    tokens = len(trained.tokenizer.encode([text.encode() for text in texts]).ids)
    ends = len(texts) if recipe_name != "t-dmca" else 2 * sum("\n" in text for text in texts)
    report = evaluated(trained.model, root, TRAIN)
    assert report["predictions"] == tokens + ends
    assert report["perplexity"] == pytest.approx(401, rel=1e-5)
    assert report["bits_per_byte"] == pytest.approx((tokens + ends) * math.log2(401) / len("".join(texts).encode()))


@torch.no_grad()
def test_a_longer_memory_reaches_across_strands(one_shard):
    root = one_shard[0]("transformer-xl")
    model = oracle.randomised(root, model__adaptive_cutoffs=None).model
    _, run = open_run(root)
    rows = [ExampleReader(Manifest.of(run), run, TRAIN).read(0, 0, row) for row in range(6)]
    ids, targets = (
        torch.tensor([t for row in rows for t in getattr(row, key).tolist()]) for key in ("tokens", "target_ids")
    )
    short = evaluated(model, root, TRAIN, limit=6)["loss"]
    model.memory_size = 1000
    states = reference.causal_states(model, ids)
    whole = torch.nn.functional.cross_entropy(reference.logits_of(model, states), targets).item()
    assert evaluated(model, root, TRAIN, limit=6)["loss"] == pytest.approx(whole, abs=1e-5)
    assert short != pytest.approx(whole, abs=1e-4)


@torch.no_grad()
def test_the_whole_validation_set_scores_as_in_training(prepared, recipe):
    """Two readers of the same examples, in different orders and batches."""
    root, changes = prepared(recipe), {"model__memory": 0} if recipe == "transformer-xl" else {}
    if recipe == "ulmfit":
        pytest.skip("`evaluate` carries its state past the strands' ends, as test_recurrent.py checks")
    model, (_, run), carried = oracle.randomised(root, **changes).model, open_run(root), RecurrentState()
    train = Manifest.of(run).config.train
    if isinstance(model, CoupledModel):  # It compares so many examples at once, as a validation does.
        reader = ExampleReader(Manifest.of(run), run, VALID)
        sizes = Manifest.of(run).dataset(VALID).rows[:, 0]
        examples = [reader.read(0, shard, row) for shard, size in enumerate(sizes) for row in range(size)]
        groups = (
            examples[start : start + train.eval_examples] for start in range(0, len(examples), train.eval_examples)
        )
        total = sum(model(Batch.of(group))[model.TERM].loss.item() for group in groups)
        assert evaluated(model, root)[model.TERM] == pytest.approx(total / len(examples), abs=1e-5)
        return
    layout = oracle.one_process(5 * Manifest.of(run).config.rows_together)
    batches = [batch for batch, _ in validation_batches(Manifest.of(run), run, 10**6, layout, rank=0)]
    total = sum(model(batch, carried)[model.TERM].loss.item() for batch in batches)
    report = evaluated(model, root)
    if recipe == "word2vec":  # A word that is alone in its line is not predicted.
        batches = [replace(batch, target_ids=batch.extras["word_target"]) for batch in batches]
    if recipe in ("quick-thoughts", "infersent", "use"):  # They predict for rows, and no token.
        assert report["predictions"] == sum(model.counts(batch)[model.TERM] for batch in batches) > 0
    else:
        assert report["predictions"] == sum(len(batch.target_ids) for batch in batches)
    assert report[model.TERM] == pytest.approx(total / report["predictions"], abs=1e-5)
    assert (report["bits_per_byte"] is None) == (model.TERM != "lm_loss" or recipe in RECURRENT)
