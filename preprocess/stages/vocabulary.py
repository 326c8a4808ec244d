"""Training a tokenizer on a bounded sample drawn from the whole corpus."""

import hashlib
import heapq
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path

from pipeline.config.data import TokenizerConfig
from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.io.fan_out import Listing, fan_out
from pipeline.io.storage import digest, staged
from pipeline.run.folder import RunFolder
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.folder import load_tokenizer, save_tokenizer
from pipeline.tokenizer.slices import character_start
from preprocess.corpus.chunks import all_groups
from preprocess.corpus.document import Document
from preprocess.corpus.group_reader import GroupReader
from preprocess.corpus.groups import Group
from preprocess.job import Counters, Job, Stage
from preprocess.stages.stored import curator_of
from preprocess.tokenize.trainers.byte_bpe import train_byte_bpe
from preprocess.tokenize.trainers.memory import within_memory
from preprocess.tokenize.trainers.sentencepiece_model import train_sentencepiece

# Part of a shared tokenizer's key: raise it with any change that makes those already trained unfit.
_TRAINER_VERSION = 2
_PASSAGE_SIZE = 1024
_MOST_INDENTATION = 128  # bytes of whitespace before a passage
_LEAST_ROOM = 24  # A shorter passage counts as this long, as each takes memory of its own.
_LEAST_SHARE = 4 * _PASSAGE_SIZE
_BETWEEN_PASSAGES = b"\xff"  # It is in no UTF-8.


def shared_tokenizer(config: Config) -> Path:
    """Returns the folder of the tokenizer that runs with the same shards share.

    It is keyed by the settings and not the corpus, so that added files leave the existing shards valid.
    """
    settings = config.tokenizer.model_dump(mode="json", exclude_defaults=True)
    return RunFolder.of(config).shards / "tokenizers" / digest(_TRAINER_VERSION, settings)


def _shares(job: Job) -> list[tuple[Group, int]]:
    """The groups that are sampled, each with its share in bytes. Every source has at least one.

    A share that holds too few passages is passed on to the next group, so no number of groups enlarges the sample.
    """
    groups = [group for group in all_groups(job) if not group.held_out]
    share = (job.config.tokenizer.sample_size or 0) / max(sum(group.size for group in groups), 1)
    shares = []
    for _, (*others, last) in groupby(groups, lambda group: group.source):
        room = 0.0
        for group in others:
            if (room := room + share * group.size) >= min(_LEAST_SHARE, group.size):
                shares.append((group, int(room)))
                room = 0.0
        shares.append((last, int(room + share * last.size)))
    return shares


def _keeps_whitespace(job: Job) -> bool:
    return job.config.tokenizer.algorithm == "byte_bpe"


def _sample_folder(job: Job) -> Path:
    """The key in its name marks it as Maskwright's, with all its subfolders."""
    return job.run.scratch / "samples" / digest(job.config.data.shard_size)


def _sample_path(job: Job, task: tuple[Group, int]) -> Path:
    """Named for all that decides its content, so that a stopped job's samples serve the next."""
    group, room = task
    curator = curator_of(job).of(group.source)
    key = digest(_keeps_whitespace(job), group.identity, room, job.config.data.shard_size, curator.identity)
    return _sample_folder(job) / fan_out(f"{key}.passages")


def _plan_samples(job: Job) -> list[tuple[Group, int]]:
    present = Listing(_sample_folder(job))
    tasks = [task for task in _shares(job) if not (present and _sample_path(job, task) in present)]
    return sorted(tasks, key=lambda task: -task[0].size)


def _draw_sample(job: Job, task: tuple[Group, int]) -> Counters:
    """Keeps the passages with the lowest hashes, which no seed or runner can change."""
    group, room = task
    curator, indented = curator_of(job).of(group.source), _keeps_whitespace(job)
    kept: list[tuple[int, bytes]] = []
    is_full = False
    for document in chain.from_iterable(GroupReader(job, group).pieces()):
        # Curation is slow, and most documents of a large corpus have no passage that could be kept.
        if is_full and all(entry < kept[0] for entry in _ranked(document, indented)):
            continue
        for curated in curator.curate([document], Counter(), False):
            for entry in _ranked(curated, indented):
                heapq.heappush(kept, entry)
                room -= max(len(entry[1]), _LEAST_ROOM)
                while room < 0 and len(kept) > 1:
                    room, is_full = room + max(len(heapq.heappop(kept)[1]), _LEAST_ROOM), True
    with staged(_sample_path(job, task)) as temporary:
        temporary.write_bytes(_BETWEEN_PASSAGES.join(passage for _, passage in sorted(kept)))
    return {"passages": len(kept), "bytes": sum(len(passage) for _, passage in kept)}


def _ranked(document: Document, indented: bool) -> Iterator[tuple[int, bytes]]:
    salt = document.id.encode()  # Without it, all copies of a common line would be in or out together.
    for space, text in passages_of(document.text):
        yield -int.from_bytes(hashlib.sha256(salt + text).digest()[:8]), space + text if indented else text


def passages_of(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields lines, each after the whitespace before it. One too long for SentencePiece is cut at a space."""
    after_last = 0
    for found in re.finditer(rb"[^\r\n]+", text):
        line, start = found[0], 0
        while start < len(line):
            end = start + _PASSAGE_SIZE
            if end < len(line):
                end = space if (space := line.rfind(b" ", start + 1, end)) > 0 else character_start(line, end)
            if passage := line[start:end].strip():
                first = found.start() + line.index(passage[:1], start)
                yield text[max(after_last, first - _MOST_INDENTATION) : first], passage
                after_last = first + len(passage)
            start = end


def _train_and_share(job: Job, _: None) -> None:
    samples = (_sample_path(job, task).read_bytes() for task in _shares(job))
    passages = [passage for sample in samples for passage in sample.split(_BETWEEN_PASSAGES) if passage]
    with tempfile.TemporaryDirectory(prefix="maskwright-") as folder:  # The run's scratch may be remote.
        share_tokenizer(job, train_tokenizer(passages, job.config.tokenizer, Path(folder)))


def share_tokenizer(job: Job, tokenizer: Tokenizer) -> None:
    """Saves a new tokenizer in the shared folder, and copies the one that is then there into the run folder."""
    shared = shared_tokenizer(job.config)
    save_tokenizer(tokenizer, shared)
    save_tokenizer(load_tokenizer(shared), job.run.tokenizer)


def train_tokenizer(passages: list[bytes], config: TokenizerConfig, scratch: Path) -> Tokenizer:
    """Trains a byte-level BPE or SentencePiece tokenizer, and refuses a sample too small for its vocabulary."""
    if not passages:
        raise InputError("The corpus has no text. Check its files and corpus.field.")
    passages = within_memory(passages, config)
    if config.algorithm == "byte_bpe":
        tokenizer = train_byte_bpe(passages, config)
    else:
        tokenizer = train_sentencepiece(passages, config, scratch)
    if (most := tokenizer.vocab_size) != config.vocab_size:
        lower = f"Set it to at most {most}, add text" if most >= 300 else "Add text"
        raise InputError(
            f"The corpus is too small for tokenizer.vocab_size={config.vocab_size}: its sample gives {most} pieces. "
            f"{lower}, or use tokenizer.pretrained."
        )
    return tokenizer


SAMPLE = Stage("Sampling the corpus", _plan_samples, _draw_sample)
TRAIN_TOKENIZER = Stage("Training the tokenizer", lambda job: [None], _train_and_share)
