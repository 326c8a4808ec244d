"""A tokenizer with listed or learned tokens: what stays, what is shorter, and what is refused."""

import gzip
import json
from collections import Counter
from functools import cache
from itertools import pairwise

import pytest
import tokenizers
from hypothesis import given, settings, strategies

from pipeline.errors import InputError
from pipeline.shards.marks import WORD
from pipeline.tokenizer.growth import Grown
from pipeline.tokenizer.listed_tokens import with_listed_tokens, with_special_tokens
from pipeline.tokenizer.pretrained import load_pretrained
from pipeline.tokenizer.words import word_tokenizer
from preprocess.stages.new_tokens import read_tokens
from preprocess.tokenize.encode import DocumentEncoder
from preprocess.tokenize.trainers.new_pieces import with_learned_pieces
from tests.checkpoint_zoo import tokenizer_of
from tests.support import make_texts, tokens_and_marks
from tests.tokenizer_zoo import awkward_text, split_tokens

ZOO = ["bert", "gpt2", "openai-gpt"]  # WordPiece, byte-level BPE, and BPE that marks the ends of words
KINDS = [*ZOO, "bpe", "unigram"]
ENTRIES = ["myocarditis", "covid-19", "müller-lyer", "北京大学", "<|tool|>"]
SENTENCE = "the myocarditis and covid-19 in 北京大学 or müller-lyer <|tool|> here"
PASSAGES = [*(text.replace("a", "ak") for text in make_texts(30, seed=4)), *["鳥 нового года 鳥"] * 20]
LEARNED = 40
mixed_text = strategies.lists(
    awkward_text | strategies.sampled_from([*ENTRIES, *PASSAGES[0].split(), " ", "нового"]), max_size=6
).map("".join)


@pytest.fixture(scope="module")
def original(tokenizers_by_kind, tmp_path_factory):
    def load(kind):
        if kind not in ZOO:
            return tokenizers_by_kind(kind)[0]
        theirs = tokenizers.Tokenizer.from_str(tokenizer_of(kind).to_str())
        decoders = {"bert": tokenizers.decoders.WordPiece(), "openai-gpt": tokenizers.decoders.BPEDecoder()}
        theirs.decoder = decoders.get(kind, theirs.decoder)
        theirs.save(path := str(tmp_path_factory.mktemp("zoo") / "tokenizer.json"))
        return load_pretrained(path)

    return cache(load)


@pytest.fixture(scope="module")
def grown(original):
    def grow(kind):
        listed = with_listed_tokens(with_special_tokens(Grown(original(kind)), ["<|call|>"]), ENTRIES)
        both = with_learned_pieces(listed, PASSAGES, LEARNED)
        assert both.tokenizer.vocab_size == listed.tokenizer.vocab_size + LEARNED
        return both

    return cache(grow)


def ids_of(tokenizer, text):
    return tokenizer.encode([text.encode()]).ids.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_old_ids_stay_and_the_text_gets_shorter(original, grown, kind):
    old, new = original(kind), grown(kind).tokenizer
    assert all(new.piece(token) == old.piece(token) for token in range(old.vocab_size))
    assert new.specials == old.specials and list(grown(kind).old_pieces) == list(range(old.vocab_size, new.vocab_size))
    text = "\n".join(PASSAGES[:30])
    assert len(ids_of(new, text)) < len(ids_of(old, text))
    known = "\n".join(make_texts(30, seed=4))  # The old one has no unknown token for this.
    assert new.decode(ids_of(new, known)) == old.decode(ids_of(old, known))
    found = [new.decode([token]).strip() for token in ids_of(new, SENTENCE) if token >= old.vocab_size]
    assert {entry.replace("ü", "u") for entry in ENTRIES} <= {text.replace("ü", "u") for text in found}


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_is_read_alike_by_the_table_and_the_library_and_keeps_its_ids_or_its_letters(original, grown, kind):
    old, new = original(kind), grown(kind).tokenizer
    encoder = DocumentEncoder(new)
    assert encoder._text_encoder.table or kind not in ZOO

    @settings(max_examples=40)
    @given(mixed_text.filter(bool))
    def check(text):
        before, after = ids_of(old, text), ids_of(new, text)
        assert tokens_and_marks(encoder, [text.encode()])[0].values.tolist() == after
        assert after == before or max(after) >= old.vocab_size
        if kind == "gpt2":
            assert new.decode(after) == text
        elif kind in ("bpe", "unigram"):
            assert new.decode(after).split() == old.decode(before).split()

    check()


