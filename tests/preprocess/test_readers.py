import bz2
import gzip
import random
import textwrap
from itertools import pairwise

import pytest
from hypothesis import given, strategies

from pipeline.config.load import load_config
from pipeline.errors import InputError
from preprocess.corpus.detect import detect_form
from preprocess.corpus.documents import read_documents
from preprocess.corpus.groups import Corpus
from preprocess.readers.cursor import Piece
from tests.preprocess.corpus_files import listed, read, wet_record, written
from tests.support import jsonl, make_texts


def corpus_of(pattern, tmp_path, *overrides):
    return Corpus.of(load_config("bert", [f"corpus={pattern}", f"output={tmp_path}/run", *overrides]))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("auto", ["a\nb", "c"]), ("block", ["a\nb", "c"]), ("line", ["a", "b", "c"]), ("file", ["a\nb\n\n\nc\n"])],
)
def test_layouts(tmp_path, layout, expected):
    assert read(tmp_path / "a.txt", b"a\nb\n\n\nc\n", layout=layout) == expected


@pytest.mark.parametrize(("lines", "strays"), [(20, 1), (50, 2), (300, 9)])
def test_stray_blank_lines_do_not_make_blocks(tmp_path, lines, strays):
    assert len(read(tmp_path / "a.txt", b"\n".join([b"Some text.\n" * lines] * (strays + 1)))) == lines * (strays + 1)


def test_nan_in_another_field_is_harmless(tmp_path):
    assert read(tmp_path / "a.jsonl", b'{"text": "a", "score": NaN}') == ["a"]


def test_hard_wrapped_lines_are_joined_and_sentence_lines_are_not(tmp_path):
    paragraphs = [text.replace("\n", " ") for text in make_texts(20)]
    assert read(tmp_path / "a.txt", "\n\n".join(textwrap.fill(text, 70) for text in paragraphs).encode()) == paragraphs
    by_sentence = [text.replace(". ", ".\n") for text in make_texts(20)]
    assert read(tmp_path / "a.txt", "\n\n".join(by_sentence).encode()) == by_sentence


def test_wrapped_text_with_no_blank_line_is_one_document(tmp_path):
    text = " ".join(make_texts(9)).replace("\n", " ")
    assert read(tmp_path / "a.txt", textwrap.fill(text, 70)) == [text]
    alike = [f"this is the line with the number {number}, which has no stop" for number in range(30)]
    assert read(tmp_path / "a.txt", "\n".join(alike)) == alike


def test_wrapped_chinese_is_joined_without_spaces(tmp_path):
    paragraphs = ["我们在北京的大学里学习中文，这是一个很有意思的地方。" * 5] * 3
    assert read(tmp_path / "a.txt", "\n\n".join(textwrap.fill(text, 35) for text in paragraphs)) == paragraphs


def test_a_real_book_is_unwrapped(real_data):
    blocks = read(real_data / "formats" / "gutenberg" / "11-0.txt")
    opening = next(block for block in blocks if block.startswith("Alice was beginning"))
    assert "sitting by her sister on the bank, and of having nothing to do" in opening


