"""The whole preprocessing stage: a tokenizer, Beam's stages, and the manifest that pins their output."""

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import tee

from pipeline.audit.balance import refuse_unbalanced_labels
from pipeline.audit.method import Audit, audit_of
from pipeline.config.load import open_run
from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.hardware import count_cores
from pipeline.io.ownership import remove_marked
from pipeline.io.paths import is_remote, remove
from pipeline.io.storage import Marker, digest, temporary_for
from pipeline.methods.registry import families
from pipeline.run import events
from pipeline.run.files import KEY, remove_scratch
from pipeline.run.folder import RunFolder
from pipeline.sampling.build import build_sampler
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.manifest.records import Shard
from pipeline.shards.manifest.table import ShardTable
from pipeline.strided_sample import spread_over
from pipeline.tokenizer.folder import MARKER_NAME, load_tokenizer, save_tokenizer, tokenizer_digest
from preprocess.beam.merge import with_merges
from preprocess.beam.runners import load_local_runner, run_beam
from preprocess.corpus.groups import Corpus
from preprocess.curation.curator import Curator
from preprocess.curation.dedup import dedup_stages
from preprocess.curation.held_out import held_out_stages
from preprocess.curation.report import report_dropped
from preprocess.data_format import data_format_of
from preprocess.job import Job, Stage
from preprocess.methods.base import preprocessing_of
from preprocess.phrases import report_units, unit_stages
from preprocess.stages.example_stage import WRITE_EXAMPLES, ExampleTask, StoredExamples, all_tasks
from preprocess.stages.given_tokenizer import copy_given_tokenizer, has_fixed_tokenizer
from preprocess.stages.markers import load_markers
from preprocess.stages.marking_stage import marking_stages
from preprocess.stages.store_stage import READING_STAGES, TOKENISE, report_reading
from preprocess.stages.stored import stored_groups
from preprocess.stages.vocabulary import SAMPLE, TRAIN_TOKENIZER, shared_tokenizer
from preprocess.stages.word_counts import COUNT_WORDS
from preprocess.stages.word_vectors import vector_stages

_SHARDS_TO_LOOK_AT = 8
_SECONDS_TO_WRITE_A_FILE = 600

# Runs the stages on so many workers.
Runner = Callable[[Job, Sequence[Stage], int], None]


class TrainedOn(Marker):
    """The marker that says which inputs a tokenizer was trained on."""

    inputs: str


def prepare(config: Config, runner: Runner = run_beam) -> None:
    """Preprocesses a run's corpus. With a manifest already in place, it rebuilds the shards that are missing."""
    corpus = Corpus.of(config)
    job = Job(config, corpus.groups(config.data.shard_size), data_format=data_format_of(config))
    prepare_groups(job, corpus, runner)


def prepare_groups(job: Job, corpus: Corpus, runner: Runner) -> None:
    """Runs every preprocessing stage on the job's groups, and writes the manifest."""
    config, run = job.config, job.run
    own = preprocessing_of(config)
    stages = [
        *own.stages_before_reading(),
        *(READING_STAGES if any(group.packed for group in job.groups) else []),
        *_provide_tokenizer(config, corpus),
        *vector_stages(config),
        *own.stages_before_tokenising(),
        *marking_stages(job),
        TOKENISE,
        *dedup_stages(config),
        *held_out_stages(job),
        *unit_stages(config),
        *own.stages_before_examples(),
        WRITE_EXAMPLES,
    ]
    workers = config.preprocess.workers
    runner(job, with_merges(job, stages), min(count_cores(), job.expected_shards) if workers == "auto" else workers)
    manifest = _build_manifest(job, corpus)
    if run.manifest.is_file() and Manifest.of(run).fingerprint != manifest.fingerprint:
        raise InputError(
            f"Shards of {run.root} are missing, and the corpus no longer gives the same ones. "
            "Restore the shards or the corpus, or choose a new output. If an earlier release of Maskwright made them, "
            "its `maskwright preprocess` can make them again."
        )
    manifest.save(run.manifest)
    _remove_temporary_files(config)


def _remove_temporary_files(config: Config) -> None:
    """Also those that killed jobs left. In a shared folder, a recent one may be another run's."""
    run = RunFolder.of(config)
    remove_scratch(run.scratch)
    if is_remote(run.shards):
        return
    newest = time.time() - (_SECONDS_TO_WRITE_A_FILE if config.data.dir else 0)
    for path in [*run.shards.glob("*/.*.tmp"), *run.shards.glob("*/[0-9a-f][0-9a-f]/.*.tmp")]:
        with suppress(FileNotFoundError):
            if re.match(KEY, temporary_for(path.name) or "") and path.stat().st_mtime <= newest:
                remove(path)


