from collections import Counter

import numpy as np
import pytest

from preprocess.beam.reduce import Counts, Reduction, all_totals


def as_dict(counts):
    return dict(zip(counts.keys.tolist(), counts.counts.tolist(), strict=True))


def reduced(reduction, at_least=None):
    for partition in reversed(reduction.partitions()):
        reduction.reduce(partition, at_least)
    return all_totals(reduction.reduced)


@pytest.mark.parametrize("partition_size", [70, 400, 10**6])
def test_totals_match_a_counter_however_they_are_divided(tmp_path, partition_size):
    draw = np.random.default_rng(0)
    edges = np.array([0, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)
    pool = np.append(draw.integers(2**64, size=300, dtype=np.uint64), edges)
    # The last two fit a byte each, and their sum does not.
    sources = [*(draw.choice(pool, size) for size in (500, 0, 1, 300)), edges.repeat(200), edges.repeat(200)]
    reduction = Reduction(tmp_path, partition_size)
    for number in (3, 0, 5, 1, 4, 2, 0):
        reduction.add(str(number), Counts.of(sources[number]))
    expected = Counter(np.concatenate(sources).tolist())
    totals = reduced(reduction)
    assert as_dict(totals) == expected and totals.keys.tolist() == sorted(expected)
    assert all(len(reduction.totals(partition)) <= partition_size for partition in reduction.partitions())
    frequent = reduced(reduction, at_least=3)
    assert frequent[pool].tolist() == [expected[key] * (expected[key] >= 3) for key in pool.tolist()]


@pytest.mark.parametrize("values", [[0.5, 0.25, 2.0], [2**60, 1, 3], [-4, 1, 3]])
def test_weights_and_large_counts_are_kept_exactly(tmp_path, values):
    reduction = Reduction(tmp_path)
    reduction.add("a", Counts.summed(np.array([7, 7, 5], np.uint64), np.array(values)))
    reduction.add("b", Counts.of(np.array([7], np.uint64)))
    assert as_dict(reduced(reduction)) == {5: values[2], 7: values[0] + values[1] + 1}


def test_nothing_to_reduce(tmp_path):
    assert reduced(Reduction(tmp_path))[np.array([0, 2**64 - 1], np.uint64)].tolist() == [0, 0]
