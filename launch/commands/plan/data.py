"""A run's data before it is made: a sample that is really preprocessed, and what the whole would come to."""

import io
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rich.filesize import decimal

from launch.commands.plan.stand_in import BYTES_FOR_A_TOKEN, assumed_size, with_stand_in_corpus
from launch.display import say
from launch.stages.data_stage import match_pinned_data
from launch.stages.order import check_inputs, copy_inputs
from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.io.paths import files_under, remove, walk_files
from pipeline.run.folder import RunFolder
from pipeline.shards.manifest import Manifest
from pipeline.shards.manifest.records import ExampleSet, Shard
from pipeline.shards.store import ALL_HASHES
from preprocess.beam.shuffle import MERGED_FILE_SIZE, count_levels
from preprocess.corpus.groups import Corpus
from preprocess.job import Job
from preprocess.stages.corpus_sample import SourceSample, draw_samples, prepare_samples
from preprocess.stages.example_stage import count_passes
from preprocess.stages.stored import stored_groups
from preprocess.stages.task_stage import prepare_tasks

_SAMPLE_SIZES = 4_000_000, 16_000_000  # Between these, enough to learn the vocabulary.
_BYTES_FOR_A_PIECE = 256
_CELLS_EXPONENT = 0.8  # GloVe's paper finds its cells to grow as this power of the text.
_HEAPS_EXPONENT = 0.55  # Distinct words grow as this power of the text.


class Space(NamedTuple):
    """An amount of disk space, in bytes and in files."""

    size: float  # bytes
    files: float


@dataclass(frozen=True)
class Data:
    """A run's data as a plan knows it: real examples, and the sizes for the whole corpus."""

    config: Config
    run: RunFolder  # Where `at_hand` lies.
    at_hand: Manifest  # real examples
    whole: Manifest  # The same, with the whole corpus's counts and sizes.
    vocab_size: int
    stored: Space  # with the tokenizer and the initial model
    scratch: Space = Space(0, 0)  # noqa: RUF009  Beside that, while it is made.
    sampled: int = 0  # Bytes of text that it all rests on, unless that is all of it.
    assumption: str = ""  # What stands in for a corpus that is not at hand.


def survey(config: Config, folder: Path, corpus_size: str | int | None = None) -> Data:
    """Returns the run's data if it exists, and else estimates it by preprocessing a sample. Writes only in `folder`.

    Without a corpus, other text stands in for one of `corpus_size`, or for one epoch of `train.tokens`.
    """
    text = assumed_size(config, corpus_size)
    if not text and config.output and (run := RunFolder.of(config)).manifest.is_file():
        manifest = Manifest.of(run)
        if manifest.is_present(run.shards):
            return _as_it_is(match_pinned_data(config, manifest.config, manifest))
    trial = config.model_copy(update={"output": str(folder / "run"), "fork_from": None}).updated("data", dir=None)
    if config.tasks:
        trial, _ = check_inputs(trial, ["preprocess"])
        copy_inputs(trial)
        prepare_tasks(trial)
        return _as_it_is(trial.updated("data", passes=Manifest.of(RunFolder.of(trial)).config.data.passes))
    if text:
        return _assumed(trial, folder, text)
    listed = config.model_copy(update={"output": config.output or trial.output, "fork_from": None})
    check_inputs(listed, ["preprocess"])
    corpus, (least, most) = Corpus.of(listed), _SAMPLE_SIZES
    size = min(most, max(least, _BYTES_FOR_A_PIECE * (config.tokenizer.vocab_size or 0)))
    say("Preprocessing a sample of the corpus.")
    samples = draw_samples(corpus.groups(config.data.shard_size), size)
    return _scaled_up(trial, samples, *_prepare(trial.updated("data", passes=1), corpus, samples))


def _assumed(config: Config, folder: Path, text: float) -> Data:
    small = with_stand_in_corpus(config, folder)
    check_inputs(small, ["preprocess"])
    corpus = Corpus.of(small)
    (sample,) = draw_samples(corpus.groups(config.data.shard_size), _SAMPLE_SIZES[1])
    job, scratch = _prepare(small.updated("data", passes=1), corpus, [sample])
    scale = text / BYTES_FOR_A_TOKEN / Manifest.of(job.run).tokens
    whole = small.model_copy(update={"tokenizer": config.tokenizer})
    data = _scaled_up(whole, [replace(sample, text=sample.text * scale)], job, scratch)
    return replace(data, assumption=f"for {decimal(round(text))} of text, at {BYTES_FOR_A_TOKEN} bytes a token")


def _prepare(config: Config, corpus: Corpus, samples: list[SourceSample]) -> tuple[Job, dict[str, int]]:
    try:
        with redirect_stderr(io.StringIO()):  # Its remarks would be about the sample.
            copy_inputs(config)
            return prepare_samples(config, corpus, samples)
    except InputError as error:
        half = (config.tokenizer.vocab_size or 0) // 2
        if not ("its sample gives" in str(error) and half >= 300 and any(one.scale > 1 for one in samples)):
            raise
        remove(RunFolder.of(config).root)
        return _prepare(config.updated("tokenizer", vocab_size=half), corpus, samples)


