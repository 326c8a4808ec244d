"""Corpora that are already tokenised. The ids that `tokenizers` makes must give the same store as their text."""

import json
import shutil
import struct
from collections import Counter
from itertools import accumulate, chain, pairwise

import jinja2
import numpy as np
import pytest
import tokenizers

from pipeline.config.load import load_config
from pipeline.errors import InputError
from pipeline.run.folder import RunFolder
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import WORD
from pipeline.shards.store import Store
from pipeline.tokenizer.decoding import Decoder
from preprocess.corpus.annotations import Annotations
from preprocess.corpus.detect import detect_form
from preprocess.corpus.document import Document
from preprocess.corpus.documents import read_records
from preprocess.corpus.groups import Corpus
from preprocess.corpus.tokens import with_tokenizer
from preprocess.readers.cursor import Cursor, Piece
from preprocess.stages.store_stage import build_store
from preprocess.tokenize.chinese import ChineseSegmenter
from preprocess.tokenize.encode import DocumentEncoder
from tests.preprocess.corpus_files import columnar
from tests.support import jsonl, make_texts, prepare_here, settings
from tests.tokenizer_zoo import LINES

TEXTS = [*make_texts(40), "  A café 😀, and  ΟΔΟΣ.\n\n\tIt's 3.5 of <s> here. Done", make_texts(1)[0]]
SPECIALS = ["<pad>", "<s>", "</s>", "<mask>", "<|im_end|>"]
PAD, BEGIN, END, MASK, TURN = range(5)


def train(path, texts):
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator(texts, 400, show_progress=False, special_tokens=SPECIALS)
    theirs.save(str(path))
    theirs = tokenizers.Tokenizer.from_file(str(path))
    theirs.encode_special_tokens = True
    return [row.ids for row in theirs.encode_batch(TEXTS)]


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """The settings for a tokenizer, and its ids of TEXTS."""
    path = tmp_path_factory.mktemp("given") / "tokenizer.json"
    return {"tokenizer__pretrained": path, "tokenizer__vocab_size": None}, train(path, TEXTS)


def write_ids(path, rows):
    rows = [row if isinstance(row, dict) else {"input_ids": row} for row in rows]
    kind = path.suffix[1:]
    path.write_bytes(
        "".join(json.dumps(row) + "\n" for row in rows).encode() if kind == "jsonl" else columnar(kind, rows)
    )
    return path


def write_megatron(prefix, documents, kind="H"):
    """Each document is a list of sequences."""
    sequences, size = list(chain.from_iterable(documents)), struct.calcsize(kind)
    lengths, bounds = list(map(len, sequences)), [0, *accumulate(map(len, documents))]
    pointers = [size * start for start in accumulate([0, *lengths[:-1]])]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"H": 8, "i": 4}[kind], len(lengths), len(bounds))
    tables = struct.pack(f"<{len(lengths)}i{len(lengths)}q{len(bounds)}q", *lengths, *pointers, *bounds)
    prefix.with_suffix(".idx").write_bytes(header + tables)
    prefix.with_suffix(".bin").write_bytes(struct.pack(f"<{sum(lengths)}{kind}", *chain.from_iterable(sequences)))
    return prefix


def corpus_of(path, **changes):
    return Corpus.of(load_config("roberta", settings("roberta", corpus=path, output=f"{path}-run", **changes)))


def file_of(path, **changes):
    corpus = corpus_of(path, **changes)
    (file,) = with_tokenizer(corpus.train, corpus.config)
    return file


def read(file, start=0, end=None):
    """Each document's ids, and each bad record's cause."""
    records = read_records(Cursor(Piece(file, start, end), detect_form(file)))
    return [
        (one.annotations.tokens[:, 0].tolist() if one.text else []) if isinstance(one, Document) else one.cause
        for one in records
    ]


def stored(path, **changes):
    prepare_here("roberta", corpus=path, output=f"{path}-run", data__shard_size=4000, curate__dedup="exact", **changes)
    run = RunFolder.of(corpus_of(path, **changes).config)
    manifest = Manifest.of(run)
    stores = [Store.open(run.shards, shard.store, shard.units) for shard in manifest.shards]
    rows = [
        (int(store.text_hash[row]), int(store.bytes[row]), store.tokens[row].tolist(), store.marks[row].tolist())
        for store in stores
        for row in range(len(store))
    ]
    return sorted(rows), manifest.dropped, manifest.tokens


