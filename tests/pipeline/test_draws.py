import numpy as np
from hypothesis import given, strategies

from pipeline.rng import mix, permutation, permute


def test_mix_is_splitmix64():
    # The generator's published first outputs for seed 1234567.
    assert [mix(1234567, i) for i in range(3)] == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@given(strategies.integers(0, 2**60), strategies.integers(1, 3000))
def test_permutation_is_one_and_can_be_read_at_any_place(key, size):
    whole = permutation(key, size)
    assert sorted(whole) == list(range(size))
    assert permute(key, size, np.array([size // 2]))[0] == whole[size // 2]


def test_permutations_are_uniform():
    counts = np.zeros((5, 5))
    for key in range(5000):
        counts[np.arange(5), permutation(key, 5)] += 1
    assert np.abs(counts - 1000).max() < 4 * np.sqrt(5000 * 0.2 * 0.8)
