"""The whole preprocessing stage: a tokenizer, Beam's stages, and the manifest that pins their output."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence

from pipeline import events
from pipeline.config.compatibility import check_vocabulary
from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.hardware import count_cores
from pipeline.run_folder import RunFolder, open_run
from pipeline.samplers import build_sampler
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest import Manifest, Shard
from pipeline.storage import Marker
from pipeline.tokenizer.folder import load_tokenizer, save_tokenizer, tokenizer_digest
from pipeline.tokenizer.pretrained import load_pretrained
from preprocess.example_stage import WRITE_EXAMPLES, StoredExamples, all_tasks
from preprocess.groups import Corpus
from preprocess.job import Job, Stage
from preprocess.local_runner import run_locally
from preprocess.store_stage import TOKENISE, StoredGroup, stored_groups
from preprocess.units import report_units, unit_stages
from preprocess.vocabulary import SAMPLE, TRAIN_TOKENIZER, shared_tokenizer

_SHARDS_TO_LOOK_AT = 8

# Runs the stages on so many workers.
Runner = Callable[[Job, Sequence[Stage], int], None]


class TrainedOn(Marker):
    inputs: str


def prepare(config: Config, runner: Runner = run_locally) -> None:
    """With a manifest already in place, this rebuilds the shards that are missing."""
    run = RunFolder.of(config)
    corpus = Corpus.of(config)
    job = Job(config, corpus.groups(config.data.shard_size))
    shutil.rmtree(run.scratch, ignore_errors=True)
    stages = [*_provide_tokenizer(config, corpus), TOKENISE, *unit_stages(config), WRITE_EXAMPLES]
    workers = config.preprocess.workers
    runner(job, stages, min(count_cores(), len(job.groups)) if workers == "auto" else workers)
    shutil.rmtree(run.scratch, ignore_errors=True)
    manifest = _build_manifest(job, corpus)
    if run.manifest.is_file() and Manifest.of(run).fingerprint != manifest.fingerprint:
        raise InputError(
            f"Shards of {run.root} are missing, and the corpus no longer gives the same ones. "
            "Restore the shards or the corpus, or choose a new output."
        )
    manifest.save(run.manifest)


def _provide_tokenizer(config: Config, corpus: Corpus) -> list[Stage]:
    """Puts the tokenizer into the run folder, or returns the stages that will."""
    run = RunFolder.of(config)
    if config.fork_from or run.manifest.is_file() or any(run.checkpoints.glob("step-*")):
        return []
    name = config.tokenizer.pretrained
    given = load_pretrained(name, config.tokenizer.lowercase) if name else None
    if given:
        check_vocabulary(config, given.vocab_size)
    # Nothing is pinned yet, so what an earlier attempt left may be for other settings.
    shutil.rmtree(run.tokenizer, ignore_errors=True)
    if given:
        save_tokenizer(given, run.tokenizer)
        return []
    shared = shared_tokenizer(config)
    if config.data.dir is None:
        # The run's own folder shares with nobody yet, so its tokenizer must come from the corpus as it is now.
        trained_on = shared.with_suffix(".json")
        if not trained_on.is_file() or TrainedOn.load(trained_on).inputs != corpus.digest:
            shutil.rmtree(shared, ignore_errors=True)
            TrainedOn(inputs=corpus.digest).save(trained_on)
    if not shared.is_dir():
        return [SAMPLE, TRAIN_TOKENIZER]
    events.notice(f"Using the tokenizer that was already trained with these settings, in {shared}.")
    save_tokenizer(load_tokenizer(shared), run.tokenizer)
    return []


def _build_manifest(job: Job, corpus: Corpus) -> Manifest:
    groups = [stored for _, stored in stored_groups(job)]
    stored = [shard for group in groups for shard in group.shards]
    tasks = all_tasks(job)
    manifest = Manifest(
        config=job.config.updated("data", passes=tasks[0].passes),
        inputs=corpus.digest,
        tokenizer=tokenizer_digest(job.run.tokenizer),
        shards=[
            Shard(
                store=task.store,
                units=task.units,
                held_out_below=task.held_out_below,
                examples=StoredExamples.load(task.marker).datasets,
            )
            for task in tasks
        ],
        documents=sum(shard.file.rows[0] for shard in stored),
        tokens=sum(shard.tokens for shard in stored),
        unknown_tokens=sum(shard.unknown_tokens for shard in stored),
        dropped=sum((Counter(group.dropped) for group in groups), Counter()),
    )
    _report_forms(groups)
    report_units(job)
    _check_examples(manifest)
    _report_remark(manifest, job.run)
    return manifest


def _check_examples(manifest: Manifest) -> None:
    data, phases = manifest.config.data, range(len(manifest.config.phase_shares))
    if not all(manifest.totals(Dataset("train", phase))["examples"] for phase in phases):
        raise InputError(
            "The corpus gives no training examples. Add text, or lower data.valid_fraction or data.seq_len."
        )
    if not all(manifest.totals(Dataset("valid", phase))["examples"] for phase in phases):
        if data.valid:
            raise InputError("data.valid gives no examples. Check its files, or add text to them.")
        if data.valid_fraction:
            events.notice("The corpus is too small to hold out validation examples, so there will be no valid_loss.")


def _report_remark(manifest: Manifest, run: RunFolder) -> None:
    parts = [part for _, part in manifest.dataset(TRAIN)]
    passes = [part.file.read(run.shards)[0] for part in parts[:: -(-len(parts) // _SHARDS_TO_LOOK_AT)]]
    if remark := build_sampler(manifest.config, load_tokenizer(run.tokenizer), TRAIN).remark(passes):
        events.notice(remark)


def _report_forms(groups: list[StoredGroup]) -> None:
    files: dict[str, set[str]] = {}
    for group in groups:
        for form, names in group.forms.items():
            files.setdefault(form, set()).update(names)
    for form, found in files.items():
        others = f" and {len(found) - 1:,} more" if len(found) > 1 else ""
        events.notice(f"Read {min(found)}{others} as {form}.")


if __name__ == "__main__":
    events.end_with_launcher()
    with events.reporting_failure("Preprocessing"):
        prepare(open_run(sys.argv[1])[0])
    os._exit(0)  # All is on disk. Unloading Beam would take longer than a small corpus does.