def test_ids_give_the_store_that_their_text_gives(given, tmp_path):
    tokenizer, rows = given
    (tmp_path / "text.jsonl").write_bytes(jsonl(TEXTS))
    expected = stored(tmp_path / "text.jsonl", **tokenizer)
    assert sorted(row[2] for row in expected[0]) == sorted(rows) and expected[1]["duplicate"] == 1
    padded = [
        {"input_ids": [BEGIN, *row, END, 77, 77], "attention_mask": [1] * (len(row) + 2) + [0, 0]} for row in rows
    ]
    for path, is_packed in [
        (write_ids(tmp_path / "padded.stream", padded), True),
        (write_megatron(tmp_path / "sentences", [[row[:5], [*row[5:], END]] for row in rows]), False),
    ]:
        groups = corpus_of(path, **tokenizer).groups(4000)
        assert groups[0].packed if is_packed else len(groups) > 1
        assert stored(path, **tokenizer) == expected


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
def test_frames_padding_and_packing_are_taken_off(given, tmp_path, suffix):
    empty = dict.fromkeys(("attention_mask", "position_ids", "seq_lengths"))
    cases = [
        ({"input_ids": [BEGIN, 50, 51, END, BEGIN, 52, TURN, 53, END, PAD, PAD]}, [[50, 51], [52, TURN, 53]]),
        ({"input_ids": [9, 50, 51, 52, 9], "attention_mask": [0, 1, 1, 2, 0]}, [[50, 51], [52]]),
        ({"input_ids": [50, 51, 52, 53], "position_ids": [0, 1, 0, 1]}, [[50, 51], [52, 53]]),
        ({"input_ids": [50, 51, 52], "seq_lengths": [1, 2]}, [[50], [51, 52]]),
        ({"input_ids": [50, -100], "attention_mask": [1, 0]}, [[50]]),
        ({"input_ids": [END]}, [[]]),
        ({"input_ids": []}, [[]]),
    ]
    path = write_ids(tmp_path / f"a.{suffix}", [empty | row for row, _ in cases])
    assert read(file_of(path, **given[0])) == [ids for _, documents in cases for ids in documents]


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}",
        "<s>{% for m in messages %}{{ '[INST] %s [/INST]' % m.content if m.role == 'user' else m.content + '</s>' }}"
        "{% endfor %}",
    ],
)
def test_a_chat_stays_whole_where_its_turns_end_as_documents_do(given, tmp_path, template):
    (folder := tmp_path / "model").mkdir()
    theirs = tokenizers.Tokenizer.from_file(shutil.copy(given[0]["tokenizer__pretrained"], folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "</s>"}))
    messages = [{"role": role, "content": TEXTS[0][:30]} for role in ("user", "assistant") * 2]
    chat = theirs.encode(jinja2.Template(template).render(messages=messages, eos_token="</s>")).ids
    bare = chat[chat[0] == BEGIN :]
    rows = [[*chat, END, END, PAD], [END, END, *chat, BEGIN, *bare], [50, END, 51, END]]
    file = file_of(write_ids(tmp_path / "a.jsonl", rows), **given[0] | {"tokenizer__pretrained": folder})
    assert bare.count(END) > 1 and read(file) == [bare, bare, bare, [50], [51]]


def test_malformed_rows_are_bad_records(given, tmp_path):
    rows = [
        [50.0, 51],
        [[52]],
        [50, None],
        [1.5],
        {"input_ids": None},
        [MASK],
        {"input_ids": [9], "attention_mask": []},
    ]
    found = read(file_of(write_ids(tmp_path / "a.jsonl", rows), **given[0]))
    assert found[:2] == [[50, 51], [52]]
    for cause, wanted in zip(found[2:], ["whole numbers"] * 3 + ["<mask>", "0 values for 1"], strict=True):
        assert wanted in cause


