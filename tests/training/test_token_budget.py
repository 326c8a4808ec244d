"""`train.tokens`: the steps that a budget makes, and the schedule over them."""

import math
import random
from itertools import accumulate, pairwise

import numpy as np
import pytest

from pipeline.config.changes import refuse_training_changes
from pipeline.config.load import load_config, open_run
from pipeline.config.render import as_yaml
from pipeline.errors import InputError
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from tests.support import jsonl, make_texts, prepare_here
from training import phase as phase_module
from training.data.order import training_order
from training.data.step_tokens import tokens_per_step
from training.phase import aimed, aimed_as_fork, phases_of, rate_at
from training.progress import Progress


@pytest.fixture
def full_batches(monkeypatch):
    """Every sequence has `data.seq_len` tokens, so no data is needed."""
    monkeypatch.setattr(phase_module, "tokens_per_step", lambda config, _: [size_of(one) for one in config.in_phases])


def size_of(config):
    return config.train.batch_size * config.data.seq_len


def train_to(progress, config, last=math.inf):
    """Counts steps and tokens as the engine does, and returns each step's tokens so far and its rate."""
    rows = []
    for phase in phases_of(config, progress.horizons):
        while progress.step in phase.steps and progress.step < last:
            progress.step, progress.tokens = progress.step + 1, progress.tokens + size_of(phase.config)
            rows.append((progress.tokens, rate_at(phase, progress.horizons, progress.step)))
    return rows


@pytest.mark.parametrize(
    ("written", "tokens"), [("1e12", 10**12), ("1T", 10**12), ("2.019T", 2019 * 10**9), ("4.1M", 4_100_000), ("70", 70)]
)
def test_a_budget_displaces_the_steps_and_survives_the_runs_config(tmp_path, written, tokens):
    config = load_config("bert", [f"train.tokens={written}"])
    (path := tmp_path / "config.yaml").write_text(as_yaml(config))
    assert (config.train.tokens, config.train.steps) == (tokens, None) and load_config(str(path)).train == config.train
    assert load_config(str(path), ["train.steps=10000"]).train.tokens is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.tokens=1X"], "1e12, 50M"),
        (["train.tokens=0.5"], "not valid"),
        (["train.tokens=1M", "train.steps=9"], "one of"),
    ],
)
def test_mistakes_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_config("llama", settings)


def test_a_resumed_run_can_only_raise_its_budget():
    lengths = "train.tokens=1M", "train.tokens=2M", "train.steps=5"
    small, large, in_steps = (load_config("llama", [length]) for length in lengths)
    refuse_training_changes(small, large)
    for before, now in ((large, small), (small, in_steps), (in_steps, small)):
        with pytest.raises(InputError, match=r"train\.(tokens|steps): was"):
            refuse_training_changes(before, now)


def test_a_budget_too_small_for_its_warmup_is_refused(full_batches):
    with pytest.raises(InputError, match="makes 19 steps, too few"):
        aimed(Progress(), load_config("llama", ["train.tokens=10M", "train.warmup=20"]), None)


@pytest.mark.parametrize(
    ("schedule", "shape"),
    [
        ("linear", lambda done: 1 - done),
        ("wsd", lambda done: 1 - np.sqrt(done)),
        ("cosine", lambda done: np.cos(done * np.pi / 2) ** 2),
    ],
)
def test_the_schedule_follows_the_tokens_through_a_batch_ramp(full_batches, schedule, shape):
    phases = "[{share: 0.04, train.batch_size: 1}, {share: 0.76, train.batch_size: 2}, {share: 0.2, data.seq_len: 50}]"
    settings = ["data.seq_len=10", "train.batch_size=4", "train.tokens=10k", "train.lr=1", "train.min_lr=0.1"]
    config = load_config(
        "llama", [*settings, f"phases={phases}", f"train.schedule={schedule}", "train.warmup=0.1", "train.decay=0.4"]
    )
    tokens, rates = np.array(train_to(aimed(Progress(), config, None), config)).T
    decayed = np.clip((np.append(0, tokens[:-1]) - 6000) / 4000, 0, 1)
    assert rates == pytest.approx(np.where(tokens <= 1000, tokens / 1000, 0.1 + 0.9 * shape(decayed)))
    assert (len(tokens), tokens[-1]) == (40 + 380 + 10, 10_000)


