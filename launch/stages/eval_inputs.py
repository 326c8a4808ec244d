"""Reading and checking the files of the tasks that are scored without fine-tuning, and storing them for a run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launch.display import say
from pipeline.config.evals import Eval
from pipeline.config.schema import Config
from pipeline.config.tasks import Task
from pipeline.errors import DamagedError, InputError
from pipeline.io.paths import place, remove
from pipeline.run.folder import RunFolder
from pipeline.tasks.classes import describe_classes
from pipeline.tasks.eval_sets import EvalSet, StoredEvals
from pipeline.tasks.held_out import all_questions, without_held_out
from pipeline.tasks.records import Record
from pipeline.tasks.retrieval_corpus import Part, RetrievalCorpus, remove_other_corpora
from preprocess.corpus.groups import Corpus
from preprocess.readers.files import real_name
from preprocess.task_files.beir_folder import find_beir_files
from preprocess.task_files.reading import read_task
from preprocess.task_files.retrieval import RetrievalFiles
from training.evaluation.linear_probe import held_out_rows


def read_eval(settings: Eval) -> EvalSet:
    """Reads a task's files, and refuses records that no model could be scored on."""
    task, train = settings.as_task(), list[Record]()
    if settings.task == "retrieval":
        queries, corpus = (files := RetrievalFiles(settings)).read()
        say("\n".join(files.notes))
        return EvalSet(settings, task, train, queries, corpus)
    if settings.train_file:
        train = _read(settings, settings.train_file, task)
        task = _settled(task, train)
    valid = _read(settings, settings.valid_file, task)
    task = _settled(task, valid)
    if train:
        train = _unseen(task, train, valid)
    if len(train) < settings.shots:
        raise InputError(f"shots={settings.shots}, but train_file has {len(train):,} records to draw from. Lower it.")
    found = EvalSet(settings, task, train, valid)
    if settings.is_by_likelihood:
        found.prompts()
    elif train:
        held_out_rows(train)
    return found


def read_corpus(settings: Eval, corpus: RetrievalCorpus) -> Iterator[Part]:
    """Yields the documents of a retrieval task from the user's files, a few at a time."""
    return RetrievalFiles(settings).parts(corpus)


def _read(settings: Eval, files: list[str], task: Task) -> list[Record]:
    labelled = settings.task != "cloze" or bool(task.columns.label or files[1:])
    read = read_task([os.path.expanduser(file) for file in files], task, labelled)
    say(read.description)
    if settings.task != "cloze":
        return read.records
    passages = [record for record in read.records if "".join(record.texts).strip()]
    if not passages:
        raise InputError(f"{files[0]} has no passages. Check the path, and columns.text.")
    if blank := len(read.records) - len(passages):
        say(f"{blank:,} records have no text, and are left out.")
    return list(map(_as_cloze, passages))


def _as_cloze(record: Record) -> Record:
    if record.label:
        return replace(record, options=record.label[:1], label=0)
    context, space, word = record.texts[0].rstrip().rpartition(" ")
    if not context.strip():
        raise InputError(f"{record.place} has no last word, as it has no plain space. Remove it, or set columns.label.")
    return replace(record, texts=(context + space,), options=(word,), label=0)


def _settled(task: Task, records: list[Record]) -> Task:
    """A classification takes what the settings leave open from the first file that is read."""
    if task.task != "classify":
        return task
    labels = task.labels or sorted({record.label for record in records})
    return task.model_copy(update={"labels": labels, "pairs": len(records[0].texts) == 2})


def _unseen(task: Task, train: list[Record], valid: list[Record]) -> list[Record]:
    kept = without_held_out(task.task, train, all_questions(task.task, valid), task.train_file[0])
    if len(kept) < len(train):
        say(f"{len(train) - len(kept):,} records that are also in valid_file are left out of training.")
    if task.task == "classify":
        say(f"Training data has {describe_classes(task, kept)}.")
        say(f"Validation data has {describe_classes(task, valid)}.")
    return kept