@pytest.mark.parametrize("name", ["text", "content"])
def test_text_beside_the_ids_is_read_unless_they_are_named(given, tmp_path, name):
    path = write_ids(tmp_path / "a.parquet", [{name: "Some words are here.", "input_ids": [50]}])
    assert not detect_form(file_of(path, **given[0])).is_tokenised
    assert read(file_of(path, corpus__field="input_ids", **given[0])) == [[50]]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_label_beside_the_ids_is_not_taken_for_their_text(given, tmp_path, suffix):
    def is_tokenised(documents):
        rows = [
            {"document": one, "input_ids": row + [PAD] * 500} for one, row in zip(documents, given[1], strict=False)
        ]
        return detect_form(file_of(write_ids(tmp_path / f"a.{suffix}", rows), **given[0])).is_tokenised

    for label in ("doc_17.txt", "The annual report", "https://example.org/" + "archive/" * 12):
        assert is_tokenised([label] * 40)
    assert not is_tokenised(TEXTS)


def test_links_to_megatron_datasets_are_found_by_their_indexes(given, tmp_path):
    (tmp_path / "links").mkdir()
    for name in "ab":
        write_megatron(tmp_path / name, [[[50]]])
        for suffix in ("bin", "idx"):  # As in the hub's cache.
            blob = (tmp_path / f"{name}.{suffix}").rename(tmp_path / f"{name}-{suffix}")
            (tmp_path / "links" / f"{name}.{suffix}").symlink_to(blob)
    files = corpus_of(tmp_path / "links/*.idx", **given[0]).train
    assert [file.real for file in files] == [f"{tmp_path}/a-bin", f"{tmp_path}/b-bin"]


def test_where_selects_among_rows_of_ids(given, tmp_path):
    path = write_ids(tmp_path / "a.parquet", [{"input_ids": [50 + score], "score": score} for score in (1, 3)])
    assert read(file_of(path, corpus__where="score >= 3", **given[0])) == ["a.parquet@0.0", [53]]
    with pytest.raises(InputError, match="no fields for `where`"):
        read(file_of(write_megatron(tmp_path / "a", [[[50]]]), corpus__where="score >= 3", **given[0]))


def test_a_megatron_dataset_in_an_archive_is_refused(given, tmp_path):
    (tmp_path / "set").mkdir()
    write_megatron(tmp_path / "set" / "a", [[[50]]])
    with pytest.raises(InputError, match="Unpack or download"):
        corpus_of(shutil.make_archive(tmp_path / "set", "tar", tmp_path / "set"), **given[0])


def test_a_megatron_test_split_is_left_out_as_one_of_text_is(given, tmp_path):
    for name in ("pile_00_text_document", "test_text_document"):
        write_megatron(tmp_path / name, [[[50]]])
    corpus = corpus_of(tmp_path, **given[0])
    assert [file.name for file in corpus.train] == ["pile_00_text_document.bin"]
    assert [file.name for file in corpus.left_out["test split"]] == ["test_text_document.bin"]


def test_scripts_beside_a_megatron_dataset_do_not_make_it_a_binary_file(given, tmp_path):
    write_megatron(tmp_path / "a", [[[50] * 100]])
    for name in "xyz":
        (tmp_path / f"{name}.py").write_text("import os\n")
    assert read(file_of(tmp_path, **given[0])) == [[50] * 100]


def test_any_pieces_of_a_megatron_dataset_give_each_document_once(given, tmp_path):
    documents = [[], [[50, 51], [52]], [[]], [[53]], [[54, 55, 56]], []]
    (tmp_path / "set").mkdir()
    prefix = write_megatron(tmp_path / "set" / "a", documents, "i")
    files = {file_of(path, **given[0]).location for path in (prefix, prefix.parent, f"{prefix}.idx", f"{prefix}.bin")}
    assert files == {f"{prefix}.bin"}
    file = file_of(prefix, **given[0])
    for step in (1, 3, 4, 12, 99):
        pieces = pairwise([*range(0, file.size, step), file.size])
        assert [ids for piece in pieces for ids in read(file, *piece)] == [[*chain(*one)] for one in documents]
    before = corpus_of(prefix, **given[0]).groups(10**6)[0].identity
    prefix.with_suffix(".idx").write_bytes(prefix.with_suffix(".idx").read_bytes()[:-8])
    assert corpus_of(prefix, **given[0]).groups(10**6)[0].identity != before
    with pytest.raises(InputError, match="truncated or damaged"):
        read(file)
    write_megatron(prefix, documents).with_suffix(".bin").write_bytes(b"2\0")
    with pytest.raises(InputError, match="truncated or damaged"):
        read(file_of(prefix, **given[0]))


