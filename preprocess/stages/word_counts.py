"""Counting the whole corpus's words, to keep the most frequent as the vocabulary."""

import hashlib
from collections import Counter
from functools import cache
from itertools import chain

import numpy as np

from pipeline.errors import InputError
from pipeline.run import events
from pipeline.tokenizer.base import SPECIAL_NAMES, Tokenizer
from pipeline.tokenizer.spelling import MOST_BYTES
from pipeline.tokenizer.words import by_frequency, count_words, word_tokenizer
from preprocess.beam.reduce import Counts
from preprocess.beam.shuffle import Partition, Shuffle, as_records
from preprocess.corpus.chunks import all_groups
from preprocess.corpus.group_reader import GroupReader
from preprocess.corpus.groups import Group
from preprocess.job import Job, Stage
from preprocess.stages.stored import curator_of
from preprocess.stages.vocabulary import share_tokenizer

_PARTITION_SIZE = 2_000_000  # records, of 64 bytes


def _shuffle(job: Job, name: str) -> Shuffle:
    return Shuffle(job.run.scratch / "word-counts" / job.attempt / name)


def _room(job: Job) -> int:
    return (job.config.tokenizer.vocab_size or 0) - len(SPECIAL_NAMES)


@cache
def _splitter(lowercase: bool) -> Tokenizer:
    return word_tokenizer([], lowercase)


def _plan_counts(job: Job) -> list[tuple[int, Group]]:
    return sorted(enumerate(group for group in all_groups(job) if not group.held_out), key=lambda task: -task[1].size)


def _count(job: Job, task: tuple[int, Group]) -> None:
    number, group = task
    curator = curator_of(job).of(group.source)
    documents = curator.curate(chain.from_iterable(GroupReader(job, group).pieces()), Counter(), False)
    splitter = _splitter(bool(job.config.tokenizer.lowercase))
    for part, counted in enumerate(count_words((document.text for document in documents), splitter)):
        _shuffle(job, "counted").add(f"{number}-{part}", _records(counted))


def _records(counted: Counter[str]) -> np.ndarray:
    """A word too long for a record, such as a hash, stays unknown, as does one that a record would pad."""
    counts = {word.encode(): count for word, count in counted.items()}
    words = [word for word in counts if len(word) <= MOST_BYTES and not word.endswith(b"\0")]
    keys = np.frombuffer(b"".join(hashlib.blake2b(word, digest_size=8).digest() for word in words), "<u8")
    columns = {"count": np.array([counts[word] for word in words], np.int64), "word": np.array(words, f"S{MOST_BYTES}")}
    return as_records(key=keys, **columns)


def _plan_sums(job: Job) -> list[tuple[Shuffle, Partition]]:
    counted = _shuffle(job, "counted").merged()
    return [(counted, partition) for partition in counted.partitions(_PARTITION_SIZE)]


def _sum(job: Job, task: tuple[Shuffle, Partition]) -> None:
    """No word outside a partition's own top can be in the corpus's."""
    counted, partition = task
    records = np.concatenate(counted.read(partition.keys))
    totals = records[np.unique(records["key"], return_index=True)[1]]
    totals["count"] = Counts.summed(records["key"], records["count"]).counts
    _shuffle(job, "summed").add(
        str(partition.index), totals[np.lexsort((totals["word"], -totals["count"]))[: _room(job)]]
    )


def _choose(job: Job, _: None) -> None:
    summed, best = _shuffle(job, "summed"), dict[str, int]()
    for name in summed.names():
        (part,) = summed.read(Partition(0, 1).keys, [name])
        if best and len(best) == _room(job):  # So a later partition costs little more than its reading.
            part = part[part["count"] >= next(reversed(best.values()))]
        if not len(part):
            continue
        best |= zip(map(bytes.decode, part["word"].tolist()), part["count"].tolist(), strict=True)
        best = {word: best[word] for word in by_frequency(best)[: _room(job)]}
    if not best:
        raise InputError("The corpus has no text. Check its files and corpus.field.")
    fewest = job.config.tokenizer.min_count or 1
    if not (best := {word: count for word, count in best.items() if count >= fewest}):
        raise InputError(f"No word occurs {fewest} times in the corpus. Add text, or lower tokenizer.min_count.")
    if len(best) < _room(job):
        which = f"words that occur {fewest} times or more" if fewest > 1 else "distinct words"
        events.notice(f"The corpus has {len(best):,} {which}, fewer than tokenizer.vocab_size. All are kept.")
    share_tokenizer(job, word_tokenizer(best, bool(job.config.tokenizer.lowercase)))


COUNT_WORDS = [
    Stage("Counting words", _plan_counts, _count),
    Stage("Summing the counts", _plan_sums, _sum, lambda job: [_shuffle(job, "counted").folder]),
    Stage("Choosing the vocabulary", lambda job: [None], _choose),
]
