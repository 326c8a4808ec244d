"""Training a SentencePiece tokenizer on a bounded sample drawn from the whole corpus."""

import hashlib
import heapq
import io
import re
from collections.abc import Iterator
from pathlib import Path

import sentencepiece
from tokenizers import normalizers

from pipeline.config.schema import Config, TokenizerConfig
from pipeline.errors import InputError
from pipeline.run_folder import RunFolder
from pipeline.storage import digest, staged
from pipeline.tokenizer.base import SPECIAL_NAMES, Specials, Tokenizer
from pipeline.tokenizer.conversion import character_rules
from pipeline.tokenizer.folder import load_tokenizer, save_tokenizer
from pipeline.tokenizer.model_proto import ModelProto
from pipeline.tokenizer.sentencepiece_model import SCORE_GRID, SentencePieceTokenizer
from preprocess.job import Job, Stage
from preprocess.readers.detect import detect_form
from preprocess.readers.documents import read_documents

_PASSAGE_SIZE = 1024
_LAST_CASED = 0x20000


def shared_tokenizer(config: Config) -> Path:
    """Keyed by the settings and not the corpus, so that added files leave the existing shards valid."""
    settings = config.tokenizer.model_dump(mode="json", exclude_defaults=True)
    return RunFolder.of(config).shards / "tokenizers" / digest(settings)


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
        for document in read_documents(piece, detect_form(piece.file)):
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
    rule_name, steps = character_rules(bool(config.lowercase))
    rules = scratch / "normalisation.tsv"
    rules.write_text("".join(_rule_lines(normalizers.Sequence(steps))))
    trained = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(passages),
            model_writer=trained,
            model_type=config.algorithm,
            vocab_size=config.vocab_size,
            byte_fallback=True,
            normalization_rule_tsv=str(rules),
            pad_id=0,
            unk_id=1,
            bos_id=-1,
            eos_id=-1,
            pad_piece=SPECIAL_NAMES["pad"][0],
            unk_piece=SPECIAL_NAMES["unk"][0],
            control_symbols=[SPECIAL_NAMES[role][0] for role in ("cls", "sep", "mask")],
            # With these as pieces, the exported unigram model spells the text "<0x41>" out, as SentencePiece does.
            required_chars="<>x0123456789ABCDEF" if config.algorithm == "unigram" else "",
            num_threads=16,  # Fixed, because unigram's sums depend on it.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        _explain(str(error), config)
        raise
    model = ModelProto.FromString(trained.getvalue())
    model.normalizer_spec.name = rule_name
    model.normalizer_spec.ClearField("normalization_rule_tsv")  # A path, which would make equal tokenizers differ.
    for piece in model.pieces:
        piece.score = round(piece.score / SCORE_GRID) * SCORE_GRID
    return SentencePieceTokenizer(model.SerializeToString(), Specials(pad=0, unk=1, cls=2, sep=3, mask=4))


def _rule_lines(normalizer: normalizers.Normalizer) -> Iterator[str]:
    """SentencePiece's rules, read off the normaliser that the exported tokenizer runs."""
    for code in (*range(1, 0xD800), *range(0xE000, _LAST_CASED)):
        if (normal := normalizer.normalize_str(chr(code))) != chr(code):
            yield f"{code:X}\t{' '.join(f'{ord(character):X}' for character in normal)}\n"


def _explain(message: str, config: TokenizerConfig) -> None:
    asked = f"tokenizer.vocab_size={config.vocab_size}"
    if most := re.search(r"set it to a value <= (\d+)", message):
        lower = f"Set it to at most {most[1]}, add text" if int(most[1]) >= 300 else "Add text"
        raise InputError(
            f"The corpus is too small for {asked}: its sample gives {most[1]} pieces. "
            f"{lower}, or use tokenizer.pretrained."
        )
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", message):
        raise InputError(f"{asked} is too small for the corpus's characters. Set it well above {least[1]}.")


SAMPLE = Stage("Sampling the corpus", _plan_samples, _draw_sample)
TRAIN_TOKENIZER = Stage("Training the tokenizer", lambda job: [None], _train_and_share)
