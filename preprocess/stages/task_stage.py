"""A fine-tuning's data, in the same shards as pretraining's. Labelled sets are small, so it needs no Beam."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from pipeline.config.schema import Config
from pipeline.config.tasks import Task
from pipeline.errors import InputError
from pipeline.io.paths import place
from pipeline.io.storage import digest
from pipeline.ragged import Columns
from pipeline.run import events
from pipeline.run.folder import RunFolder
from pipeline.shards.arrow_file import ArrowFile, content_hash
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest, TaskFile
from pipeline.shards.manifest.records import ExampleSet, Shard
from pipeline.shards.manifest.table import ShardTable
from pipeline.tasks.classes import count_labels, describe_classes
from pipeline.tasks.examples import TaskExamples
from pipeline.tasks.held_out import Question, all_questions, without_held_out
from pipeline.tasks.records import Record
from pipeline.tokenizer.folder import load_tokenizer, tokenizer_digest
from preprocess.task_files.reading import read_task

_NOTABLE_UNKNOWN = 0.03
_IN_VALIDATION, _IRRELEVANT = "in_validation", "nothing_relevant"
_LEFT_OUT = {_IN_VALIDATION: "records that are also in valid_file", _IRRELEVANT: "queries with no relevant candidate"}


def settle_tasks(config: Config) -> Config:
    """Reads every file, so that a mistake shows at once, and fills in what the training files decide."""
    tasks = [_settled(config, task) for task in config.tasks]
    held_out = _held_out(tasks)
    for task in tasks:
        _training_records(task, held_out)
    if config.finetune.answer_steps and not any(task.task == "classify" and task.pairs for task in tasks):
        events.notice("No task classifies pairs, so finetune.answer_steps has nothing to do.")
    return config.model_copy(update={"tasks": tasks})


def _settled(config: Config, task: Task) -> Task:
    records, found = _records(task, task.train_file), dict[str, object]()
    if task.task in ("classify", "tag") and not task.labels:
        seen = count_labels(task, records).keys()
        if len(seen) < 2:
            raise InputError(f"Every label in {task.train_file[0]} is `{min(seen)}`. Check columns.label.")
        if task.task == "classify" and len(seen) > max(20, len(records) // 2):
            raise InputError(
                f"{task.train_file[0]} has {len(seen):,} classes in {len(records):,} records. "
                "Check columns.label, or use task=regress. If they are right, list them in labels=[…]."
            )
        is_numbered = all(label.removeprefix("-").isdecimal() for label in seen)
        found["labels"] = sorted(seen, key=(lambda label: (int(label), label)) if is_numbered else None)
    if task.task in ("classify", "regress"):
        found["pairs"] = pairs = len(records[0].texts) > 1
        if task.both_orders is True and not pairs:
            raise InputError(f"both_orders has no effect, as {task.train_file[0]} has no pairs. Remove it.")
        if task.both_orders == "auto":
            found["both_orders"] = pairs and task.task == "regress" and config.objective.is_decoder
    if task.task == "span" and task.unanswerable == "auto":
        found["unanswerable"] = not all(record.label for record in records)
    return task.model_copy(update=found)


def as_pinned(config: Config, pinned: Config) -> Config:
    """Returns the config with what `settle_tasks` found when the data was made, as the files may be gone."""

    def filled(task: Task, before: Task) -> Task:
        open_keys = [
            key for key in ("labels", "pairs", "both_orders", "unanswerable") if getattr(task, key) in ([], "auto")
        ]
        return task.model_copy(update={key: getattr(before, key) for key in open_keys})

    tasks = [filled(*both) for both in zip(config.tasks, pinned.tasks, strict=False)]
    return config.model_copy(update={"tasks": tasks + config.tasks[len(tasks) :]})


def _records(task: Task, files: Sequence[str]) -> list[Record]:
    """A command reads each file once, though the task has been settled in between."""
    settled = {"pairs": "auto", "both_orders": "auto", "unanswerable": "auto", "labels": []}
    last = _last_reading(task.model_copy(update=settled).model_dump_json(), *map(_describe, files), *files)
    if last:
        # Listed labels decide what is merged or missing, unless they are just those that were found.
        has_labels = last["labels"] == task.labels or (
            not last["labels"] and count_labels(task, last["records"]).keys() == {*task.labels}
        )
        if has_labels and task.pairs in ("auto", len(last["records"][0].texts) > 1):
            return last["records"]
    read = read_task(files, task)
    if not last:
        events.notice(read.description)
    last.update(labels=task.labels, records=read.records)
    return read.records


@lru_cache(maxsize=64)
def _last_reading(*key: object) -> dict[str, Any]:
    return {}


def _describe(file: str) -> tuple[int, str]:
    """Its size and hash. The readers explain a file that cannot be read."""
    try:
        with place(file).open("rb") as stream:
            sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
            return stream.tell(), sha256
    except OSError:
        return 0, ""


def _held_out(tasks: Sequence[Task]) -> set[Question]:
    """Of all the tasks, as they train one model."""
    validated = (task for task in tasks if task.valid_file)
    return set().union(*(all_questions(task.task, _records(task, task.valid_file)) for task in validated))


def _training_records(task: Task, held_out: set[Question]) -> list[Record]:
    return without_held_out(task.task, _records(task, task.train_file), held_out, task.train_file[0])


def training_texts(config: Config) -> Iterator[bytes]:
    """Yields the texts of all tasks' training records, without those that are held out."""
    held_out = _held_out(config.tasks)
    for task in config.tasks:
        for record in _training_records(task, held_out):
            yield from (text.encode(errors="replace") for text in (*record.texts, *record.options))


