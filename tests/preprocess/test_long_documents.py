"""A long document is tokenised a part at a time, with the ids and marks that it would get whole."""

import base64
import random
import subprocess
import sys

import numpy as np
import pytest

from pipeline.config.data import DataConfig, TokenizerConfig
from pipeline.tokenizer import base, slices, windows, words
from pipeline.tokenizer.folder import save_tokenizer
from preprocess.tokenize import chinese, encode, text_encoder
from preprocess.tokenize.trainers import memory
from tests.tokenizer_zoo import CHINESE, LINES

SIZE = 9000
_DRAW = random.Random(0)
TEXTS = {
    "lines": "\n".join(LINES)[:SIZE],
    "base64": base64.b64encode(_DRAW.randbytes(SIZE)).decode(),
    "one word": "".join(_DRAW.choices("etaoinshr", k=SIZE)),
    "chinese": "\n".join(CHINESE[:120]),
    "thai": "ภาษาไทยเป็นภาษาที่อ่านง่าย\n" * 120,
    "spaces": "a" + " " * SIZE + "b",
    "unknown": "so " + "🦖" * 2000 + " then",
    "one letter": "s" * SIZE,
    "digits": "0" * SIZE,
}


def make_parts_small(monkeypatch):
    for module in (base, windows):
        monkeypatch.setattr(module, "WINDOW_SIZE", 4000)
    monkeypatch.setattr(windows, "_OVERLAP", 800)
    for module in (slices, text_encoder, chinese):
        monkeypatch.setattr(module, "SLICE_SIZE", 4500)


@pytest.mark.parametrize("kind", ["bpe", "byte_bpe", "given-verbatim", "vocab.txt", "words"])
def test_parts_give_what_the_whole_gives(tokenizers_by_kind, monkeypatch, kind):
    tokenizer = words.word_tokenizer(["the", "so"], True) if kind == "words" else tokenizers_by_kind(kind)[0]
    segmenter, texts = chinese.ChineseSegmenter.of(DataConfig()), [b"Short.", *map(str.encode, TEXTS.values())]
    whole, encoded = encode.DocumentEncoder(tokenizer, segmenter).columns(texts), tokenizer._encode(texts)
    make_parts_small(monkeypatch)
    for name, column in encode.DocumentEncoder(tokenizer, segmenter).columns(texts).items():
        for row, title in enumerate(TEXTS, 1):
            assert column[row].tolist() == whole[name][row].tolist(), (name, title)
    in_parts = tokenizer.encode(texts)
    assert np.array_equal(in_parts.ids, encoded.ids) and np.array_equal(in_parts.offsets, encoded.offsets)


@pytest.mark.parametrize(
    "kind", ["unigram", "unigram in tokenizers", pytest.param("openai-community/gpt2", marks=pytest.mark.long)]
)
@pytest.mark.parametrize("unit", ["-", "*=", "🦖", "\ufffd", "a"])
def test_an_endless_repetition_loses_no_text(tokenizers_by_kind, monkeypatch, kind, unit):
    tokenizer = tokenizers_by_kind(kind.split()[0])[0]
    if kind == "unigram in tokenizers":
        tokenizer = tokenizer.with_control_tokens()
    make_parts_small(monkeypatch)
    text = "x" + unit * (SIZE // len(unit.encode()) + 1)
    assert tokenizer.decode(tokenizer.encode([text.encode()]).ids.tolist()) == text


def test_counts_of_bounded_size_add_up(monkeypatch):
    texts, splitter = [TEXTS["lines"].encode()], words.word_tokenizer([], False)
    (whole,) = words.count_words(texts, splitter)
    make_parts_small(monkeypatch)
    monkeypatch.setattr(words, "_TEXT_PER_COUNT", 100)
    first, *others = words.count_words(texts, splitter)
    assert others and sum(others, first) == whole


def test_a_trainer_gets_all_of_prose_and_less_of_text_without_spaces(monkeypatch):
    monkeypatch.setattr(memory, "_BUDGET", 5_000_000)
    config = TokenizerConfig(vocab_size=900, algorithm="bpe", sample_size=10**6)
    prose, unspaced = (
        [line.encode() for line in LINES[:50]] * 50,
        [_DRAW.randbytes(50).hex().encode() for _ in range(999)],
    )
    assert memory.within_memory(prose, config) == prose
    assert len(kept := memory.within_memory(unspaced, config)) == 5_000_000 // (100 * (115 + 4))
    assert kept == [passage for passage in unspaced if passage in kept]


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_eight_megabytes_without_spaces_take_little_memory(tokenizers_by_kind, tmp_path):
    save_tokenizer(tokenizers_by_kind("bpe")[0], tmp_path / "tokenizer")
    script = """if True:
        import base64, pathlib, random, sys
        from pipeline.tokenizer.folder import load_tokenizer
        from preprocess.tokenize.encode import DocumentEncoder
        text = base64.b64encode(random.Random(0).randbytes(6_000_000))
        DocumentEncoder(load_tokenizer(pathlib.Path(sys.argv[1]))).columns([text])
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    kilobytes = subprocess.check_output([sys.executable, "-c", script, tmp_path / "tokenizer"])
    assert int(kilobytes) < 800_000
