"""The reading rule: no text is read twice before its source is used up, across phases, forks and resumes."""

import json
import random

import numpy as np
import pytest

from launch.stages.forking import Origin
from launch.stages.order import save_config
from pipeline.config.load import load_config, open_run
from pipeline.errors import InputError
from pipeline.run.folder import RunFolder
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.tokenizer.folder import save_tokenizer
from tests.support import jsonl, make_texts, prepare_here, settings
from training.checkpoints.folder import MARKER_NAME, Checkpoint, CheckpointMarker, step_folder
from training.data.bookmarks import bookmarks_through
from training.data.loader import Loader
from training.data.position import Bookmark
from training.data.source_epochs import describe_epochs, source_epochs
from training.distributed.parallel_config import ParallelConfig
from training.phase import aimed, phases_of
from training.progress import Progress
from training.stability.rollbacks import Rollback, Rollbacks

SOURCES = {"web": 60, "books": 20, "code": 5}  # documents
LENGTHS = (24, 24, 64)
STEP_TOKENS = 400  # about


class Library:
    """Three sources, preprocessed once at each length. The data of any run over them is put together from that."""

    def __init__(self, folder):
        for name, count in SOURCES.items():
            (folder / f"{name}.jsonl").write_bytes(jsonl(make_texts(count, seed=count), name))
        self.folder, self.common = folder, {"data__shard_size": 1500, "data__valid_fraction": 0, "data__seq_len": None}
        self.common["data__dir"] = folder / "data"
        phases = json.dumps([{"share": 1 / 3, "data.seq_len": length} for length in LENGTHS])
        root = prepare_here("gpt2", corpus=self.corpus(SOURCES), output=folder / "run", phases=phases, **self.common)
        self.run = open_run(root)[1]
        self.manifest = Manifest.of(self.run)
        self.stores = {shard.store.content: shard.open(self.run.shards) for shard in self.manifest.shards}
        self.ranges = {
            part.file.path: [one["ranges"] for one in part.file.read(self.run.shards)]
            for shard in self.manifest.shards
            for part in shard.examples.values()
        }

    def corpus(self, names):
        return json.dumps([f"{self.folder}/{name}.jsonl" for name in names])

    def new_run(self, output, names, phases, origin=None, **length):
        changes = {"corpus": self.corpus(names), "phases": json.dumps(phases), "train__batch_size": None}
        changes |= {"output": output, "train__steps": None, "model__max_positions": 64, "fork_from": origin}
        changes |= {f"train__{key}": value for key, value in length.items()}
        config = load_config("gpt2", settings("gpt2", **changes, **self.common))
        kinds = [max(i for i, length in enumerate(LENGTHS) if length == one["data.seq_len"]) for one in phases]
        shards = [
            shard.model_copy(
                update={
                    "source": index,
                    "examples": {
                        str(Dataset("train", phase)): shard.examples[str(Dataset("train", kind))]
                        for phase, kind in enumerate(kinds)
                    },
                }
            )
            for index, name in enumerate(names)
            for shard in self.manifest.shards
            if shard.source == list(SOURCES).index(name)
        ]
        manifest, run = self.manifest.with_shards(shards, config=config), RunFolder.of(config)
        save_config(config)
        save_tokenizer(manifest.load_tokenizer(self.run), run.tokenizer)
        manifest.save(run.manifest)
        return config, manifest


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("library"))


@pytest.fixture
def small_windows(monkeypatch):
    """So that a few dozen small shards make several lanes, windows and slices."""
    for module in ("epoch", "lanes", "lane_order"):
        monkeypatch.setattr(f"training.data.{module}.WINDOW", 2)
    monkeypatch.setattr("training.data.epoch._LEAST_SLICE", 200)


class Oracle:
    """Which tokens of each source's documents are used in its current epoch. It knows nothing of any order."""

    def __init__(self, library):
        self.library, self.epochs = library, dict.fromkeys(SOURCES, 0)
        self.used = {content: np.zeros(len(store.tokens.values), bool) for content, store in library.stores.items()}
        self.source = {shard.store.content: list(SOURCES)[shard.source] for shard in library.manifest.shards}

    def tokens(self, shard, ranges):
        offsets = self.library.stores[shard.store.content].tokens.offsets
        return [offsets[document] + start + i for document, start, length, _ in ranges.tolist() for i in range(length)]

    def read(self, shard, ranges):
        name, tokens = self.source[shard.store.content], self.tokens(shard, ranges)
        if self.used[shard.store.content][tokens].any():
            own = [used for content, used in self.used.items() if self.source[content] == name]
            assert all(used.all() for used in own), f"{name} is repeated before it is used up"
            self.epochs[name] += 1
            for used in own:
                used[:] = False
        self.used[shard.store.content][tokens] = True

    def begin(self, dataset):
        """All that may be skipped is an example of the new phase that holds used text."""
        for shard, part in dataset:
            used, passes = self.used[shard.store.content], self.library.ranges[part.file.path]
            if used.any() and not used.all():
                ranges = passes[self.epochs[self.source[shard.store.content]] % len(passes)]
                for tokens in [one for row in range(len(ranges)) if used[one := self.tokens(shard, ranges[row])].any()]:
                    used[tokens] = True