def held_out_files(settings: Eval) -> list[str]:
    """Returns the files of a task that may not be trained on. The documents that retrieval searches may be."""
    if settings.task == "retrieval":
        with suppress(InputError):  # Reading them says what is wrong, unless the run has a copy.
            files = find_beir_files(settings.valid_file[0])
            return [*files.queries, *files.qrels]
    return settings.valid_file


def refuse_pretraining_on(valid_files: list[str], pretraining: Config) -> None:
    """Refuses a task's file that is also among the training files of the corpus."""
    trained = set[str]()
    with suppress(InputError):  # A run goes on without its raw corpus.
        trained = {file.real for file in Corpus.of(pretraining).train}
    for file in valid_files:
        if real_name(place(file)) in trained:
            raise InputError(f"{file} is in the corpus too, so it would be pretrained on. Leave it out of `corpus`.")


def read_evals(config: Config) -> list[EvalSet]:
    """Returns the tasks under `evals`. Where a task's files are out of reach, the run's own copy of it serves."""
    if not config.evals:
        return []
    refuse_pretraining_on([file for one in config.evals for file in held_out_files(one)], config)
    stored, sets = _stored(_keeper(config)), []
    for settings in config.evals:
        copy = next((one for one in stored if _reading(one.settings) == _reading(settings)), None)
        if copy and not all(place(file).exists() for file in (*settings.train_file, *settings.valid_file)):
            sets.append(replace(copy, settings=settings))
            continue
        try:
            sets.append(read_eval(settings))
        except InputError as error:
            raise InputError(f"evals, {settings.title}: {error}") from None
        if copy and _content(copy) != _content(sets[-1]):
            say(f"The files of {settings.title} have changed, so its new scores do not compare with the earlier ones.")
    return sets


def store_evals(config: Config, sets: list[EvalSet]) -> None:
    """Writes the run's own copy of the tasks under `evals`, or removes it if there are none."""
    run = RunFolder.of(config)
    sets = [
        replace(one, corpus=_stored_corpus(config, one.settings, one.corpus)) if one.corpus else one for one in sets
    ]
    if sets:
        StoredEvals(sets=sets).save(run.evals)
    else:
        remove(run.evals)
    remove_other_corpora(run.eval_corpora, [one.corpus for one in sets if one.corpus])


def _stored_corpus(config: Config, settings: Eval, corpus: RetrievalCorpus) -> RetrievalCorpus:
    """The documents are written only if neither the run nor its parent has them."""
    run, keeper = RunFolder.of(config), _keeper(config)
    for copy in (one.corpus for one in _stored(keeper)):
        if copy and copy.digest == corpus.digest and copy.is_in(keeper.eval_corpora):
            if keeper.root != run.root:
                copy.copy(keeper.eval_corpora, run.eval_corpora)
            return copy
    try:
        return corpus.stored(run.eval_corpora, read_corpus(settings, corpus))
    except InputError as error:
        raise InputError(f"evals, {settings.title}: {error}") from None


def _keeper(config: Config) -> RunFolder:
    """The folder with the run's copies: its own, or until a fork has any, its parent's."""
    run = RunFolder.of(config)
    if config.fork_from and not run.evals.is_file():
        return replace(run, root=place(config.fork_from).parent.parent)
    return run


def _stored(run: RunFolder) -> list[EvalSet]:
    with suppress(DamagedError):
        return StoredEvals.load(run.evals).sets
    return []


def _reading(settings: Eval) -> Eval:
    """Without the settings that have no bearing on the records."""
    idle = ("name", "every", "layers", "pool", "query_prefix", "passage_prefix")
    return settings.model_copy(update=dict.fromkeys(idle))


def _content(found: EvalSet) -> list[object]:
    """A ranking's relevances come back from JSON as a list."""
    records, is_ranking = (*found.train, *found.valid), found.task.task == "rank"
    asked = [(one.texts, one.options, tuple(one.label) if is_ranking else one.label) for one in records]
    return [asked, found.corpus and found.corpus.digest]
