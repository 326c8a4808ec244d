"""Training a tokenizer on a bounded sample drawn from the whole corpus."""

import hashlib
import heapq
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from pipeline.config.schema import Config, TokenizerConfig
from pipeline.errors import InputError
from pipeline.places import files_under
from pipeline.run_folder import RunFolder
from pipeline.storage import digest, staged
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.folder import load_tokenizer, save_tokenizer
from preprocess.chunks import all_groups
from preprocess.corpus.document import Document
from preprocess.group_reader import GroupReader
from preprocess.groups import Group
from preprocess.job import Job, Stage
from preprocess.stored import curator_of
from preprocess.trainers.byte_bpe import train_byte_bpe
from preprocess.trainers.sentencepiece_model import train_sentencepiece

# Part of a shared tokenizer's key: raise it with any change to what training gives.
_TRAINER_VERSION = 2
_PASSAGE_SIZE = 1024


def shared_tokenizer(config: Config) -> Path:
    """Keyed by the settings and not the corpus, so that added files leave the existing shards valid."""
    settings = config.tokenizer.model_dump(mode="json", exclude_defaults=True)
    return RunFolder.of(config).shards / "tokenizers" / digest(_TRAINER_VERSION, settings)


def _shares(job: Job) -> list[tuple[Group, int]]:
    """Each group with its share of the sample, in bytes."""
    groups = [group for group in all_groups(job) if not group.held_out]
    share = (job.config.tokenizer.sample_size or 0) / max(sum(group.size for group in groups), 1)
    return [(group, int(share * group.size)) for group in groups]


def _sample_path(job: Job, task: tuple[Group, int]) -> Path:
    """Named for all that decides its content, so that a stopped job's samples serve the next."""
    group, room = task
    key = digest(_TRAINER_VERSION, group.identity, room, job.config.data.shard_size, curator_of(job).identity)
    return job.run.scratch / "samples" / f"{key}.txt"


def _plan_samples(job: Job) -> list[tuple[Group, int]]:
    present = files_under(job.run.scratch / "samples")
    tasks = [task for task in _shares(job) if _sample_path(job, task).name not in present]
    return sorted(tasks, key=lambda task: -task[0].size)


def _draw_sample(job: Job, task: tuple[Group, int]) -> None:
    """Keeps the passages with the lowest hashes, which no seed or runner can change."""
    group, room = task
    curator = curator_of(job)
    kept: list[tuple[int, bytes]] = []
    is_full = False
    for document in chain.from_iterable(GroupReader(job, group).pieces()):
        ranked = _ranked(document)
        # Curation is slow, and most documents of a large corpus have no passage that could be kept.
        if not ranked or (is_full and max(ranked) < kept[0]):
            continue
        for curated in curator.curate([document], Counter(), False):
            for entry in ranked if curated.text == document.text else _ranked(curated):
                heapq.heappush(kept, entry)
                room -= len(entry[1])
                while room < 0 and len(kept) > 1:
                    room, is_full = room + len(heapq.heappop(kept)[1]), True
    with staged(_sample_path(job, task)) as temporary:
        temporary.write_bytes(b"".join(passage + b"\n" for _, passage in sorted(kept)))


def _ranked(document: Document) -> list[tuple[int, bytes]]:
    salt = document.id.encode()  # Without it, all copies of a common line would be in or out together.
    return [(-int.from_bytes(hashlib.sha256(salt + text).digest()[:8]), text) for text in _passages(document.text)]


def _passages(text: bytes) -> Iterator[bytes]:
    """Lines, with long ones cut at a space: SentencePiece silently skips a long line."""
    for line in text.splitlines():
        start = 0
        while start < len(line):
            end = start + _PASSAGE_SIZE
            if end < len(line):
                end = space if (space := line.rfind(b" ", start + 1, end)) > 0 else end
                while line[end] & 0xC0 == 0x80:
                    end -= 1
            if passage := line[start:end].strip():
                yield passage
            start = end


def _train_and_share(job: Job, _: None) -> None:
    passages = [line for task in _shares(job) for line in _sample_path(job, task).read_bytes().splitlines()]
    with tempfile.TemporaryDirectory(prefix="maskwright-") as folder:  # The run's scratch may be remote.
        share_tokenizer(job, train_tokenizer(passages, job.config.tokenizer, Path(folder)))


def share_tokenizer(job: Job, tokenizer: Tokenizer) -> None:
    shared = shared_tokenizer(job.config)
    save_tokenizer(tokenizer, shared)
    save_tokenizer(load_tokenizer(shared), job.run.tokenizer)


def train_tokenizer(passages: list[bytes], config: TokenizerConfig, scratch: Path) -> Tokenizer:
    if not passages:
        raise InputError("The corpus has no text. Check its files and corpus.field.")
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
