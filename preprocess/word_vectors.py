"""`objective.vectors`: the run takes its own copy of the vocabulary's word vectors."""

import numpy as np

from pipeline import events
from pipeline.config.recurrent import TranslationObjective
from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.shards.vectors import save_vectors
from pipeline.tokenizer.folder import load_tokenizer
from preprocess.job import Job, Stage
from preprocess.vector_file import read_vectors, width_of_vectors


def _path(config: Config) -> str:
    return (config.objective.vectors or "") if isinstance(config.objective, TranslationObjective) else ""


def check_vectors(config: Config) -> None:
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
    events.notice(f"{path} has vectors for {(rows >= 0).sum():,} of the {len(words):,} words of both languages.")
    save_vectors(values[rows] * (rows >= 0)[:, None], job.run)


def vector_stages(config: Config) -> list[Stage]:
    return [Stage("Reading word vectors", lambda job: [None], _copy)] if _path(config) else []