@pytest.mark.parametrize("kind", ["gpt2", "bpe", "unigram"])
def test_old_pieces_spell_the_new_token(original, grown, kind):
    for token, pieces in grown(kind).old_pieces.items():
        assert original(kind).decode(pieces).strip() == grown(kind).tokenizer.decode([token]).strip()


@pytest.mark.parametrize("kind", ["gpt2", "bpe", "unigram"])
def test_word_marks_follow_the_text(grown, kind):
    tokenizer, text = grown(kind).tokenizer, "a myocarditis, covid-19 нового года"
    tokens, marks = tokens_and_marks(DocumentEncoder(tokenizer), [text.encode()])
    words = split_tokens(tokenizer, tokens.values, marks.values & WORD)
    assert words == ["a", "myocarditis", ",", "covid-19", "нового", "года"]


def test_bpe_goes_on_with_the_commonest_pair(original):
    """The oracle is the algorithm of Sennrich et al., with the library's own words and pieces."""
    old, theirs = original("gpt2"), tokenizer_of("gpt2")
    merges = json.loads(with_learned_pieces(Grown(old), PASSAGES, 15).tokenizer.serialized)["model"]["merges"]
    assert merges[:-15] == json.loads(old.serialized)["model"]["merges"]
    spelled = Counter(word for text in PASSAGES for word, _ in theirs.pre_tokenizer.pre_tokenize_str(text))
    words = {f" {'  '.join(token.value for token in theirs.model.tokenize(word))} ": n for word, n in spelled.items()}
    for left, right in merges[-15:]:
        pairs = Counter()
        for word, count in words.items():
            for pair in pairwise(word.split()):
                pairs[pair] += count
        assert pairs[left, right] == max(pairs.values())
        words = {word.replace(f" {left}  {right} ", f" {left}{right} "): count for word, count in words.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_listed_word_cuts_no_other_in_two(original, kind):
    new = with_listed_tokens(Grown(original(kind)), ["kukuku", "ku-ku"]).tokenizer
    assert ids_of(new, "a bakukukuba") == ids_of(original(kind), "a bakukukuba")
    assert ids_of(new, "a kukuku")[-1] >= original(kind).vocab_size


@pytest.mark.parametrize("kind", ["gpt2", "bpe"])
def test_merges_make_each_of_many_overlapping_words_one_token(original, kind):
    words = sorted({word for text in PASSAGES[:10] for word in text.split() if word.isalpha()})
    old, grown = original(kind), with_listed_tokens(Grown(original(kind), is_rebuilt=True), words)
    assert not json.loads(grown.tokenizer.serialized)["model"]["ignore_merges"]
    assert all(len(ids_of(grown.tokenizer, f"a {word}")) == len(ids_of(old, "a")) + 1 for word in words)
    assert len(words) > 50 and len(grown.old_pieces) > 50


def test_bpe_with_a_piece_that_no_merge_makes_keeps_merging(tmp_path):
    spec = json.loads(tokenizer_of("gpt2").to_str())
    spec["model"]["vocab"]["zzz"] = len(spec["model"]["vocab"])
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    new = with_listed_tokens(Grown(old := load_pretrained(str(path))), ["kukuku"]).tokenizer
    assert len(ids_of(new, "zzz")) == 3
    (token,) = ids_of(new, " kukuku")
    assert token >= old.vocab_size


def test_a_normaliser_that_prepends_a_space_takes_words_and_refuses_the_rest(tokenizers_by_kind):
    start = Grown(tokenizers_by_kind("given-verbatim")[0])
    new = with_listed_tokens(start, ["covid-19"]).tokenizer
    ids = ids_of(new, text := "covid-19, and  covid-19")
    assert ids.count(start.tokenizer.vocab_size) == 2 and new.decode(ids) == text
    with pytest.raises(InputError, match="'北京' cannot be one token"):
        with_listed_tokens(start, ["北京"])


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_source_with_control_tokens_gives_a_special_one(original, grown, kind):
    new, token = grown(kind).tokenizer, original(kind).vocab_size
    assert token in new.control_ids and token not in ids_of(new, "a<|call|>b")
    assert token in ids_of(new.with_control_tokens(), "a<|call|>b")


def test_missing_characters_and_whole_words_are_learned_by_frequency(original):
    grown = with_learned_pieces(Grown(old := original("bert")), ["鳥 鳥 鳥 魚 魚 犬"], 5)
    assert [grown.tokenizer.piece(token) for token in grown.old_pieces] == ["鳥", "魚"]
    assert grown.old_pieces == {old.vocab_size: [], old.vocab_size + 1: []}
    words = with_learned_pieces(Grown(word_tokenizer(["a"], True)), ["a B b b c c d [MASK] [MASK]"], 5)
    assert [words.tokenizer.piece(token) for token in words.old_pieces] == ["b", "c"]


def test_repeated_and_present_entries_add_nothing(original, capsys):
    start = Grown(original("bert"))
    grown = with_listed_tokens(start, ["Kukuku", "kukuku", "kukuku", "x-1", "X-1", "."])
    assert [grown.tokenizer.piece(token) for token in grown.old_pieces] == ["kukuku", "x-1"]
    assert with_listed_tokens(start, ["."]) is start and with_special_tokens(start, ["[MASK]"]) is start
    assert "add_special_tokens skips what is already a token: '[MASK]'." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "add", "entry", "told"),
    [
        ("bert", with_listed_tokens, "[MASK]", "already a special token"),
        ("bert", with_listed_tokens, "##itis", "as in a vocabulary file"),
        ("gpt2", with_listed_tokens, "Ġitis", "as in a vocabulary file"),
        ("bert", with_listed_tokens, " ", "text that this tokenizer drops"),
        ("bert", with_listed_tokens, "k" * 101, "cannot be one token"),
        ("gpt2", with_special_tokens, "a", "already an ordinary token"),
    ],
)
def test_an_entry_that_cannot_serve_is_refused(original, kind, add, entry, told):
    with pytest.raises(InputError, match=told):
        add(Grown(original(kind)), [entry])