@given(
    strategies.lists(strategies.sampled_from(["", "", " ", "a", "é b", "中文\r"]), max_size=20),
    strategies.lists(strategies.integers(1, 60), max_size=5),
    strategies.sampled_from(["line", "block", "jsonl"]),
)
def test_pieces_give_each_document_once_wherever_they_are_cut(tmp_path, lines, cuts, layout):
    path = tmp_path / "file"
    path.write_bytes(jsonl(["x", *lines]) if layout == "jsonl" else "\n".join([*lines, "x"]).encode())
    (file,) = listed(path, layout="auto" if layout == "jsonl" else layout)
    form = detect_form(file)
    bounds = sorted({0, file.size, *(file.size * cut // 61 for cut in cuts)})
    pieces = [Piece(file, start, end) for start, end in pairwise(bounds)]
    assert [found for piece in pieces for found in read_documents(piece, form)] == list(
        read_documents(Piece(file), form)
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "is empty"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n', "line 2: not a JSON object"),
        ("a.jsonl", b'{"a": "b c d", "e": "f g h"}\n', "line 1: no field `text`, only a, e. Set corpus.field"),
        ("a.jsonl", b'{"text": null}\n', "line 1: `text` is null"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1: it holds half a surrogate pair"),
        ("a.txt", b"{'text': 'a'}\n", "line 1: not valid JSON"),
        ("a.txt", b"caf\xc3\xa9\ncaf\xe9\n", "line 2: byte 0xe9 is not UTF-8"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON"),
        ("a.json", b'[{"text": "a"}', "truncated"),
        ("a.json", b'{"a": [{"text": "a"}, {"text": "b"}], "b": [{"text": "c"}, {"text": "d"}]}', "both list records"),
        ("a.jsonl", b'{"data": [{"text": "a"}]}\n' * 2, r"set corpus\.records=data"),
        ("a.csv", b"q,a\nWho is it?,It is me.\n", "no column `text` among q, a. Set corpus.field"),
        ("a.csv", b"id\ndoc-1\ndoc-2\n", "no column `text` among id"),
        ("a.txt", b"A line that is fine.\nA stray zero.\0\n", "line 2: it holds a zero byte"),
        ("a.csv", b"text,text\na,b\n", "several columns"),
        ("a.txt", b"%PDF-1.7 text", "a PDF"),
        ("a.txt", b"PK\x03\x04text", "a zip archive"),
        ("a.txt", gzip.compress(bz2.compress(b"text")), "an archive"),
        ("a.txt", bytes(range(1, 256)), "binary"),
        ("a.txt", random.Random(0).randbytes(5000), "binary"),
        ("a.txt", b"<?xml version='1.0'?><a/>", "XML"),
        ("a.txt", "<corpus>\n<s>text</s>".encode("utf-16"), "XML"),
        ("a", b"<mediawiki xmlns='a'><page></page>", "run wikiextractor"),
        ("a", wet_record("<html>", "response").encode(), "raw pages"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.parquet", b"Access denied", "does not begin as"),
        ("a.gz", gzip.compress(written("parquet", ["a"])), "Unpack it first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


def test_an_error_in_mid_file_has_its_line(tmp_path):
    (tmp_path / "a").write_bytes(content := jsonl(["a", "b", "c", None]))
    (file,) = listed(tmp_path / "a")
    for start in range(content.rindex(b"{") + 1):
        with pytest.raises(InputError, match="line 4: "):
            list(read_documents(Piece(file, start), detect_form(file)))


def test_probing_passes_a_bad_record_but_not_a_source_of_them(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl([None]))
    with pytest.raises(InputError, match="line 1: `text` is null"):
        corpus_of(tmp_path, tmp_path).probe()
    (tmp_path / "b.jsonl").write_bytes(jsonl([None, "a"]))
    corpus_of(tmp_path, tmp_path).probe()


def test_links(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    for target, message in ((tmp_path, "a folder that holds it"), ("gone", "broken link"), ("a.txt", "twice")):
        (tmp_path / "link").symlink_to(target)
        with pytest.raises(InputError, match=message):
            listed(tmp_path)
        (tmp_path / "link").unlink()


def test_listing(tmp_path):
    folder = tmp_path / "my [texts]"
    for name in ("a.txt", "deep/b.txt", "deep/c.md", ".hidden/d.txt", "run/config.yaml", "run/logs/e.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")
    assert [file.name for file in corpus_of(folder, folder).train] == ["a.txt", "deep/b.txt", "deep/c.md"]
    assert [file.name for file in corpus_of(f"{folder}/**/*.txt", folder).train] == ["a.txt", "deep/b.txt"]
    for pattern, overrides, message in (
        (f"{folder}/*.gz", [], "no files match"),
        (f"['{folder}', '{folder}/a.txt']", [], "twice"),
        (folder, [f"data.valid={folder}/a.txt"], "in both"),
        (folder, ["corpus.field=body"], "`field` has no effect"),
        (folder, ["corpus.header=false"], "`header` has no effect"),
        (folder, ["corpus.encoding=klingon"], "is no encoding"),
    ):
        with pytest.raises(InputError, match=message):
            corpus_of(pattern, folder, *overrides).probe()


@pytest.mark.parametrize("place", ["logs", "data/examples", "data/counts", "initial"])
def test_a_users_files_in_the_run_folder_are_never_dropped(tmp_path, place):
    for name in ("run/data/a.txt", f"run/{place}/b.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("text")
    assert [file.name for file in corpus_of(tmp_path / "**/a.txt", tmp_path).train] == ["run/data/a.txt"]
    with pytest.raises(InputError, match=r"b\.txt lies where the run keeps"):
        corpus_of(tmp_path, tmp_path)


def test_a_new_small_file_disturbs_one_group(tmp_path):
    def groups():
        found = corpus_of(tmp_path / "*.txt", tmp_path).groups(2000)
        return {tuple(piece.file.name for piece in group.pieces) for group in found}

    for number in range(200):
        (tmp_path / f"{number}.txt").write_text("x" * 100)
    before = groups()
    (tmp_path / "new.txt").write_text("x" * 100)
    assert 10 <= len(before) <= 25
    assert len(before - groups()) == 1