def layout(processes):
    return ParallelConfig(device="cpu", processes=processes, zero=0, precision="fp32", micro_batch_size=1)


def random_phases(draw, names):
    parts = [draw.randint(1, 4) for _ in range(draw.randint(1, 3))]
    phases = []
    for part in parts:
        phase = {"share": part / sum(parts), "data.seq_len": draw.choice(LENGTHS)}
        phase["train.batch_size"] = draw.choice([4, 6, 12, 24])
        if len(names) > 1 and draw.random() < 0.6:
            chosen = draw.sample(names, draw.randint(1, len(names)))
            phase["corpus.weights"] = {name: draw.choice([0.1, 0.3, 1, 2]) for name in chosen}
        phases.append(phase)
    return phases


def train(draw, oracle, config, manifest, progress, until):
    """Reads as the workers do, in jobs of a few steps. Each has its own processes, and only the saved progress."""
    run, begun = RunFolder.of(config), None
    while progress.step < until:
        if progress.step and draw.random() < 0.1:
            key, unit = ("tokens", STEP_TOKENS) if config.train.tokens else ("steps", 1)
            config = config.updated("train", **{key: getattr(config.train, key) + unit * draw.randint(1, 9)})
        progress = aimed(Progress.model_validate_json(progress.model_dump_json()), config, manifest)
        until = min(until, progress.horizons[-1].steps)  # A larger budget may leave more to the large batches.
        phases = phases_of(config, progress.horizons)
        phase = next(phase for phase in phases if progress.step in phase.steps)
        progress.bookmarks = bookmarks_through(phase, phases, progress.bookmarks, manifest, run)
        dataset, size = manifest.dataset(Dataset("train", phase.index)), phase.config.train.batch_size
        if begun != (begun := phase.index):
            oracle.begin(dataset)
        end = min(until, phase.steps.stop, progress.step + draw.randint(5, 30))
        steps = range(progress.step - phase.steps.start, end - phase.steps.start)
        processes = draw.choice([count for count in (1, 2, 3) if size % count == 0])
        loaders = [
            Loader(manifest, run, size, layout(processes), rank, phase.index, progress.bookmarks[-1])
            for rank in range(processes)
        ]
        tokens = []
        for number, index, row in np.hstack([loader.addresses(steps) for loader in loaders]).reshape(-1, 3).tolist():
            shard, part = dataset[index]
            oracle.read(shard, ranges := oracle.library.ranges[part.file.path][number % 2][row])
            tokens.append(int(ranges[:, 2].sum()))
        progress.step, progress.phase, progress.tokens = end, phase.index, progress.tokens + sum(tokens)
        if len(steps) > 2 and end < until and draw.random() < 0.2:  # The last two steps are rolled back.
            record, progress.step = Rollbacks.of(run), end - 2
            progress.tokens -= sum(tokens[-2 * size :])
            first, last = (record.batch_of(phase.index, step) for step in steps[-2:])
            back = {"at_step": end, "to_step": end - 2, "last_kept_step": end - 2}
            record.done.append(Rollback(**back, phase=phase.index, batches=(first, last + 1)))
            record.save(Rollbacks.path(run))
    saved = {"config": config, "data": manifest.fingerprint, "tokenizer": manifest.tokenizer, "progress": progress}
    CheckpointMarker(**saved, layout=layout(1), files=[]).save(step_folder(run, until) / MARKER_NAME)
    return step_folder(run, until)


def read_a_family(library, folder, seed, version=2):
    """A run, its fork and that one's fork, each with other sources and phases, or with its parent's.

    Each lasts for some steps, or for a budget of tokens.
    """
    draw, oracle, origin = random.Random(seed), Oracle(library), None
    progress = Progress(bookmarks=[Bookmark(version=version)])
    for generation in range(3):
        if not origin or draw.random() < 0.8:
            names = draw.sample(list(SOURCES), draw.choice([1, 2, 2, 3, 3]))
            phases = random_phases(draw, names)
        step, more = progress.step, draw.randint(10, 60)
        length = draw.choice([{"steps": step + more}, {"tokens": progress.tokens + more * STEP_TOKENS}])
        config, manifest = library.new_run(folder / str(generation), names, phases, origin, **length)
        if origin:
            Origin(config).copy_to(config, manifest)
            progress = Checkpoint.open(step_folder(RunFolder.of(config), step)).marker.progress
        last = aimed(progress, config, manifest).horizons[-1].steps
        origin = train(draw, oracle, config, manifest, progress, draw.choice([last, draw.randint(step + 1, last)]))
        progress = Checkpoint.open(origin).marker.progress
    return oracle