def _provide_tokenizer(config: Config, corpus: Corpus) -> list[Stage]:
    """Puts the tokenizer into the run folder, or returns the stages that will."""
    run = RunFolder.of(config)
    if has_fixed_tokenizer(config):
        return []
    if config.tokenizer.pretrained:
        if not (run.tokenizer / MARKER_NAME).is_file():  # The launcher brings it, as a node may have no internet.
            copy_given_tokenizer(config)
        return []
    remove_marked(run.tokenizer)  # Nothing is pinned yet, so what an earlier attempt left may be for other settings.
    shared = shared_tokenizer(config)
    if config.data.dir is None:
        # The run's own folder shares with nobody yet, so its tokenizer must come from the corpus as it is now.
        trained_on = shared.with_suffix(".json")
        curator = Curator(config.curate)
        own = [[index, curator.of(source).identity] for index, source in enumerate(config.corpus) if source.curate]
        inputs = digest(corpus.digest, curator.identity, config.data.shard_size, *own)
        if not trained_on.is_file() or TrainedOn.load(trained_on).inputs != inputs:
            remove_marked(shared)
            TrainedOn(inputs=inputs).save(trained_on)
    if not (shared / MARKER_NAME).is_file():
        return COUNT_WORDS if config.tokenizer.algorithm == "words" else [SAMPLE, TRAIN_TOKENIZER]
    events.notice(f"Using the tokenizer that was already trained with these settings, in {shared}.")
    save_tokenizer(load_tokenizer(shared), run.tokenizer)
    return []


def _build_manifest(job: Job, corpus: Corpus) -> Manifest:
    report_reading(job)
    config, tokenizer = job.config, tokenizer_digest(job.run.tokenizer)
    counts, dropped, tasks = Counter[str](), Counter[str](), all_tasks(job)
    first, own_fields = tasks[0], preprocessing_of(config).report(job)

    def shards() -> Iterator[Shard]:
        behind, ahead = tee(tasks)
        for task, stored in zip(behind, load_markers(StoredExamples, (task.marker for task in ahead)), strict=True):
            dropped.update(task.removed.documents)
            counts.subtract({"tokens": task.removed.tokens, "unknown_tokens": task.removed.unknown_tokens})
            yield _record_of(task, stored)

    table = ShardTable.write(job.run.manifest.parent, shards(), tokenizer, own_fields.get("entities"))
    counts["documents"] -= dropped.total()
    for _, group in stored_groups(job):
        dropped.update(group.dropped)
        counts["repaired"] += group.repaired
        for shard in group.shards:
            counts.update(documents=shard.file.rows[0], tokens=shard.tokens, unknown_tokens=shard.unknown_tokens)
    manifest = Manifest(
        config=config.updated("data", passes=first.passes),
        data_format=job.data_format,
        inputs=corpus.digest,
        tokenizer=tokenizer,
        shard_table=table,
        shares_cuts=first.shares_cuts,
        dropped=+dropped,
        **counts,
        **own_fields,
    )
    report_units(job)
    report_dropped(job)
    _check_examples(manifest, audit_of(manifest, job.run.shards))
    if not job.run.has_checkpoints():  # A run that has begun goes on with the examples that it had.
        refuse_unbalanced_labels(manifest, job.run.shards)
    _report_remark(manifest, job.run)
    return manifest


def _record_of(task: ExampleTask, stored: StoredExamples) -> Shard:
    return Shard(
        store=task.store,
        units=task.units,
        links=task.links,
        counts=task.count_files(),
        removed=task.removed.file,
        source=task.source,
        held_out_below=task.held_out_below,
        examples=task.examples(stored),
    )


def _check_examples(manifest: Manifest, audit: Audit) -> None:
    data, phases = manifest.config.data, range(len(manifest.config.phase_shares))
    if not all(manifest.totals(Dataset("train", phase))["examples"] for phase in phases):
        raise InputError(f"The corpus gives no training examples. {audit.TO_GET_EXAMPLES}.")
    manifest.check_weights()
    if not all(manifest.totals(Dataset("valid", phase))["examples"] for phase in phases):
        if data.valid or manifest.has_validation_corpus:
            remedy = audit.TO_GET_VALIDATION_EXAMPLES
            raise InputError(f"The validation corpus gives no examples. Check its files, or {remedy}.")
        if data.valid_fraction:
            events.notice("The corpus is too small to hold out validation examples, so there will be no valid_loss.")
    elif data.valid_fraction and manifest.config.has_weights and not manifest.has_validation_corpus:
        for index, name in enumerate(manifest.config.source_names):
            if not manifest.totals(Dataset("valid"), index)["examples"]:
                events.notice(f"Source {name} is too small to hold out validation examples.")


def _report_remark(manifest: Manifest, run: RunFolder) -> None:
    passes = [part.file.read(run.shards)[0] for _, part in spread_over(manifest.dataset(TRAIN), _SHARDS_TO_LOOK_AT)]
    if remark := build_sampler(manifest.config, manifest.load_tokenizer(run), TRAIN).remark(passes):
        events.notice(remark)


def warm_up() -> None:
    """Does the imports that a job on this machine needs, while the launcher is still checking its inputs."""
    families()
    load_local_runner()


def main(root: str, address: str = "", workers: str = "") -> None:
    """Preprocesses the run in `root`, as a process of its own.

    `address` and `workers` are those of a Dask cluster that was started for this job.
    """
    events.end_with_launcher()
    with events.reporting_failure(os.environ[events.TITLE_VARIABLE]):
        config = open_run(root)[0]
        own = {"runner": "dask", "address": address, "timeout": config.launch.start_timeout}
        prepare(config.updated("preprocess", **own, workers=int(workers)) if address else config)
    os._exit(0)  # All is on disk. Unloading Beam would take longer than a small corpus does.


if __name__ == "__main__":
    main(*sys.argv[1:])
