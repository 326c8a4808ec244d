"""Which tokens the masked methods predict, and what they show in their place."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from pipeline.ragged import Ragged, offsets_of
from pipeline.sampling.base import Cuts
from pipeline.sampling.targets import pack_chosen, pack_picked
from pipeline.shards.dataset import TRAIN, VALID, Dataset
from pipeline.shards.marks import WORD
from tests.pipeline.sampling import (
    EOD,
    FIRST_ID,
    MASK,
    any_documents,
    examples_of,
    is_target,
    is_text,
    passes,
    sampler_for,
    sentences,
    seq_lens,
    store_of,
)
from tests.support import PLAIN_VOCABULARY

rates = strategies.sampled_from([0.15, 0.5, 1])


def copies(sampler, store, count):
    """`count` examples, each of the whole first document."""
    ranges = np.tile(np.array([0, 0, store.tokens.lengths[0], 0], np.uint32), (count, 1))
    return examples_of(sampler, store, Cuts(Ragged(ranges, np.arange(count + 1)), 0))


def stored_starts(store, example, inside=0):
    """Where a word or unit starts, by the store's marks. Special tokens and the text after them start one too."""
    text = is_text(example.tokens)
    marks = store.marks.values[np.where(text, example.tokens.astype(int) - FIRST_ID, 0)]
    return (marks & (WORD | inside) == WORD) | ~text | np.roll(~text, 1)


def is_whole(example, starts):
    chosen = is_target(example)
    return (chosen == np.roll(chosen, 1))[~starts].all()


def fates(example):
    """For each target: 0 if it is masked, 1 if replaced, 2 if kept."""
    shown = example.input_ids[example.target_positions]
    return np.where(shown == MASK, 0, np.where(shown == example.target_ids, 2, 1))


@pytest.mark.parametrize(
    ("recipe_name", "dataset", "overrides", "length", "expected"),
    [
        ("bert", TRAIN, [], 3, 1),
        ("bert", TRAIN, [], 10, 2),
        ("bert", TRAIN, [], 30, 4),
        ("bert", TRAIN, [], 128, 19),
        ("bert", TRAIN, ["objective.max_predictions=7"], 128, 7),
        ("bert", TRAIN, ["objective.mask_rate=1"], 20, 18),
        ("modernbert", TRAIN, [], 102, 30),
        ("modernbert", VALID, [], 102, 15),
        ("spanbert", TRAIN, [], 102, 15),
        ("spanbert", TRAIN, [], 103, 16),
        ("unilm", TRAIN, [], 3, 1),
        ("unilm", TRAIN, [], 25, 3),  # 4, if the special tokens counted.
        ("unilm", TRAIN, ["objective.max_predictions=7"], 128, 7),
    ],
)
def test_the_number_of_targets_is_fixed(recipe_name, dataset, overrides, length, expected):
    examples = copies(sampler_for(recipe_name, 128, *overrides, dataset=dataset), store_of([sentences(length - 2)]), 20)
    assert {len(example.target_positions) for example in examples} == {expected}


@settings(max_examples=25)
@pytest.mark.parametrize("recipe_name", ["bert", "bert-wwm", "roberta", "spanbert", "unilm"])
@given(any_documents, seq_lens, rates, passes)
def test_each_method_keeps_to_its_budget(recipe_name, documents, seq_len, rate, pass_number):
    store, sampler = store_of(documents), sampler_for(recipe_name, seq_len, f"objective.mask_rate={rate}")
    for example in examples_of(sampler, store, pass_number=pass_number):
        count, text = len(example.target_positions), int(is_text(example.tokens).sum())
        berts, share = min(text, max(1, round(rate * len(example.tokens)))), round(rate * text, 6)
        if recipe_name == "bert-wwm":
            starts = stored_starts(store, example)
            assert is_whole(example, starts) and count <= berts
            # It falls short only where no further word fits.
            sizes = np.diff(np.flatnonzero(starts), append=len(starts))
            assert (sizes[(is_text(example.tokens) & ~is_target(example))[starts]] > berts - count).all()
        else:
            assert (
                count
                in {
                    "bert": {berts},
                    "roberta": {math.floor(share), math.ceil(share)},
                    "spanbert": {math.ceil(share)},
                    "unilm": {max(1, round(rate * text))},
                }[recipe_name]
            )


