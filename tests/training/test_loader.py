"""Reading in bulk gives what reading each row alone does."""

from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from pipeline.config.load import open_run
from pipeline.sampling.example import Example
from pipeline.sampling.next_token import CausalSampler
from pipeline.sampling.targets import positions_of
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from training.data.batch import Batch
from training.data.loader import Loader
from training.data.order import training_order
from training.distributed.parallel_config import ParallelConfig

BATCH_SIZE, ROWS = 24, range(12, 24)
SECOND_OF_TWO = ParallelConfig(device="cpu", processes=2, zero=0, precision="fp32", micro_batch_size=4)


def assert_identical(batch, expected):
    for name in (field.name for field in fields(Batch)):
        ours, theirs = getattr(batch, name), getattr(expected, name)
        if ours is None or theirs is None:
            assert ours is theirs, name
        else:
            torch.testing.assert_close(ours, theirs, atol=0, rtol=0, check_stride=True, msg=name)


def test_batches_are_those_of_reading_row_by_row(recipe, prepared):
    _, run = open_run(prepared(recipe))
    manifest = Manifest.of(run)
    phase = len(manifest.config.in_phases) - 1
    reader, order = ExampleReader(manifest, run, Dataset("train", phase)), training_order(manifest, phase, BATCH_SIZE)
    loader, passes = Loader(manifest, run, BATCH_SIZE, SECOND_OF_TWO, 1, phase), set()
    sizes = [part.file.rows[0] for _, part in manifest.dataset(Dataset("train", phase))]
    length = BATCH_SIZE if manifest.config.objective.ONE_TASK_PER_STEP else order.strand_length
    steps_in_a_pass = -(-sum(-(-size // length) * length for size in sizes) // BATCH_SIZE)
    steps = range(0, 5 * steps_in_a_pass, steps_in_a_pass // 8 * 2 + 1)
    for step, batches in zip(steps, loader.prefetch(steps), strict=True):
        addresses = order.locate(step, ROWS)
        passes |= {address.pass_number for address in addresses}
        assert list(batches) == [3, 4, 5]
        for first, batch in zip((0, 4, 8), batches.values(), strict=True):
            examples = [reader.read(*address) for address in addresses[first : first + 4]]
            expected = Batch.of(examples, continues=step % order.strand_length > 0)
            assert_identical(batch, replace(expected, key=batch.key, epoch=addresses[0].pass_number))
        assert batches[3].key == loader.micro_batches(step)[5].key
    assert passes >= {0, 1, 2, 3}  # Two are stored.


@pytest.mark.parametrize("recipe_name", ["bert", "spanbert", "unilm", "gpt2", "llama", "xlnet", "word2vec", "doc2vec"])
def test_rows_in_any_order_twice_or_past_the_end(recipe_name, prepared):
    _, run = open_run(prepared(recipe_name))
    reader = ExampleReader(Manifest.of(run), run, TRAIN)
    assert reader.reads_in_bulk
    addresses = [(3, 1, 2), (0, 0, 10**6), (0, 0, 5), (1, 1, 10**6), (3, 1, 0), (0, 0, 5), (0, 0, 10**7), (2, 0, 5)]
    expected = Batch.of([reader.read(*address) for address in addresses])
    assert_identical(Batch.of_columns(reader.read_many(np.array(addresses))), expected)


def test_a_sampler_with_a_fill_of_its_own_gets_one_row_at_a_time(prepared, monkeypatch):
    class Counting(CausalSampler):
        def fill(self, row, plan):
            return replace(super().fill(row, plan), extras={"rows": np.array([len(row.ranges)])})

    _, run = open_run(prepared("gpt2"))
    monkeypatch.setattr("pipeline.shards.reader.build_filler", Counting)
    batch = Loader(Manifest.of(run), run, BATCH_SIZE, SECOND_OF_TWO, 0).micro_batches(0)[0]
    assert batch.extras["rows"].tolist() == [1] * 4


def test_one_rows_bits_need_no_offsets():
    assert positions_of(np.array([0b10000001, 0, 0b100], np.uint8)).tolist() == [0, 7, 18]


def test_a_batch_counts_positions_from_its_own_start():
    first = replace(Example.of(np.array([7, 8, 9]), np.array([1])), boundaries=np.array([[1, 0, 2]]))
    second = replace(Example.of(np.array([4, 5, 6, 3]), np.array([1, 2])), boundaries=np.array([[1, 0, 3], [2, 0, 3]]))
    batch = Batch.of([first, replace(second, is_reversed=True)])
    assert batch.positions.tolist() == [0, 1, 2, 0, 1, 2, 3]
    assert (batch.target_indices.tolist(), batch.target_ids.tolist()) == ([1, 4, 5], [8, 5, 6])
    assert batch.boundaries.tolist() == [[1, 0, 2], [4, 3, 6], [5, 3, 6]]
    assert (batch.directions.tolist(), batch.target_offsets.tolist(), batch.most_targets) == ([1, -1], [0, 1, 3], 2)
