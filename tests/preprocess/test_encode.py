"""The table of words must give the tokenizer's own ids, and marks must follow the text."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, strategies

from pipeline.shards.marks import PARAGRAPH, SENTENCE, UPPERCASE, WORD
from preprocess.tokenize.encode import DocumentEncoder
from preprocess.tokenize.segment import _mark_documents, _tables, mark_text
from preprocess.tokenize.word_table import WordTable
from tests.support import tokens_and_marks
from tests.tokenizer_zoo import KINDS, awkward_text

WHOLE_DOCUMENTS = {"given-unigram"}
warm_encoder = cache(DocumentEncoder)


def rows(ragged):
    return [ragged[row].tolist() for row in range(len(ragged))]


@cache
def forgetful_encoder(tokenizer):
    encoder = DocumentEncoder(tokenizer)
    encoder._text_encoder.byte_level, encoder._text_encoder.table = None, WordTable.of(tokenizer, capacity=4)
    return encoder


def split_at(text, mark):
    data = text.encode()
    marks = mark_text(np.frombuffer(data, np.uint8), np.array([0, len(data)]))
    return [
        part.tobytes().decode().strip()
        for part in np.split(np.frombuffer(data, np.uint8), np.flatnonzero(marks & mark))[1:]
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_the_table_serves_exactly_the_tokenizers_that_work_by_word(tokenizers_by_kind, kind):
    assert bool(warm_encoder(tokenizers_by_kind(kind)[0])._text_encoder.table) == (kind not in WHOLE_DOCUMENTS)


# The oracle of unigram.json turns "<s>" in a text into the special token, which is what we must not do.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "unigram.json"])
@given(texts=strategies.lists(awkward_text.filter(bool), min_size=1, max_size=5))
def test_ids_are_the_tokenizers_own_whatever_the_table_has_seen(tokenizers_by_kind, kind, texts):
    tokenizer, oracle = tokenizers_by_kind(kind)
    encoded = [text.encode() for text in texts]
    tokens, marks = tokens_and_marks(warm_encoder(tokenizer), encoded)
    assert rows(tokens) == [oracle(text) for text in texts]
    assert [rows(column) for column in tokens_and_marks(forgetful_encoder(tokenizer), encoded)] == [
        rows(tokens),
        rows(marks),
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_ids_on_real_text(tokenizers_by_kind, kind, real_texts):
    tokenizer, oracle = tokenizers_by_kind(kind)
    texts = real_texts[::3]
    tokens, _ = tokens_and_marks(DocumentEncoder(tokenizer), [text.encode() for text in texts])
    assert rows(tokens) == [oracle(text) for text in texts]


@pytest.mark.parametrize("kind", KINDS)
def test_marks_hold_for_every_tokenizer(tokenizers_by_kind, kind):
    tokenizer, _ = tokenizers_by_kind(kind)
    text = "Unbelievably café 1848 zyxw. Then I left\nThe end"
    tokens, marks = (column.values for column in tokens_and_marks(warm_encoder(tokenizer), [text.encode()]))

    def parts(mark):
        decoded = (tokenizer.decode(part.tolist()) for part in np.split(tokens, np.flatnonzero(marks & mark))[1:])
        return [part.strip().lower()[:3] for part in decoded]

    assert parts(WORD) == ["unb", "caf", "184", "zyx", ".", "the", "i", "lef", "the", "end"]
    assert parts(SENTENCE) == ["unb", "the", "the"]
    assert parts(PARAGRAPH) == ["unb", "the"]
    assert np.count_nonzero(marks & UPPERCASE) == 4
    assert not (marks & ~np.uint8(WORD | SENTENCE | PARAGRAPH | UPPERCASE)).any()


def test_the_bytes_of_a_rare_character_are_one_word(tokenizers_by_kind):
    _, marks = tokens_and_marks(warm_encoder(tokenizers_by_kind("bpe")[0]), ["龘！龘".encode()])
    assert (marks.values & WORD).tolist() == [1, 0, 0, 0, 1, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. R. Smith met Mrs. Jones, e.g. in St. Louis.", "It cost 3.50 dollars!", "Why?"],
        ['"Stop!" she cried.', '"Never."', "(He left.)", "I don't.", "1848 came."],
        ["all small letters.", "still two sentences"],
        ["Wait... then go.", "See example.Com now."],
        ["Это А. Пушкин.", "Он поэт."],
        ["यह घर है।", "वह नहीं।"],
        ["ეს არის BBC.", "ის სახლია."],
        ["Τι κάνεις\u037e", "Καλά."],
        ["هل أنت هنا؟", "نعم."],
        ["ខ្ញុំស្រលាញ់ភាសាខ្មែរ។", "ខ្ញុំរៀន។"],
        ["မြန်မာစာသည်လွယ်သည်။", "စာဖတ်သည်။"],
        ["วันนี้ สมชาย ไปโรงเรียนแต่เช้าเพราะมีสอบวิชาภาษาไทย", "ตอนเย็นเขากลับบ้าน"],
    ],
)
def test_sentences(sentences):
    assert split_at(" ".join(sentences), SENTENCE) == sentences


@pytest.mark.parametrize(
    "words",
    [
        "😀/é/ภาษา/ไทย/เป็น/ภาษา/ที่/BERT/อ่าน",
        "ພາສາ/ລາວ/ງ່າຍ",
        "ខ្ញុំ\u200b/ស្រលាញ់/ភាសាខ្មែរ/។",
        "မြန်မာ/စာ/သည်/လွယ်/သည်/။",
        "私/は/コンピューター/で/日本語/を/読む/。/模/型",
    ],
)
def test_words_in_scripts_without_spaces(words):
    assert split_at(words.replace("/", ""), WORD) == words.split("/")


def test_lines_in_scripts_without_spaces_are_found_among_others():
    words = split_at("In Japan\nこれは本です\n\nand so\nภาษาไทย", WORD)
    assert "/".join(words) == "In/Japan/これ/は/本/です/and/so/ภาษา/ไทย"


@given(strategies.lists(strategies.sampled_from([*"aB5  .?,)'\n\t\0é\u0301”。中", "Dr", "no"]), max_size=40))
def test_the_table_for_plain_text_marks_as_the_rules_do(parts):
    text = np.frombuffer("".join(parts).encode(), np.uint8)
    offsets, (classes, plain, abbreviations) = np.array([0, len(text)]), _tables()
    by_rules = _mark_documents(text, offsets, classes, np.full_like(plain, plain.max()), abbreviations)
    assert mark_text(text, offsets).tolist() == by_rules.tolist()


def test_chinese_sentences_and_words():
    assert split_at("他说：“好。”我们走！对吗？", SENTENCE) == ["他说：“好。”", "我们走！", "对吗？"]
    assert split_at("他说「好！」，就看《你好！》去了。对。", SENTENCE) == [
        "他说「好！」，就看《你好！》去了。",
        "对。",
    ]
    assert split_at("用BERT模型, cafe\u0301s", WORD) == ["用", "BERT", "模", "型", ",", "cafe\u0301s"]


def test_words_that_differ_only_late_or_in_length_are_told_apart(tokenizers_by_kind):
    tokenizer, ids = tokenizers_by_kind("openai-community/gpt2")
    stems = ["abcdefghijklmnopqr"[:length] for length in range(1, 18)]
    text = " ".join(stem + ending for stem in stems for ending in ("", "\0", "\0\0", "x", "y")) * 3
    assert tokens_and_marks(DocumentEncoder(tokenizer), [text.encode()])[0].values.tolist() == ids(text)
