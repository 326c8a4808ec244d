import numpy as np
import pytest
from hypothesis import given, strategies

from pipeline.config.load import load_config
from pipeline.marks import SPECIAL
from pipeline.ragged import Ragged, offsets_of
from pipeline.samplers import build_sampler
from tests.support import PLAIN_VOCABULARY, make_store

CLS, SEP, MASK = 2, 3, 4
any_documents = strategies.lists(
    strategies.lists(strategies.integers(1, 40) | strategies.just(300), min_size=1, max_size=12), min_size=1, max_size=8
)
seq_lens = strategies.sampled_from([8, 9, 33, 128])


def sampler_for(recipe, seq_len, *overrides, dataset="train"):
    return build_sampler(load_config(recipe, [f"data.seq_len={seq_len}", *overrides]), PLAIN_VOCABULARY, dataset)


def cut_all(sampler, store, pass_number=0):
    return sampler.cut(store, np.arange(len(store)), pass_number, "shard")


def places(store, document, start, length, _segment):
    first = int(store.tokens.offsets[document]) + int(start)
    return list(range(first, first + int(length)))


def targets_of(corruption, row):
    return np.flatnonzero(np.unpackbits(corruption["target_bits"][row], bitorder="little"))


def whole_documents(sampler, store):
    """Each document as one range."""
    ranges = np.zeros((len(store), 4), np.uint32)
    ranges[:, 0], ranges[:, 2] = np.arange(len(store)), store.tokens.lengths
    return sampler.lay_out(store, Ragged(ranges, np.arange(len(store) + 1)))


@given(any_documents, seq_lens, strategies.integers(0, 3))
def test_every_token_reaches_one_example_or_is_counted(recipe, documents, seq_len, pass_number):
    store = make_store([[5], *documents, [5]])
    chosen = np.arange(1, len(store) - 1)
    sampler = sampler_for(recipe, seq_len)
    cuts = sampler.cut(store, chosen, pass_number, "shard")
    is_random = cuts.labels.get("pair_label", np.zeros(len(cuts.ranges)))
    own = []
    for row in range(len(cuts.ranges)):
        for index, (document, start, length, segment) in enumerate(cuts.ranges[row]):
            assert document in chosen
            assert length > 0 and start + length <= store.tokens.lengths[document]
            if not (is_random[row] and index == 1):
                own += places(store, document, start, length, segment)
    assert len(set(own)) == len(own) == sum(map(sum, documents)) - cuts.cut_off
    assert (np.diff(sampler.lay_out(store, cuts.ranges).offsets) <= seq_len).all()


@given(any_documents, seq_lens)
def test_pairs_are_laid_out_and_labelled_as_berts(documents, seq_len):
    store, sampler = make_store(documents), sampler_for("bert", seq_len)
    cuts = cut_all(sampler, store)
    rows = sampler.lay_out(store, cuts.ranges)
    for row, is_random in enumerate(cuts.labels["pair_label"]):
        first, second = cuts.ranges[row]
        a, b = ([place + 5 for place in places(store, *part)] for part in (first, second))
        assert Ragged(rows.tokens, rows.offsets)[row].tolist() == [CLS, *a, SEP, *b, SEP]
        assert Ragged(rows.segments, rows.offsets)[row].tolist() == [0] * (len(a) + 2) + [1] * (len(b) + 1)
        untruncated = len(a) + len(b) < seq_len - 3
        if is_random:
            assert first[0] != second[0] or (len(documents) == 1 and not {*a, a[-1] + 1} & set(b))
        else:
            assert first[0] == second[0] and b[0] > a[-1]
            assert b[0] == a[-1] + 1 or not untruncated
        if untruncated:
            assert {a[0] - 5, a[-1] - 4, b[0] - 5, b[-1] - 4} <= set(store.sentence_bounds)


