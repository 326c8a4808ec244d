"""Training a tokenizer on a bounded sample drawn from the whole corpus."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pipeline.config.schema import Config, TokenizerConfig
from pipeline.errors import InputError
from pipeline.run_folder import RunFolder
from pipeline.storage import digest, staged
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.folder import load_tokenizer, save_tokenizer
from preprocess.job import Job, Stage
from preprocess.readers.detect import detect_form
from preprocess.readers.documents import read_documents
from preprocess.store_stage import curator_of
from preprocess.trainers.byte_bpe import train_byte_bpe
from preprocess.trainers.sentencepiece_model import train_sentencepiece

# Part of a shared tokenizer's key: raise it with any change to what training gives.
_TRAINER_VERSION = 2
_PASSAGE_SIZE = 1024


def shared_tokenizer(config: Config) -> Path:
    """Keyed by the settings and not the corpus, so that added files leave the existing shards valid."""
    settings = config.tokenizer.model_dump(mode="json", exclude_defaults=True)
    return RunFolder.of(config).shards / "tokenizers" / digest(_TRAINER_VERSION, settings)


def _sample_path(job: Job, group: int) -> Path:
    return job.run.scratch / f"sample-{group:06d}.txt"


def _plan_samples(job: Job) -> list[tuple[int, int]]:
    """Each group with its share of the sample, in bytes."""
    sizes = {index: group.size for index, group in enumerate(job.groups) if not group.held_out}
    share = (job.config.tokenizer.sample_size or 0) / sum(sizes.values())
    return [(index, int(share * sizes[index])) for index in sorted(sizes, key=lambda index: -sizes[index])]


def _draw_sample(job: Job, task: tuple[int, int]) -> None:
    """Keeps the passages with the lowest hashes, which no order or seed can change."""
    group, room = task
    kept: list[tuple[int, bytes]] = []
    for piece in job.groups[group].pieces:
        for document in curator_of(job).curate(read_documents(piece, detect_form(piece.file)), Counter(), False):
            salt = document.id.encode()  # Without it, all copies of a common line would be in or out together.
            for passage in _passages(document.text):
                heapq.heappush(kept, (-int.from_bytes(hashlib.sha256(salt + passage).digest()[:8]), passage))
                room -= len(passage)
                while room < 0 and len(kept) > 1:
                    room += len(heapq.heappop(kept)[1])
    with staged(_sample_path(job, group)) as temporary:
        temporary.write_bytes(b"".join(passage + b"\n" for _, passage in sorted(kept)))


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
    samples = [_sample_path(job, group) for group, _ in sorted(_plan_samples(job))]
    tokenizer = train_tokenizer(
        [line for path in samples for line in path.read_bytes().splitlines()], job.config.tokenizer, job.run.scratch
    )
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