def _as_it_is(config: Config) -> Data:
    run = RunFolder.of(config)
    manifest = Manifest.of(run)
    folders = dict.fromkeys([run.manifest.parent, run.shards, run.tokenizer, run.initial])
    sizes = [size for folder in folders for _, size in walk_files(folder)]
    return Data(config, run, manifest, manifest, manifest.load_tokenizer(run).vocab_size, Space(sum(sizes), len(sizes)))


def _scaled_up(config: Config, samples: list[SourceSample], job: Job, scratch: dict[str, int]) -> Data:
    run, manifest = job.run, Manifest.of(job.run)
    scales = {(sample.groups[0].source, sample.groups[0].held_out): sample.scale for sample in samples}
    training = [
        (shard, scales[group.source, False])
        for group, stored in stored_groups(job)
        for shard in stored.shards
        if not group.held_out
    ]
    totals = (sum(getattr(shard, name) * scale for shard, scale in training) for name in ("tokens", "sentences"))
    config = config.updated("data", passes=count_passes(Job(config, job.groups), *totals))
    shards = [
        _scaled(shard, scales[config.sources[shard.source], shard.held_out_below == ALL_HASHES], config)
        for shard in manifest.shards
    ]
    sampled = sum(len(document.text) for sample in samples for document in sample.documents)
    scale = sum(sample.text for sample in samples) / sampled
    tokens = sum(part.tokens for shard in shards for name, part in shard.examples.items() if name in ("train", "valid"))
    whole = manifest.with_shards(shards, config=config, tokens=tokens)

    learned = vocab_size = manifest.load_tokenizer(run).vocab_size
    if config.tokenizer.vocab_size:
        growth = scale**_HEAPS_EXPONENT if config.tokenizer.algorithm == "words" else config.tokenizer.vocab_size
        vocab_size = min(config.tokenizer.vocab_size, round(learned * growth))
    files = {name: size for name, size in files_under(run.root).items() if not name.endswith(".chunks")}
    size = sum(files.values()) + whole.size - manifest.size
    listed = {file.path for file in manifest.files()}
    for group, marker in stored_groups(job):  # Marks to which phrases were added stay on the disk beside their copy.
        unlisted = sum(one.marks.size for one in marker.shards if one.marks and one.marks.path not in listed)
        size += round(unlisted * (scales[group.source, group.held_out] - 1))
    if learned <= 2**16 < vocab_size:  # The ids are twice as wide.
        size += 2 * tokens
    of_shards = tuple(f"data/{folder}/" for folder in manifest.shard_table.folders)
    each = sum(name.startswith(of_shards) for name in files) / len(shards)
    more = sum(sample.count_shards(config.data.shard_size) for sample in samples) - len(shards)
    stored = Space(size, len(files) + each * more)
    return Data(
        config,
        run,
        manifest,
        whole,
        vocab_size,
        stored,
        _scratch(config, samples, scratch, sampled),
        sampled if scale > 1 else 0,
    )


def _scaled(shard: Shard, scale: float, config: Config) -> Shard:
    cells = shard.counts[1:]
    growth = scale**_CELLS_EXPONENT if cells else scale  # of the examples

    def part(name: str, one: ExampleSet) -> ExampleSet:
        passes = int(config.data.passes) if name.startswith("train") else 1
        file = {"size": round(one.file.size * growth * passes), "rows": [round(one.file.rows[0] * growth)] * passes}
        counts = {"documents": round(one.documents * scale), "tokens": round(one.tokens * scale)}
        length = (one.example_tokens or 0) / max(1, one.file.rows[0])
        counts["example_tokens"] = round(length * round(one.file.rows[0] * growth) * passes)
        return one.model_copy(update={"file": one.file.model_copy(update=file), **counts})

    files: dict[str, Any] = {
        name: file.model_copy(update={"size": round(file.size * scale)})
        for name, file in shard
        if file in shard.store_files
    }
    files["counts"] = shard.counts[:1] + [one.model_copy(update={"size": round(one.size * growth)}) for one in cells]
    return shard.model_copy(
        update=files | {"examples": {name: part(name, one) for name, one in shard.examples.items()}}
    )


def _scratch(config: Config, samples: list[SourceSample], files: dict[str, int], sampled: float) -> Space:
    """Only some files are unpacked, and the tokenizer's text is bounded. The rest grows with the corpus."""
    text = sum(sample.text for sample in samples)
    packed = sum(one.size * sample.text_per_size for sample in samples for one in sample.groups if one.packed)
    chunks = sum(size for name, size in files.items() if name.startswith("chunks/"))
    others = [size for name, size in files.items() if not name.startswith(("chunks/", "samples/"))]
    size = (chunks * packed + sum(others) * text) / sampled + min(text, config.tokenizer.sample_size or 0)
    shards = sum(sample.count_shards(config.data.shard_size) for sample in samples)
    each = packed / text + bool(others) + bool(config.tokenizer.sample_size)  # A chunk, its counts, and its passages.
    merged = count_levels(shards) * sum(others) * text / sampled  # Each level of a shuffle is a copy of its records.
    return Space(size + merged, len(others) + each * shards + merged / MERGED_FILE_SIZE)