def test_pair_statistics():
    # One-token sentences: a chunk has one sentence only at a document's end, and nothing is truncated.
    store = make_store([[1] * 3000] * 400)
    cuts = cut_all(sampler_for("bert", 128, "objective.short_seq_rate=0"), store)
    a, b = cuts.ranges.values[0::2].astype(int), cuts.ranges.values[1::2].astype(int)
    inside = a[:, 1] < 2800
    assert cuts.labels["pair_label"][inside].mean() == pytest.approx(0.5, abs=0.015)
    assert (a[inside, 2].min(), a[inside, 2].max()) == (1, 124)
    assert a[inside, 2].mean() == pytest.approx(62.5, abs=1)
    assert b[cuts.labels["pair_label"] == 1, 1].mean() == pytest.approx(1500, abs=40)

    store = make_store([[1] * 300] * 3000)
    cuts = cut_all(sampler_for("bert", 128), store)
    a, b = cuts.ranges.values[0::2], cuts.ranges.values[1::2]
    opening = (a[:, 1] == 0) & (cuts.labels["pair_label"] == 0)
    assert (a[opening, 2] + b[opening, 2] < 125).mean() == pytest.approx(0.1, abs=0.025)


def test_one_sentence_chunks_are_random_and_lose_tokens_at_both_ends():
    cuts = cut_all(sampler_for("bert", 32, "objective.short_seq_rate=0"), make_store([[215]] * 200))
    a, b = cuts.ranges.values[0::2], cuts.ranges.values[1::2]
    assert cuts.labels["pair_label"].all()
    assert set(a[:, 2]) == {15} and set(b[:, 2]) == {14}  # B gives way on a tie.
    assert a[:, 1].mean() == pytest.approx(100, abs=2)


@given(any_documents, seq_lens)
def test_packed_rows_are_full(documents, seq_len):
    store, sampler = make_store(documents), sampler_for("modernbert", seq_len)
    cuts = cut_all(sampler, store)
    rows = sampler.lay_out(store, cuts.ranges)
    assert (np.diff(rows.offsets)[:-1] >= seq_len - 2).all()
    framed = [[CLS, *(place + 5 for place in places(store, *part)), SEP] for part in cuts.ranges.values]
    assert rows.tokens.tolist() == [token for part in framed for token in part]


@pytest.mark.parametrize(
    ("recipe_name", "dataset", "overrides", "length", "expected"),
    [
        ("bert", "train", [], 3, 1),
        ("bert", "train", [], 10, 2),
        ("bert", "train", [], 30, 4),
        ("bert", "train", [], 128, 19),
        ("bert", "train", ["objective.max_predictions=7"], 128, 7),
        ("bert", "train", ["objective.mask_rate=1"], 20, 18),
        ("modernbert", "train", [], 102, 30),
        ("modernbert", "valid", [], 102, 15),
    ],
)
def test_the_number_of_targets_is_fixed(recipe_name, dataset, overrides, length, expected):
    sampler = sampler_for(recipe_name, 128, *overrides, dataset=dataset)
    corruption = sampler.corrupt(whole_documents(sampler, make_store([[length - 2]] * 20)), 0, "shard")
    assert {len(targets_of(corruption, row)) for row in range(20)} == {expected}
    assert set(corruption["replacements"].lengths) == {expected}


def test_targets_are_uniform_and_split_80_10_10():
    sampler = sampler_for("bert", 128)
    rows = whole_documents(sampler, make_store([[126]] * 3000))
    corruption = sampler.corrupt(rows, 0, "shard")
    targets = np.concatenate([targets_of(corruption, row) + rows.offsets[row] for row in range(3000)])
    shown = corruption["replacements"].values
    assert not (rows.marks[targets] & SPECIAL).any()
    assert np.abs(np.bincount(targets % 128)[1:] / 3000 - 19 / 126).max() < 0.03
    masked, kept = shown == MASK, shown == rows.tokens[targets]
    assert (masked.mean(), kept.mean()) == pytest.approx((0.8, 0.1), abs=0.006)
    assert shown[~masked & ~kept].mean() == pytest.approx(PLAIN_VOCABULARY.vocab_size / 2, rel=0.03)


def test_an_example_is_corrupted_alike_alone_and_differently_in_each_pass(recipe):
    store, sampler = make_store([[20, 30, 25]] * 30), sampler_for(recipe, 64)
    ranges = cut_all(sampler, store).ranges
    together = sampler.corrupt(sampler.lay_out(store, ranges), 5, "shard")
    alone = sampler.lay_out(store, Ragged(ranges[7], offsets_of([len(ranges[7])])))
    for name, column in sampler.corrupt(alone, 5, "shard", first_row=7).items():
        assert column[0].tolist() == together[name][7].tolist()
    assert targets_of(sampler.corrupt(alone, 6, "shard", first_row=7), 0).tolist() != targets_of(together, 7).tolist()
    assert cut_all(sampler, store, 1).ranges.values.tolist() != ranges.values.tolist()