@pytest.mark.parametrize("seed", range(8))
def test_no_text_is_read_twice_before_its_source_is_used_up(library, small_windows, tmp_path, seed):
    assert any(read_a_family(library, tmp_path, seed).epochs.values())


def test_a_budget_is_met_under_each_phases_own_weights(library, tmp_path):
    phases = [{"corpus.weights": {"web": 1, "code": 3}, "train.batch_size": 4}, {"corpus.weights": {"books": 1}}]
    phases = [{"share": 0.5, "data.seq_len": 64, "train.batch_size": 12} | one for one in phases]
    config, manifest = library.new_run(tmp_path, list(SOURCES), phases, tokens=60_000)
    phases, run = phases_of(config, aimed(Progress(), config, manifest).horizons), RunFolder.of(config)
    for phase, bookmark in zip(phases, bookmarks_through(phases[-1], phases, [Bookmark()], manifest, run), strict=True):
        size = phase.config.train.batch_size
        loader = Loader(
            manifest, run, size, layout(1).model_copy(update={"micro_batch_size": size}), 0, phase.index, bookmark
        )
        tokens = sum(len(loader.micro_batches(step)[0].input_ids) for step in range(len(phase.steps)))
        assert tokens == pytest.approx(30_000, abs=size * 64)


def test_the_first_version_of_the_order_breaks_the_rule(library, small_windows, tmp_path):
    with pytest.raises(AssertionError, match="repeated before it is used up"):
        read_a_family(library, tmp_path, 0, version=1)


def test_each_phase_draws_its_mixture_and_the_epochs_are_as_announced(library, tmp_path):
    phases = [{"corpus.weights": {"web": 1, "code": 3}}, {}, {"corpus": {"weights": {"books": 1}}}]
    phases = [one | {"share": 1 / 3, "data.seq_len": 24, "train.batch_size": 12} for one in phases]
    config, manifest = library.new_run(tmp_path, list(SOURCES), phases, steps=180)
    phases, run = phases_of(config, Progress().aimed_at(180).horizons), RunFolder.of(config)
    sources, drawn = np.array([shard.source for shard in manifest.shards]), []
    for phase, bookmark in enumerate(bookmarks_through(phases[-1], phases, [Bookmark()], manifest, run)):
        shards = Loader(manifest, run, 12, layout(1), 0, phase, bookmark).addresses(range(60))[..., 1]
        drawn.append(np.bincount(sources[shards.ravel()], minlength=3))
    sizes = np.array([manifest.totals(Dataset("train"), source)["examples"] for source in range(3)])
    assert np.array(drawn) == pytest.approx(720 * np.array([[0.25, 0, 0.75], sizes / sizes.sum(), [0, 1, 0]]), abs=2)
    epochs = source_epochs(manifest, phases)
    assert epochs == pytest.approx(dict(zip(SOURCES, sum(drawn) / sizes, strict=True)), rel=0.01)
    _, warning = describe_epochs(epochs)
    assert "code" in warning and "web" not in warning


@pytest.mark.parametrize("given", [["corpus.weights={b: 2, c: 1}"], ["corpus.weights.b=2", "corpus.weights.c=1"]])
@pytest.mark.parametrize(
    "corpus", ["[a, b, x/c.txt]", "[{path: a, weight: 1}, {path: b, weight: 1}, {path: c, weight: 5}]"]
)
def test_weights_by_name_replace_all_the_sources_own(corpus, given):
    assert load_config("gpt2", [f"corpus={corpus}", *given]).source_weights == [0, 2, 1]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("corpus.weights={book: 1}", "Did you mean `books`"),
        ("phases=[{share: 1, corpus.weights: {wiki: 1}}]", "Phase 1: .* The sources are web, books."),
        ("corpus.weights={web: -1}", "0 or more"),
        ("phases=[{share: 1, corpus.weights: [1, 2]}]", "0 or more"),
        ("corpus.weights={web: 0}", "nothing to read"),
        ("phases=[{share: 1, corpus: {field: text}}]", "cannot set `corpus.field`"),
    ],
)
def test_weights_that_make_no_sense_are_refused(setting, message):
    with pytest.raises(InputError, match=message):
        load_config("gpt2", ["corpus=[web, books]", setting])
