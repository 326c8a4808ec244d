from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import transformers

from pipeline.config.load import load_config
from pipeline.errors import InputError
from pipeline.run_folder import open_run
from tests.support import settings
from tests.tokenizer_zoo import KINDS
from tests.training import oracle
from training.export.folder import export_model
from training.fill_mask import fill_masks
from training.models import build_model
from training.trained import Trained, load_trained


@pytest.mark.parametrize(
    ("recipe_name", "changes"),
    [
        ("bert", {}),
        ("bert", {"model__activation": "relu", "model__heads": 4}),
        ("modernbert", {}),
        ("modernbert", {"model__layers": 4, "model__rotary_base": 160_000, "model__local_rotary_base": 50}),
        ("modernbert", {"model__layers": 3, "model__global_every": 2, "model__bias": True}),
        ("modernbert", {"model__local_window": "null"}),
    ],
)
def test_logits_match_transformers_after_export(prepared, tmp_path, recipe_name, changes):
    root = prepared(recipe_name)
    trained = oracle.untrained(root, load_config(recipe_name, settings(recipe_name, **changes)), randomise=True)
    theirs = oracle.in_transformers(trained, tmp_path / "export")
    batch = oracle.whole_batch(root, batch_size=32)
    assert len(set(batch.sequence_offsets.diff().tolist())) > 1
    assert type(theirs).__name__ == {"bert": "BertForPreTraining", "modernbert": "ModernBertForMaskedLM"}[recipe_name]
    with torch.no_grad():
        ours = trained.model.logits(batch)
        torch.testing.assert_close(ours, oracle.their_logits(theirs, batch), atol=1e-5, rtol=0)
        torch.testing.assert_close(load_trained(str(tmp_path / "export")).model.logits(batch), ours, atol=0, rtol=0)
    assert str(root.parent) not in "".join(path.read_text() for path in (tmp_path / "export").glob("*.json"))


def test_base_sizes_have_the_published_parameters():
    with torch.device("meta"):
        bert, modern = (
            build_model(load_config("bert", ["data.seq_len=512"]), 30522),
            build_model(load_config("modernbert"), 50368),
        )
        theirs = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig())
    assert sum(p.numel() for part in (bert.encoder, bert.pair_head[0]) for p in part.parameters()) == 109_482_240
    assert sum(parameter.numel() for parameter in modern.parameters()) == theirs.num_parameters()


def test_no_prediction_sees_what_its_method_hides(prepared, recipe):
    root = prepared(recipe)
    model, batch = oracle.untrained(root, randomise=True).model, oracle.whole_batch(root, batch_size=16)
    assert recipe != "modernbert" or len(batch.sequence_offsets) > len(batch.row_offsets)
    with torch.no_grad():
        before, _ = model.logits(batch)
        answers = replace(batch, target_ids=batch.target_ids.flip(0), labels={})
        assert torch.equal(model.logits(answers)[0], before)
        for start, end in pairwise(batch.sequence_offsets.tolist()):
            changed = batch.input_ids.clone()
            changed[end - 1] = 100
            moved = (model.logits(replace(batch, input_ids=changed))[0] != before).any(1)
            assert torch.equal(moved, (start <= batch.target_indices) & (batch.target_indices < end))


def test_a_batch_with_no_target_has_a_finite_loss_and_every_gradient(prepared, recipe):
    root = prepared(recipe)
    model, batch = oracle.untrained(root).model, oracle.whole_batch(root)
    losses = model(replace(batch, target_indices=batch.target_indices[:0], target_ids=batch.target_ids[:0]))
    sum(losses.values()).backward()
    assert losses["mlm_loss"] == 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def exported_with(tokenizer, folder, recipe_name="bert"):
    config = load_config(recipe_name, settings(recipe_name))
    trained = Trained(config, 0, build_model(config, tokenizer.vocab_size).eval(), tokenizer)
    export_model(trained, folder)
    return trained


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "given-unigram"])
def test_the_exported_tokenizer_gives_our_ids_on_real_text(tokenizers_by_kind, real_texts, kind, tmp_path):
    tokenizer, _ = tokenizers_by_kind(kind)
    exported_with(tokenizer, tmp_path)
    # The two libraries differ on some of NFKC's rarer rules, which only a given SentencePiece model has.
    texts = real_texts[60:75] if kind == "given-bpe" else real_texts[1::3]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    specials = tokenizer.specials
    for text in texts:
        assert theirs(text)["input_ids"] == [
            specials.cls,
            *tokenizer.encode([text.encode()]).ids.tolist(),
            specials.sep,
        ]


@pytest.mark.parametrize("kind", ["bpe-lowercase", "unigram", "given-bpe", "vocab.txt", "FacebookAI/roberta-base"])
def test_prompts_are_read_as_training_examples_are(tokenizers_by_kind, kind, recipe, tmp_path):
    tokenizer, ids = tokenizers_by_kind(kind)
    trained = exported_with(tokenizer, tmp_path, recipe)
    theirs, specials = transformers.AutoTokenizer.from_pretrained(tmp_path), tokenizer.specials
    expected = [specials.cls, *ids("If the class is the object."), specials.sep]
    expected[1 + len(ids("If"))] = expected[len(ids("If the class is the object"))] = specials.mask
    prompt = f"If {theirs.mask_token} class is the {theirs.mask_token}."
    assert theirs(prompt)["input_ids"] == expected

    pair = theirs("the class", "the")
    assert pair["input_ids"] == [specials.cls, *ids("the class"), specials.sep, *ids("the"), specials.sep]
    assert pair.get("token_type_ids") == ([0, 0, 0, 0, 1, 1] if recipe == "bert" else None)

    ours = fill_masks(trained, ["If [MASK] class is the [MASK]."], top_k=3)[0]["masks"]
    for candidates, reference in zip(
        ours, transformers.pipeline("fill-mask", str(tmp_path))(prompt, top_k=3), strict=True
    ):
        assert [one["id"] for one in candidates] == [one["token"] for one in reference]
        assert [one["probability"] for one in candidates] == pytest.approx(
            [one["score"] for one in reference], rel=1e-4
        )


def test_export_refuses_what_it_cannot_or_must_not_write(prepared, tmp_path):
    root = prepared("bert")
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(InputError, match="not an export of this run"):
        export_model(oracle.untrained(root), tmp_path)
    with pytest.raises(InputError, match=r"BERT needs model\.positions=learned"):
        export_model(oracle.untrained(root, open_run(root)[0].updated("model", positions="rotary")), tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
    export_model(oracle.untrained(root), tmp_path / "first")
    with pytest.raises(InputError, match="not an export of this run"):
        export_model(oracle.untrained(root, open_run(root)[0].updated("train", lr=0.5)), tmp_path / "first")