@pytest.mark.parametrize("seed", range(25))
def test_the_budget_and_its_shares_are_met_through_extensions_and_forks(full_batches, seed):
    draw = random.Random(seed)
    cuts = sorted(draw.sample(range(1, 100), draw.randint(1, 3)))
    shares = [(end - start) / 100 for start, end in pairwise([0, *cuts, 100])]
    progress, budget, ends, sizes, config = Progress(), 0, [], [], None
    for _ in range(3):
        is_fork = not sizes or draw.random() < 0.5
        sizes = [draw.randint(1, 12) for _ in shares] if is_fork else sizes
        budget = max(budget, progress.tokens) + draw.choice([1, 3000, 7777] if budget else [5000])
        phases = [{"share": share, "train.batch_size": size} for share, size in zip(shares, sizes, strict=True)]
        parent, config = config, load_config("llama", ["data.seq_len=10", f"train.tokens={budget}", f"phases={phases}"])
        assert not progress.is_done(config.train)
        progress = aimed_as_fork(progress, parent, config, None, True) if parent else aimed(progress, config, None)
        past, ends = (
            [end for end in ends[:-1] if end <= progress.step],
            [one.steps.stop for one in phases_of(config, progress.horizons)],
        )
        assert ends[: len(past)] == past
        resumed = Progress.model_validate_json(progress.model_dump_json())
        assert aimed(resumed, config, None) == progress
        rows = train_to(resumed, config)
        assert resumed.is_done(config.train) and all(0 < rate <= config.train.lr for _, rate in rows)
        for end, share in list(zip(ends, accumulate(shares), strict=True))[len(past) :]:
            if end > progress.step:
                assert abs(rows[end - progress.step - 1][0] - share * budget) <= 10 * max(sizes)
        train_to(progress, config, draw.randint(progress.step + 1, resumed.step))


@pytest.mark.parametrize(
    "lengths", [("steps=100", "steps=200"), ("tokens=1k", "tokens=2k"), ("steps=100", "tokens=2k")]
)
@pytest.mark.parametrize(("shares", "ends"), [((0.75, 0.25), [150, 200]), ((0.25, 0.5, 0.25), [50, 150, 200])])
def test_a_forks_own_phases_divide_its_own_length(full_batches, lengths, shares, ends):
    common = ["data.seq_len=10", "train.batch_size=1", "train.schedule=linear", "train.schedule_per_phase=true"]
    parent = load_config("llama", [*common, f"train.{lengths[0]}"])
    fork = load_config("llama", [*common, f"train.{lengths[1]}", f"phases={[{'share': share} for share in shares]}"])
    train_to(progress := aimed(Progress(), parent, None), parent)
    progress = aimed_as_fork(progress, parent, fork, None, True)
    progress = aimed(Progress.model_validate_json(progress.model_dump_json()), fork, None)
    assert [phase.steps.stop for phase in phases_of(fork, progress.horizons)] == ends
    assert train_to(progress, fork) == train_to(aimed(Progress(), fork, None), fork)[100:]


def mean_step(config, manifest, run, steps):
    size, reader = config.in_phases[0].train.batch_size, ExampleReader(manifest, run, TRAIN)
    addresses = training_order(manifest, 0, size).locate_many(np.arange(steps), range(size))
    return sum(len(reader.read(*address).input_ids) for address in addresses.reshape(-1, 3).tolist()) / steps


def test_the_count_is_that_of_the_examples(prepared, recipe):
    config, run = open_run(prepared(recipe))
    manifest = Manifest.of(run)
    reader, (_, part) = ExampleReader(manifest, run, TRAIN), manifest.dataset(TRAIN)[-1]
    places = [(number, row) for number, rows in enumerate(part.file.rows) for row in range(rows)]
    last = len(manifest.dataset(TRAIN)) - 1
    assert part.example_tokens == sum(len(reader.read(number, last, row).input_ids) for number, row in places)
    counted = tokens_per_step(config, manifest)
    shards = list(manifest.shards)
    for part in (part for shard in shards for part in shard.examples.values()):
        part.example_tokens = None  # As in older data.
    assert tokens_per_step(config, manifest.with_shards(shards)) == counted


def test_a_mix_of_short_and_long_examples_counts_by_weight(tmp_path):
    (tmp_path / "short.jsonl").write_bytes(jsonl([text[:12] + "." for text in make_texts(200, seed=1)]))
    (tmp_path / "long.jsonl").write_bytes(jsonl([text.replace(".", "") for text in make_texts(60, seed=2)]))
    corpus = f"[{{path: {tmp_path}/short.jsonl, weight: 1}}, {{path: {tmp_path}/long.jsonl, weight: 3}}]"
    length = {"train__steps": None, "train__tokens": "20k", "data__passes": "auto"}
    config, run = open_run(prepare_here("mass", corpus=corpus, output=tmp_path / "run", **length))
    manifest = Manifest.of(run)
    assert tokens_per_step(config, manifest) == [pytest.approx(mean_step(config, manifest, run, 300), rel=0.01)]
    assert config.data.passes == math.ceil(20_000 / (0.9 * manifest.tokens)) > 1
