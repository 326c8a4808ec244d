"""`objective.vectors`: the run takes its own copy of the vocabulary's word vectors."""

import numpy as np

from pipeline.config.recurrent import TranslationObjective
from pipeline.config.schema import Config
from pipeline.config.sentences import SentenceTasksObjective
from pipeline.errors import InputError
from pipeline.run import events
from pipeline.shards.vectors import save_expansion, save_vectors
from pipeline.tokenizer.folder import load_tokenizer
from preprocess.job import Job, Stage
from preprocess.readers.vector_file import read_vectors, width_of_vectors


def _path(config: Config) -> str:
    objective = config.objective
    return (objective.vectors or "") if isinstance(objective, TranslationObjective | SentenceTasksObjective) else ""


def _expansion(config: Config) -> str:
    return (config.objective.expansion or "") if isinstance(config.objective, SentenceTasksObjective) else ""


def check_vectors(config: Config) -> None:
    if path := _expansion(config):
        width_of_vectors(path)
    if (path := _path(config)) and (width := width_of_vectors(path)) != config.model.width:
        raise InputError(f"{path} has vectors of {width}, and model.width is {config.model.width}. Set it to {width}.")


def _copy(job: Job, _: None) -> None:
    """A word that the file lacks takes the vector of its lower case, or else zeros."""
    tokenizer, path = load_tokenizer(job.run.tokenizer), _path(job.config)
    words = list(map(tokenizer.piece, range(tokenizer.vocab_size)))
    names, values = read_vectors(path, {*words, *map(str.lower, words)})
    if not names:
        raise InputError(f"{path} has none of the vocabulary's words. Check that it is for the corpus's language.")
    places = {name: row for row, name in enumerate(names)}
    rows = np.array([places.get(word, places.get(word.lower(), -1)) for word in words])
    events.notice(f"{path} has vectors for {(rows >= 0).sum():,} of the vocabulary's {len(words):,} words.")
    save_vectors(values[rows] * (rows >= 0)[:, None], job.run)


def _copy_expansion(job: Job, _: None) -> None:
    """Of names that the tokenizer spells alike, the first stays."""
    tokenizer, path = load_tokenizer(job.run.tokenizer), _expansion(job.config)
    if not tokenizer.has_whole_words:
        raise InputError("objective.expansion has no effect, as this tokenizer spells new words in pieces. Remove it.")
    names, values = read_vectors(path)
    rows: dict[str, int] = {}
    for row, name in enumerate(names):
        rows.setdefault(tokenizer.normalise(name), row)
    words = set(map(tokenizer.piece, range(tokenizer.vocab_size)))
    if (shared := sum(word in rows or word.lower() in rows for word in words)) <= values.shape[1]:
        raise InputError(
            f"{path} has {shared:,} of the vocabulary's words, too few to fit a map from {values.shape[1]} numbers. "
            "Check that it is for the corpus's language, or raise tokenizer.vocab_size."
        )
    events.notice(f"{path} expands the vocabulary by {len(rows.keys() - words):,} words, fitted on {shared:,}.")
    save_expansion([word.encode() for word in rows], values[list(rows.values())], job.run)


def vector_stages(config: Config) -> list[Stage]:
    stages = [Stage("Reading word vectors", lambda job: [None], _copy)] if _path(config) else []
    return stages + (
        [Stage("Expanding the vocabulary", lambda job: [None], _copy_expansion)] if _expansion(config) else []
    )