def test_an_entry_that_a_rebuilt_decoder_would_garble_is_refused(original):
    with pytest.raises(InputError, match="'°C' would be garbled"):
        with_listed_tokens(Grown(original("gpt2"), is_rebuilt=True), ["°C"])


def test_a_list_is_read_as_people_save_it(tmp_path):
    text = 'café\r\n\r\n  New York \r\n"a,b"\r\n007\r\n#tag\r\n5"\t\r\n'
    forms = {
        "a.txt": text.encode("utf-8-sig"),
        "b.txt": text.encode("utf-16"),
        "c.txt.gz": gzip.compress(text.encode()),
        "d.csv": text.replace("007", "007,").encode(),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        assert read_tokens("add_tokens", str(tmp_path / name)) == ["café", "New York", "a,b", "007", "#tag", '5"']
    for name, content, told in (
        ("bad.txt", "\n \n", "is empty"),
        ("bad.txt", "a\nb\t12\n", "line 2: a tab divides it"),
        ("bad.csv", "a,12\n", "line 1: a comma divides it"),
        ("bad.txt", "a\nb\0\n", "line 2: .* has a control character"),
        ("bad.json", json.dumps(["a", "b"], indent=2), "is JSON"),
        ("bad.json", json.dumps({"a": 1}), "is JSON"),
    ):
        (tmp_path / name).write_text(content)
        with pytest.raises(InputError, match=told):
            read_tokens("add_tokens", str(tmp_path / name))
    with pytest.raises(InputError, match=r"no such file.*write \[one, two\]"):
        read_tokens("add_tokens", str(tmp_path / "word"))
