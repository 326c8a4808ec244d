"""How the masked methods put text into rows: pairs, dialogues, modes and packing."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies

from pipeline.shards.marks import PARAGRAPH, RESPONSE, SENTENCE, SEQUENCE, TURN, WORD
from tests.pipeline.sampling import (
    CLS,
    FIRST_ID,
    SEP,
    any_dialogues,
    any_prose,
    cut_all,
    document_at,
    examples_of,
    parts_of,
    passes,
    places,
    random_marks,
    sampler_for,
    sees,
    sentences,
    seq_lens,
    store_of,
)

NO_LABEL = 255


def framed(*parts):
    return [CLS, *(token for part in parts for token in (*(place + FIRST_ID for place in part), SEP))]


def is_run(part):
    return part == list(range(part[0], part[-1] + 1))


@given(strategies.sampled_from(["bert", "ernie"]), any_prose, seq_lens, passes)
def test_pairs_are_laid_out_and_labelled_as_their_authors_do(recipe_name, documents, seq_len, pass_number):
    store = store_of(documents)
    for example in examples_of(sampler_for(recipe_name, seq_len), store, pass_number=pass_number):
        a, b = parts_of(example)
        assert example.tokens.tolist() == framed(a, b) and is_run(a) and is_run(b)
        assert example.segment_ids.tolist() == [0] * (len(a) + 2) + [1] * (len(b) + 1)
        assert example.labels.get("dialogue_label", NO_LABEL) == NO_LABEL
        untruncated, same_document = len(a) + len(b) < seq_len - 3, document_at(store, a[0]) == document_at(store, b[0])
        if example.labels["pair_label"] == (1 if recipe_name == "bert" else 0):
            assert not same_document or (len(documents) == 1 and not {*a, a[-1] + 1} & set(b))
        else:
            assert same_document and b[0] > a[-1]
            assert b[0] == a[-1] + 1 or not untruncated
        if untruncated:
            assert {a[0], a[-1] + 1, b[0], b[-1] + 1} <= set(store.sentence_bounds)


def test_berts_pair_statistics():
    # One-token sentences: a chunk has one sentence only at a document's end, and nothing is truncated.
    store = store_of([sentences(*[1] * 3000)] * 400)
    cuts = cut_all(sampler_for("bert", 128, "objective.short_seq_rate=0"), store)
    a, b = cuts.ranges.values[0::2].astype(int), cuts.ranges.values[1::2].astype(int)
    inside = a[:, 1] < 2800
    assert cuts.labels["pair_label"][inside].mean() == pytest.approx(0.5, abs=0.015)
    assert (a[inside, 2].min(), a[inside, 2].max()) == (1, 124)
    assert a[inside, 2].mean() == pytest.approx(62.5, abs=1)
    assert b[cuts.labels["pair_label"] == 1, 1].mean() == pytest.approx(1500, abs=40)

    cuts = cut_all(sampler_for("bert", 128), store_of([sentences(*[1] * 300)] * 3000))
    a, b = cuts.ranges.values[0::2], cuts.ranges.values[1::2]
    opening = (a[:, 1] == 0) & (cuts.labels["pair_label"] == 0)
    assert (a[opening, 2] + b[opening, 2] < 125).mean() == pytest.approx(0.1, abs=0.025)


def test_berts_one_sentence_chunks_are_random_and_lose_tokens_at_both_ends():
    cuts = cut_all(sampler_for("bert", 32, "objective.short_seq_rate=0"), store_of([sentences(215)] * 200))
    a, b = cuts.ranges.values[0::2], cuts.ranges.values[1::2]
    assert cuts.labels["pair_label"].all()
    assert set(a[:, 2]) == {15} and set(b[:, 2]) == {14}  # B gives way on a tie.
    assert a[:, 1].mean() == pytest.approx(100, abs=2)


@pytest.mark.parametrize(("size", "count"), [(20, 200), (200, 200), (20, 8), (20, 3), (20, 2)])
def test_half_of_ernies_pairs_are_true_in_documents_of_any_length(size, count):
    cuts = cut_all(sampler_for("ernie", 128), store_of([sentences(*[size] * count)] * (20_000 // count)))
    is_true = cuts.ranges.values[0::2, 0] == cuts.ranges.values[1::2, 0]
    assert (cuts.labels["pair_label"] == is_true).all()
    assert is_true.mean() == pytest.approx(0.5, abs=0.02)


@given(any_dialogues, seq_lens, passes)
def test_a_dialogue_is_its_turns_in_their_roles_with_at_most_one_false(documents, seq_len, pass_number):
    documents = [marks for marks in documents if np.count_nonzero(marks & TURN) > 1]
    store, sampler = store_of([*documents, sentences(3, 4), sentences(4, 3)]), sampler_for("ernie", seq_len)
    marks = store.marks.values
    starts = np.flatnonzero(marks & TURN).tolist()
    ends = dict(pairwise([*starts, len(marks) - 14]))
    cuts = sampler.cut(store, np.arange(len(documents)), pass_number, "shard")
    kept = 0
    for example in examples_of(sampler, store, cuts, pass_number):
        shown = parts_of(example)
        true, starts = starts[: len(shown)], starts[len(shown) :]
        assert example.tokens.tolist() == framed(*shown) and len(shown) in (2, 3)
        assert len({document_at(store, start) for start in true}) == 1
        false = [turn for turn, start in zip(shown, true, strict=True) if turn[0] != start]
        assert example.labels == {"pair_label": NO_LABEL, "dialogue_label": 1 - len(false)}
        assert all(turn[0] not in true for turn in false)
        assert all(is_run(turn) and turn[-1] < ends[turn[0]] for turn in shown)
        assert all(turn[-1] + 1 == ends[turn[0]] for turn in shown) or len(example.tokens) > seq_len - len(shown)
        roles = [3 if marks[start] & RESPONSE else 2 for start in true]
        assert example.segment_ids[1:].tolist() == np.repeat(roles, [len(turn) + 1 for turn in shown]).tolist()
        kept += sum(map(len, shown)) - sum(map(len, false))
    assert not starts and kept + cuts.cut_off == sum(map(len, documents))


def test_half_of_the_dialogues_are_real_and_prose_stays_out_of_them():
    store = store_of([random_marks(60, 1, 0.2, 1, seed % 2, seed) for seed in range(2000)])
    cuts = cut_all(sampler_for("ernie", 128), store)
    labels = cuts.labels["dialogue_label"]
    assert ((cuts.ranges.values[:, 0] % 2 == 1) == (labels != NO_LABEL).repeat(cuts.ranges.lengths)).all()
    assert labels[labels != NO_LABEL].mean() == pytest.approx(0.5, abs=0.025)


@given(any_prose, seq_lens, passes)
def test_unilms_modes_have_their_segments_and_see_what_they_should(documents, seq_len, pass_number):
    store = store_of(documents)
    for example in examples_of(sampler_for("unilm", seq_len), store, pass_number=pass_number):
        mode, parts = example.labels["mode_label"], parts_of(example)
        source = len(parts[0]) + 2
        i, j = np.indices((len(example.tokens),) * 2)
        segments, visible = [
            ([0, 1], i >= 0),
            ([2], j <= i),
            ([3], j >= i),
            ([4, 5], (j < source) | ((i >= source) & (j <= i))),
        ][mode]
        assert example.tokens.tolist() == framed(*parts) and all(map(is_run, parts))
        assert example.segment_ids.tolist() == np.repeat(segments, [source, *(len(b) + 1 for b in parts[1:])]).tolist()
        assert (sees(example.levels) == visible).all()
        assert example.labels["pair_label"] in ((0, 1) if mode == 0 else (NO_LABEL,))
        if len(parts) == 2 and example.labels["pair_label"] != 1:
            assert document_at(store, parts[0][0]) == document_at(store, parts[1][0]) and parts[0][-1] < parts[1][0]


@pytest.mark.parametrize(
    ("overrides", "shares"), [([], [2, 1, 1, 2]), (["objective.mode_weights=[0, 1, 0, 1]"], [0, 3, 0, 3])]
)
def test_unilms_mode_shares(overrides, shares):
    sampler = sampler_for("unilm", 64, "objective.short_seq_rate=0", *overrides)
    labels = cut_all(sampler, store_of([sentences(*[5] * 2000)] * 150)).labels
    modes = labels["mode_label"]
    assert np.bincount(modes) / len(modes) == pytest.approx(np.array(shares) / 6, abs=0.01)
    assert set(modes) == set(np.flatnonzero(shares))
    assert not shares[0] or labels["pair_label"][modes == 0].mean() == pytest.approx(0.5, abs=0.03)


def test_unilm_halves_a_lone_sentence():
    sampler = sampler_for("unilm", 32, "objective.mode_weights=[0, 0, 0, 1]")
    (example,) = examples_of(sampler, store_of([sentences(7), sentences(1)]))
    assert parts_of(example) == [[0, 1, 2], [3, 4, 5, 6]]


@given(any_prose, seq_lens)
def test_modernberts_rows_are_full_of_separate_sequences(documents, seq_len):
    examples = examples_of(sampler_for("modernbert", seq_len), store_of(documents))
    assert all(len(example.tokens) >= seq_len - 2 for example in examples[:-1])
    for example in examples:
        assert example.tokens.tolist() == [token for part in parts_of(example) for token in framed(part)]
        assert ((example.marks & SEQUENCE > 0) == (example.tokens == CLS)).all()


@given(strategies.sampled_from(["roberta", "spanbert"]), any_prose, seq_lens, passes)
def test_rows_hold_as_many_whole_sentences_as_fit(recipe_name, documents, seq_len, pass_number):
    store = store_of(documents)
    marks, bounds = store.marks.values, store.sentence_bounds
    examples = examples_of(sampler_for(recipe_name, seq_len), store, pass_number=pass_number)
    for example in examples:
        parts = parts_of(example)
        assert example.tokens.tolist() == framed(*parts) and not example.segment_ids.any()
        assert np.count_nonzero(example.marks & SEQUENCE) == 1
        assert all(is_run(part) and document_at(store, part[0]) == document_at(store, part[-1]) for part in parts)
        if recipe_name == "spanbert":
            assert len(parts) == 1
        else:  # [SEP] closes each line, and nothing else but the row.
            assert all(marks[part[0]] & PARAGRAPH for part in parts[1:])
            assert not any((marks[part[1:]] & PARAGRAPH).any() for part in parts)
    for example, following in pairwise(examples):
        place = places(following.tokens)[0]
        sentence = np.searchsorted(bounds, place, side="right")
        rest, room = bounds[sentence] - place, seq_len - len(example.tokens)
        if not marks[place] & SENTENCE:
            assert bounds[sentence] - bounds[sentence - 1] > seq_len - 2
            assert marks[place] & WORD or not (marks[places(example.tokens)[1:]] & WORD).any()
        if recipe_name == "roberta":
            assert rest + bool(marks[place] & PARAGRAPH) > room
        elif place not in store.tokens.offsets:
            assert rest > room


def test_roberta_packs_across_documents_and_spanbert_does_not():
    store = store_of([sentences(4, 5)] * 12)
    for recipe_name, lengths in (("roberta", {31: 4}), ("spanbert", {11: 12})):
        assert Counter(len(example.tokens) for example in examples_of(sampler_for(recipe_name, 32), store)) == lengths