@pytest.mark.parametrize("token", [-1, 400, 2**16 + 50])
def test_an_id_outside_the_tokenizer_is_refused_with_its_place(given, tmp_path, token):
    rows = [[50], [51], [52, token]]
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: the tokenizer has no id {token}\."):
        read(file_of(write_ids(tmp_path / "a.jsonl", rows), **given[0]), 5)
    with pytest.raises(InputError, match=rf"a\.bin, document 3: the tokenizer has no id {token}\."):
        read(file_of(write_megatron(tmp_path / "a", [[row] for row in rows], "i"), **given[0]), 5)


def test_what_cannot_work_on_ids_is_refused(given, tmp_path):
    tokenizer, rows = given
    (folder := tmp_path / "corpus").mkdir()
    path, other = (
        write_ids(folder / "a.jsonl", rows),
        write_ids(tmp_path / "b.jsonl", train(tmp_path / "t", LINES[:300])),
    )
    (text := folder / "text.jsonl").write_bytes(jsonl(TEXTS))
    (pieces := tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    lossy, few = tokenizer | {"tokenizer__pretrained": pieces}, write_ids(tmp_path / "few.jsonl", [[5]])
    for corpus, changes, message in [
        (path, {}, "Set tokenizer.pretrained"),
        (other, tokenizer, "another tokenizer's"),
        (folder, tokenizer, "may be the same documents"),
        (path, tokenizer | {"corpus__control_tokens": True}, "`control_tokens` has no effect"),
        (few, lossy | {"data__valid": text, "data__valid_fraction": None}, "held-out text"),
        (few, lossy | {"curate__exclude": text}, "would miss overlaps"),
    ]:
        with pytest.raises(InputError, match=message):
            corpus_of(corpus, **changes).probe()
    with pytest.raises(InputError, match="repair_unicode cannot change"):
        stored(path, curate__repair_unicode=True, **tokenizer)


@pytest.mark.parametrize(
    ("kind", "text", "bits"),
    [
        ("given-verbatim", " The café 😀 is  open.\n\tIt's new. 龘", 0xFF),
        ("google-bert/bert-base-uncased", "Unaffable, we said 龘. 中国北京大学。", WORD),
    ],
)
def test_marks_come_from_the_decoded_text(tokenizers_by_kind, kind, text, bits):
    tokenizer, oracle = tokenizers_by_kind(kind)
    ids = np.array(oracle(text))
    decoded, starts = Decoder(tokenizer).decode(ids)
    documents = [
        Document("ids", decoded, Annotations(tokens=np.column_stack([ids, starts]))),
        Document("text", text.encode()),
    ]
    encoder = DocumentEncoder(tokenizer, ChineseSegmenter.of(load_config("bert", []).data))
    store, _ = build_store(documents, encoder, Counter())
    assert store.tokens[0].tolist() == store.tokens[1].tolist() == ids.tolist()
    assert (store.marks[0] & bits).tolist() == (store.marks[1] & bits).tolist()


def test_where_selects_records_of_ids(given, tmp_path):
    tokenizer, ids = given
    rows = [{"input_ids": one, "score": index % 4} for index, one in enumerate(ids[:40])]
    selected = {"corpus__where": "score >= 3", **tokenizer}
    prepare_here("gpt2", corpus=write_ids(tmp_path / "a.parquet", rows), output=tmp_path / "run", **selected)
    manifest = Manifest.load(tmp_path / "run" / "data" / "manifest.json")
    assert (manifest.tokens, manifest.dropped) == (sum(map(len, ids[3:40:4])), {"not_selected": 30})
    with pytest.raises(InputError, match="no fields for `where`"):
        prepare_here("gpt2", corpus=write_megatron(tmp_path / "m", [[ids[0]]]), output=tmp_path / "other", **selected)