def _paths(config: Config) -> list[str]:
    return [path for task in config.tasks for path in (*task.train_file, *task.valid_file)]


def changed_files(config: Config, manifest: Manifest) -> list[str]:
    """Returns the tasks' files whose content has changed since the shards were made."""
    paths = _paths(config)
    return [
        path for path, was in zip(paths, manifest.task_files, strict=True) if _describe(path)[1] not in ("", was.sha256)
    ]


def with_moved_files(manifest: Manifest, config: Config, last_start: Config) -> Config:
    """Returns the manifest's config, with `config`'s paths if the same files are there, or were at the last start."""
    hashes = [_describe(path)[1] for path in _paths(config)]
    are_same = hashes == [file.sha256 for file in manifest.task_files] or _paths(config) == _paths(last_start)
    if not are_same or len(config.tasks) != len(manifest.config.tasks):
        return manifest.config
    both = zip(manifest.config.tasks, config.tasks, strict=True)
    moved = [was.model_copy(update={"train_file": now.train_file, "valid_file": now.valid_file}) for was, now in both]
    return manifest.config.model_copy(update={"tasks": moved})


def prepare_tasks(config: Config) -> None:
    """Writes a fine-tuning's shards and manifest, from a settled `config`.

    With a manifest already in place, it rebuilds the shards.
    """
    run, shards, files, dropped, unknown = RunFolder.of(config), [], [], Counter[str](), 0
    tokenizer, held_out = load_tokenizer(run.tokenizer), _held_out(config.tasks)
    if run.manifest.is_file() and _IN_VALIDATION not in Manifest.of(run).dropped:
        held_out = set()  # Its shards are rebuilt as they were.
    for index, (name, task) in enumerate(zip(config.task_names, config.tasks, strict=True)):
        for split, paths in filter(lambda both: both[1], (("train", task.train_file), ("valid", task.valid_file))):
            records = _records(task, paths)
            for path in paths:
                size, sha256 = _describe(path)
                where = {"task": name, "split": split, "path": path.rpartition("/")[2]}
                files.append(TaskFile(**where, size=size, sha256=sha256, records=len(records)))
            unseen = _training_records(task, held_out) if split == "train" else records
            usable = [record for record in unseen if task.task != "rank" or max(record.label) > 0]
            if not usable:
                raise InputError(f"No query in {paths[0]} has a relevant candidate. Check columns.label.")
            examples = TaskExamples(config, index, usable, tokenizer)
            left_out = Counter({_IN_VALIDATION: len(records) - len(unseen), _IRRELEVANT: len(unseen) - len(usable)})
            dropped += left_out
            unknown += int((examples.texts.store.tokens.values == tokenizer.specials.unk).sum())
            shards.append(_write(run, examples, split, index, len(config.phase_shares)))
            title = (
                ("Training" if split == "train" else "Validation")
                + " data"
                + (f" of {name}" if config.tasks[1:] else "")
            )
            _report(title, examples, left_out, config)
            if task.labels:
                events.notice(f"{title} has {describe_classes(task, usable)}.")
    parts = [next(iter(shard.examples.values())) for shard in shards]
    manifest = Manifest(
        config=config,
        inputs=digest([file.sha256 for file in files]),
        tokenizer=(tokenizer_hash := tokenizer_digest(run.tokenizer)),
        shard_table=ShardTable.of(shards, tokenizer_hash),
        documents=sum(part.documents for part in parts),
        tokens=sum(part.tokens for part in parts),
        unknown_tokens=unknown,
        dropped=dropped,
        task_files=files,
    )
    if unknown > _NOTABLE_UNKNOWN * manifest.tokens:
        events.notice(
            f"The tokenizer does not know {unknown / manifest.tokens:.0%} of this text. Does the model suit it?"
        )
    if run.manifest.is_file() and Manifest.of(run).fingerprint != manifest.fingerprint:
        raise InputError(
            f"Shards of {run.root} are missing, and its files no longer give the same ones. Choose a new output, "
            "or if an earlier release of Maskwright made them, make them again with that."
        )
    manifest.save(run.manifest)


def _write(run: RunFolder, examples: TaskExamples, split: str, source: int, phases: int) -> Shard:
    def written(folder: str, columns: Columns) -> ArrowFile:
        return ArrowFile.write(run.shards, f"{folder}/{content_hash([columns])}.arrow", [columns])

    store = examples.texts.store
    part = ExampleSet(
        file=written("examples", examples.columns()),
        documents=len(store),
        tokens=len(store.tokens.values),
        cut_off=[examples.cut_off],
        example_tokens=sum(draft.length for draft in examples.drafts),
    )
    held_out_below = 2 if split == "valid" else 0  # Every `text_hash` is 1.
    datasets = {str(Dataset(split, phase)): part for phase in range(phases)}
    return Shard(store=written("store", store.columns), held_out_below=held_out_below, examples=datasets, source=source)


def _report(title: str, examples: TaskExamples, left_out: Counter[str], config: Config) -> None:
    notes = [f"{len(examples.drafts):,} examples"]
    if examples.shortened:
        notes.append(f"{examples.shortened:,} records are cut to data.seq_len={config.data.seq_len}")
    notes += [f"{count:,} {_LEFT_OUT[reason]} are left out" for reason, count in left_out.items() if count]
    events.notice(f"{title}: {'; '.join(notes)}.")
