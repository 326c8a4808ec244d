import bz2
import gzip
import textwrap
from itertools import pairwise

import pytest
from hypothesis import given, strategies

from pipeline.config.load import load_config
from pipeline.config.source import Source
from pipeline.errors import InputError
from preprocess.groups import Corpus
from preprocess.readers import documents
from preprocess.readers.detect import detect_form
from preprocess.readers.documents import Piece, read_documents
from preprocess.readers.files import list_files
from tests.support import jsonl, make_texts

TEXTS = ["First one. Café.", "第二。", 'Third, "quoted" \\ [MASK].']


def listed(path, **options):
    return list_files([Source(path=str(path), **options)], "corpus")


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content)
    (file,) = listed(path, **options)
    return [document.text.decode() for document in read_documents(Piece(file), detect_form(file))]


def corpus_of(pattern, tmp_path, *overrides):
    return Corpus.of(load_config("bert", [f"corpus={pattern}", f"output={tmp_path}/run", *overrides]))


@pytest.mark.parametrize("clean", [jsonl(TEXTS), "\n".join(TEXTS).encode(), "\n\n".join(TEXTS).encode()])
@pytest.mark.parametrize(
    "save",
    [
        lambda content: content,
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: content.replace(b"\n", b" \r\n"),
        lambda content: b"\n \n" + content + b"\n\n\n",
        lambda content: content.rstrip(),
        gzip.compress,
        lambda content: gzip.compress(content[:9]) + gzip.compress(content[9:]),
    ],
)
def test_files_as_people_save_them(tmp_path, clean, save):
    assert read(tmp_path / "no-suffix", save(clean)) == TEXTS


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("auto", ["a\nb", "c"]), ("block", ["a\nb", "c"]), ("line", ["a", "b", "c"]), ("file", ["a\nb\nc"])],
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
        ("a.txt", b"\n \n", "is empty"),
        ("a.txt.gz", gzip.compress(b""), "is empty"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n', "line 2: not a JSON object"),
        ("a.jsonl", b'{"Text": "a"}\n', "line 1: no field `text`, only Text. Set corpus.field"),
        ("a.jsonl", b'{"text": null}\n', "line 1: `text` is null"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1: not valid JSON"),
        ("a.jsonl", b'{"text": "caf\xe9"}\n', "line 1: byte 0xe9 is not UTF-8"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: byte 0xe9 is not UTF-8"),
        ("a.txt", b"one\rtwo\r", "lone carriage return"),
        ("a.jsonl.gz", gzip.compress(jsonl(make_texts(50)))[:-30], "truncated"),
        ("a.txt", "text".encode("utf-16"), "UTF-16"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.txt", b"%PDF-1.7 text", "a PDF"),
        ("a.txt", bz2.compress(b"text"), "an archive"),
        ("a.json", b'[\n  {"text": "a"}\n]', "a JSON array"),
        ("a.csv", b"id,text\n1,a\n", "a table"),
        ("wiki_00", b'<doc id="1">\ntext\n</doc>', "XML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize("layout", ["line", "block"])
def test_an_oversized_document_is_refused(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_SIZE", 50)
    with pytest.raises(InputError, match="line 3: a document is over"):
        read(tmp_path / "a.txt", b"a\n\n" + (b"word\n" if layout == "block" else b"word ") * 30, layout=layout)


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
    ):
        with pytest.raises(InputError, match=message):
            corpus_of(pattern, folder, *overrides).probe()


@pytest.mark.parametrize("place", ["logs", "data/examples"])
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