@pytest.mark.parametrize("recipe_name", ["bert", "bert-wwm", "roberta", "ernie", "unilm"])
def test_targets_are_uniform_and_each_has_a_fate_of_its_own(recipe_name):
    sampler = sampler_for(recipe_name, 128, dataset=Dataset("train", 2 * (recipe_name == "ernie")))
    examples = copies(sampler, store_of([sentences(126, word=2)]), 2000)
    chosen = np.mean(list(map(is_target, examples)), axis=0)[1:-1]
    assert np.abs(chosen - 0.15).max() < 0.045
    fate = np.concatenate(list(map(fates, examples)))
    assert np.bincount(fate) / len(fate) == pytest.approx([0.8, 0.1, 0.1], abs=0.007)
    neighbours = np.concatenate([np.diff(fates(one))[np.diff(one.target_positions) == 1] for one in examples])
    assert (neighbours == 0).mean() == pytest.approx(0.8**2 + 2 * 0.1**2, abs=0.025)


@pytest.mark.parametrize("recipe_name", ["bert", "roberta", "spanbert", "mass"])
def test_where_random_tokens_come_from(recipe_name):
    """In a vocabulary of 20, with a corpus of 9s and a third as many 7s. The example has only 5s."""
    store = store_of([sentences(100), sentences(40_000)])
    tokens = np.repeat(np.array([5, 9, 7], np.uint16), [100, 30_000, 10_000])
    tokens.flags.writeable = False
    store = replace(store, tokens=Ragged(tokens, store.tokens.offsets))
    sampler = sampler_for.__wrapped__(recipe_name, 128)
    specials = replace(PLAIN_VOCABULARY.specials, eod=19)
    sampler.tokenizer = SimpleNamespace(specials=specials, vocab_size=20)
    shown = np.concatenate([one.input_ids[one.target_positions] for one in copies(sampler, store, 3000)])
    counts = np.bincount(shown[~np.isin(shown, [MASK, 5, 3])], minlength=20)
    expected = np.zeros(20)
    if recipe_name == "spanbert":
        expected[[9, 7]] = 3, 1
    else:
        expected[6:19] = 1
        expected[[0, 1, 2, 19]] = recipe_name != "roberta"
    assert ((counts > 0) == (expected > 0)).all()
    assert counts / counts.sum() == pytest.approx(expected / expected.sum(), abs=0.02)


@given(any_documents, seq_lens, strategies.sampled_from(["word", "span", "ngram", "phrase"]))
def test_any_masking_serves_rows_of_many_lines_and_documents(documents, seq_len, masking):
    store = store_of(documents)
    sampler = sampler_for("roberta", seq_len, f"objective.masking={masking}", "objective.mask_rate=1")
    for example in examples_of(sampler, store):
        assert (is_target(example) == is_text(example.tokens)).all() and EOD not in example.input_ids


def test_targets_are_packed_in_the_order_of_their_positions():
    rng, lengths = np.random.default_rng(0), [0, 1, 7, 8, 9, 64, 0, 300, 5]
    picks = [rng.permutation(length)[: rng.integers(length + 1)] for length in lengths]
    positions = Ragged(np.concatenate(picks).astype(np.uint32), offsets_of(list(map(len, picks))))
    values, offsets = rng.integers(0, 60_000, len(positions.values), np.uint16), offsets_of(lengths)
    dense = np.full(offsets[-1], -1, np.int32)
    dense[positions.values + offsets[:-1].repeat(positions.lengths)] = values
    for bits, kept in (pack_picked(positions, values, offsets), pack_chosen(dense, offsets, values.dtype)):
        for index, row in enumerate(np.split(dense, offsets[1:-1])):
            assert bits[index].tolist() == np.packbits(row >= 0, bitorder="little").tolist()
            assert kept[index].tolist() == row[row >= 0].tolist()
