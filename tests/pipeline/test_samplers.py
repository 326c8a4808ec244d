"""What every recipe's sampler promises, on any documents."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from pipeline.config.objectives import ShiftedObjective
from pipeline.ragged import Ragged
from pipeline.sampling.layout import CLS_BEFORE, OPENS_DOCUMENT
from pipeline.shards.dataset import Dataset
from pipeline.shards.marks import SEQUENCE, SPECIAL
from tests.pipeline.sampling import (
    CLS,
    EOD,
    MASK,
    SEP,
    any_documents,
    cut_all,
    examples_of,
    is_text,
    lay_out_one,
    parts_of,
    passes,
    places,
    random_marks,
    sampler_for,
    sentences,
    seq_lens,
    store_of,
)
from tests.support import PLAIN_VOCABULARY, SENTENCE_ENCODERS


@pytest.fixture
def recipe(recipe):
    if recipe == "glove":
        pytest.skip("Its examples are cells, and no text. test_tables.py holds them to the text.")
    return recipe


RANDOM_LABEL = {"bert": 1, "bert-wwm": 1, "unilm": 1, "ernie": 0, "ernie-thu": 1}
PHASES = {"ernie": 3, "ernie2": 4}
# These mask by a rule of their own: the tokens that they may predict beside the text's.
SPECIAL_TARGETS = {"mass": {SEP}, "xlnet": {EOD}, "t-dmca": {SEP, EOD}, "elmo": {CLS, SEP}, "cove": {SEP}} | {
    name: {EOD} for name in ("gpt", "gpt2", "llama", "transformer-xl", "ulmfit", "siatl")
}
SPECIAL_TARGETS |= {"skip-thoughts": {SEP}, "gensen": {SEP}}


def own_places(recipe, sampler, example):
    """The text for which the example is there, without what it borrows."""
    if recipe == "xlnet":
        return places(example.tokens[: sampler.seq_len // 2])
    if recipe == "elmo":
        return places(example.tokens[example.segment_ids == 0])
    if example.labels.get("pair_label", -1) == RANDOM_LABEL.get(recipe):
        return parts_of(example)[0]
    if example.labels.get("distance_label") in (1, 2):
        return parts_of(example)[0]
    return places(example.tokens)


@settings(max_examples=30)
@given(any_documents, seq_lens, passes)
def test_examples_are_valid_and_every_token_reaches_one_or_is_counted(recipe, documents, seq_len, pass_number):
    store = store_of([sentences(5), *documents, sentences(5)])
    chosen = np.arange(1, len(store) - 1)
    sampler = sampler_for(recipe, seq_len, dataset=Dataset("train", pass_number % PHASES.get(recipe, 1)))
    cuts = sampler.cut(store, chosen, pass_number, "shard")
    document, start, length, flags = cuts.ranges.values.astype(int).T
    assert np.isin(document, chosen).all()
    assert (start + length <= store.tokens.lengths[document]).all()
    assert ((length > 0) | (flags & (OPENS_DOCUMENT | CLS_BEFORE * (recipe == "elmo")) > 0)).all()

    own, false_turns = [], 0
    texts_in_a_row = 2 if recipe == "contrastive" else 1  # Its `seq_len` is that of each.
    for row, example in enumerate(examples_of(sampler, store, cuts, pass_number)):
        targets = example.target_positions
        assert 0 < len(example.tokens) <= texts_in_a_row * sampler.seq_len
        assert len(example.tokens) == len(example.input_ids) == len(example.marks) == len(example.segment_ids)
        assert example.marks[0] & SEQUENCE
        assert ((example.marks & SPECIAL == 0) == is_text(example.tokens)).all()
        assert is_text(example.tokens).sum() == cuts.ranges[row][:, 2].sum()
        assert (np.diff(targets) > 0).all() and len(targets) == len(example.target_ids)
        assert set(np.flatnonzero(example.input_ids != example.tokens)) <= set(targets)
        assert set(example.target_ids[~is_text(example.target_ids)]) <= SPECIAL_TARGETS.get(recipe, set())
        assert (example.input_ids < PLAIN_VOCABULARY.vocab_size).all() and MASK not in example.tokens
        if not isinstance(sampler.objective, ShiftedObjective):
            assert (example.target_ids == example.tokens[targets]).all()
        own += own_places(recipe, sampler, example)
        false_turns += example.labels.get("dialogue_label") == 0

    reached = sum(map(len, documents)) - cuts.cut_off
    if recipe in (*SENTENCE_ENCODERS, "contrastive"):  # A text may be in several places, or in none.
        assert len(set(own)) == reached and (recipe != "quick-thoughts" or len(own) == reached)
        return
    if false_turns:  # The test of dialogues tells them from the true ones.
        assert len(set(own)) >= reached
    else:
        assert len(set(own)) == reached
        assert len(own) == reached or recipe == "xlnet"  # Its last P runs on into the stream's start.
    assert not cuts.cut_off or recipe in {*RANDOM_LABEL, "xlnet", "ernie2", "cove"}


def test_causal_examples_are_cut_and_counted_without_reading_a_token():
    store, sampler = store_of([sentences(30, 40), sentences(29)]), sampler_for("llama", 8)
    store = replace(store, tokens=Ragged(None, store.tokens.offsets), marks=None)
    rows = sampler.lay_out(store, cut_all(sampler, store).ranges)
    assert sampler.count_tokens(rows, sampler.corrupt(rows, 0, "shard")) == 70 + 29 + 2


@settings(max_examples=8)
@given(any_documents, seq_lens, passes)
def test_an_example_is_corrupted_alike_alone_and_in_company(recipe, documents, seq_len, pass_number):
    store, sampler = store_of(documents), sampler_for(recipe, seq_len)
    ranges = cut_all(sampler, store, pass_number).ranges
    assert cut_all(sampler, store, pass_number).ranges.values.tolist() == ranges.values.tolist()
    rows = sampler.lay_out(store, ranges)
    assert rows.total == len(rows.tokens)
    together = sampler.corrupt(rows, pass_number, "shard")
    for row in range(len(ranges)):
        alone = sampler.corrupt(lay_out_one(sampler, store, ranges[row]), pass_number, "shard", first_row=row)
        assert {name: column[0].tolist() for name, column in alone.items()} == {
            name: column[row].tolist() for name, column in together.items()
        }


def test_draws_differ_by_pass_shard_seed_and_split(recipe):
    store = store_of([random_marks(90, 0.7, 0.2, 0.3, False, seed) for seed in range(20)])
    sampler = sampler_for(recipe, 64)
    rows = sampler.lay_out(store, cut_all(sampler, store).ranges)
    cuts, corruptions = set(), set()
    for other, pass_number, shard in (
        (sampler, 0, "shard"),
        (sampler, 1, "shard"),
        (sampler, 0, "other"),
        (sampler_for(recipe, 64, "seed=1"), 0, "shard"),
        (sampler_for(recipe, 64, dataset=Dataset("valid")), 0, "shard"),
    ):
        cuts.add(other.cut(store, np.arange(len(store)), pass_number, shard).ranges.values.tobytes())
        columns = other.corrupt(rows, pass_number, shard).values()
        corruptions.add(tuple(getattr(column, "values", column).tobytes() for column in columns))
    assert len(cuts) == (1 if recipe in ("mass", "t-dmca", "siatl", "cove") else 5)
    assert len(corruptions) == (1 if isinstance(sampler.objective, ShiftedObjective) or recipe == "contrastive" else 5)


@pytest.mark.needs("ernie")
def test_each_phase_trains_on_draws_of_its_own_and_validates_alike():
    store = store_of([random_marks(90, 0.7, 0.2, 0.3, False, seed) for seed in range(5)])
    for split, expected in (("train", 3), ("valid", 1)):
        phases = [examples_of(sampler_for("ernie", 64, dataset=Dataset(split, phase)), store) for phase in range(3)]
        for column in ("tokens", "input_ids"):
            assert len({b"".join(getattr(one, column).tobytes() for one in phase) for phase in phases}) == expected


@pytest.mark.parametrize("rates", [(0.7, 0.05, 0.2), (0, 0, 0)], ids=["sentences", "one-word"])
def test_a_million_tokens_beside_documents_of_one(recipe, rates):
    if recipe == "cove":
        pytest.skip("None of these is a pair that fits")
    if recipe == "infersent":
        pytest.skip("None of these is a labelled pair")
    store = store_of([sentences(1), random_marks(1_000_001, *rates, False, 0), sentences(1)])
    sampler = sampler_for(recipe, 127)
    cuts = cut_all(sampler, store)
    if recipe in SENTENCE_ENCODERS and recipe != "quick-thoughts" and not any(rates):
        assert (len(cuts.ranges), cuts.cut_off) == (0, 1_000_003)  # No sentence has a neighbour.
        return
    lengths = np.diff(sampler.lay_out(store, cuts.ranges).offsets)
    assert 0 < lengths.min() <= lengths.max() <= 127 * (2 if recipe == "contrastive" else 1)

    document, start, length, _ = cuts.ranges.values.astype(int).T
    assert (start + length <= store.tokens.lengths[document]).all()
    covered = np.zeros(1_000_003, bool)
    for first, size in zip((store.tokens.offsets[document] + start).tolist(), length.tolist(), strict=True):
        covered[first : first + size] = True
    assert covered.sum() + cuts.cut_off >= 1_000_003
    if recipe == "contrastive":  # Its spans leave out about half.
        assert covered.sum() + cuts.cut_off == 1_000_003 and 0.45 < covered.mean() < 0.55
        return
    if recipe in SENTENCE_ENCODERS:  # A lone sentence has no neighbour, but may be a candidate.
        longest = {"quick-thoughts": 127 - 2, "use": (127 - 4) // 2}.get(recipe, (127 - 4) // 3)
        ends = (np.diff(store.sentence_bounds) - longest).clip(min=0).sum()
        assert cuts.cut_off == ends + (0 if recipe == "quick-thoughts" else 2)
        return
    # Only pairs lose text, and much only where one sentence is far longer than a row.
    assert cuts.cut_off <= (0 if recipe not in RANDOM_LABEL else 250_000 if any(rates) else 1_000_003)

    shown = examples_of(sampler, store, cuts, rows=[0, len(lengths) // 2, len(lengths) - 1])
    assert sum(len(example.target_positions) for example in shown) > 0


def test_a_row_without_targets_keeps_none_in_any_column(recipe):
    example = examples_of(sampler_for(recipe, 64), store_of([np.tile(sentences(15, 15), 2)] * 3))[0]
    empty = example.without_targets()
    for column in (empty.target_positions, empty.target_ids, empty.boundaries, empty.decoder_ids):
        assert column is None or len(column) == 0
    assert empty.labels == dict.fromkeys(example.labels, 255) and empty.tokens is example.tokens
