"""Tar and zip archives give what the folder that they hold gives, and zstd may have a long window."""

import gzip
import io
import random
import tarfile
import zipfile

import pytest
import zstandard

from pipeline.config.load import load_config
from pipeline.errors import InputError
from pipeline.run import events
from preprocess.corpus.archived import report_skipped_members
from preprocess.corpus.detect import detect_form
from preprocess.corpus.documents import read_documents, read_whole_file
from preprocess.corpus.groups import Corpus
from preprocess.readers import members
from tests.preprocess.corpus_files import COLUMNAR, COMPRESSORS, TEXT_FORMATS, listed, read, written
from tests.support import make_texts

TEXTS = [" ".join(text.split()) for text in make_texts(40)]
FILES = {name: written(name, TEXTS[:6]) for name in (*TEXT_FORMATS, *COLUMNAR)}
FILES |= {f"deep/{'é' * 60}/b.jsonl.gz": gzip.compress(written("jsonl", TEXTS), mtime=0), "void.txt": b""}
FILES |= {"large.jsonl": written("jsonl", TEXTS), "test.jsonl": FILES["jsonl"], "README.md": b"About it."}


def tarred(files, extra=()):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, content in files.items() if isinstance(files, dict) else files:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
        for name, kind, target in extra:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            tar.addfile(info)
    return out.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


PACKERS = {
    "a.tar": tarred,
    "a.tgz": lambda files: COMPRESSORS["gzip"](tarred(files)),
    "a.tar.zst": lambda files: COMPRESSORS["zstd"](tarred(files)),
    "a.tar.xz": lambda files: COMPRESSORS["xz"](tarred(files)),
    "a.ZIP": zipped,
    "stored.zip": lambda files: zipped(files, zipfile.ZIP_STORED),
    "bzip2.zip": lambda files: zipped(files, zipfile.ZIP_BZIP2),
}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MASKWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


def unpacked(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def documents(path):
    return [(one.id, one.text) for file in listed(path) for one in read_whole_file(file)]


def as_planned(path, output):
    """Through the splits, the bundles and the pieces."""
    corpus = Corpus.of(load_config("bert", [f"corpus={path}", f"output={output}"]))
    pieces = [piece for group in corpus.groups(8000) for piece in group.pieces]
    return [(one.id, one.text) for piece in pieces for one in read_documents(piece, detect_form(piece.file))]


@pytest.mark.parametrize("packed", PACKERS)
def test_an_archive_gives_what_its_folder_does(tmp_path, packed):
    (tmp_path / packed).write_bytes(PACKERS[packed]({f"top/{name}": content for name, content in FILES.items()}))
    expected = as_planned(unpacked(tmp_path / "top", FILES), tmp_path / "run")
    assert len(expected) > 150
    assert as_planned(tmp_path / packed, tmp_path / "run") == expected
    for pattern in ("*.csv", "deep", "test.jsonl", "**/*.gz"):
        assert documents(tmp_path / packed / "top" / pattern) == documents(tmp_path / "top" / pattern)


def test_archives_in_a_folder_are_read_with_its_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKWRIGHT_CACHE_SIZE", "1")
    files = {name: pack({"x.txt": f"In {name}".encode()}) for name, pack in PACKERS.items()}
    files |= {"y.txt": b"Beside", "not-one.tar.gz": gzip.compress(b"Misnamed")}
    folder = unpacked(tmp_path / "corpus", files)
    expected = {f"{name}/x.txt@0": f"In {name}".encode() for name in PACKERS}
    assert dict(as_planned(folder, tmp_path / "run")) == expected | {
        "y.txt@0": b"Beside",
        "not-one.tar.gz@0": b"Misnamed",
    }


@pytest.mark.parametrize("copy", ["x.txt", "a/x.txt"])
def test_an_archive_beside_what_was_unpacked_from_it_is_refused(tmp_path, copy):
    with pytest.raises(InputError, match=r"x\.txt seems to be unpacked from .*a\.zip"):
        listed(unpacked(tmp_path, {"a.zip": zipped({"x.txt": b"Text"}), copy: b"Text"}))


@pytest.mark.parametrize("other", ["a.tgz", "a.ZIP"])
def test_two_archives_of_one_content_are_refused(tmp_path, other):
    files = {"a.tar": tarred({"top/x.txt": b"Text"}), other: PACKERS[other]({"x.txt": b"Text"})}
    with pytest.raises(InputError, match=r"x\.txt seem to be two forms of one file"):
        listed(unpacked(tmp_path, files))


def test_a_file_beside_its_compressed_form_is_refused(tmp_path):
    assert len(listed(unpacked(tmp_path, {"a.txt": b"Text", "a.txt.gz": gzip.compress(b"Next")}))) == 2
    with pytest.raises(InputError, match=r"a\.txt and .*a\.txt\.xz seem to be two forms of one file"):
        listed(unpacked(tmp_path, {"a.txt.xz": COMPRESSORS["xz"](b"Text")}))


def test_a_source_tree_keeps_its_archives_as_binary_files(tmp_path):
    unpacked(tmp_path, {f"{name}.py": b"import os\n" * 50 for name in "abc"} | {"case.zip": zipped({"x": b"x"})})
    assert [file.name for file in listed(tmp_path)] == ["a.py", "b.py", "c.py", "case.zip"]


def test_a_reader_that_jumps_in_a_zip_member_gets_its_bytes(tmp_path):
    texts = [random.Random(seed).randbytes(40_000).hex() for seed in range(12)]
    assert read(tmp_path / "a.zip", zipped({"a.parquet": written("parquet", texts)})) == texts


def test_a_compressed_tar_is_decompressed_once_for_all_its_members(tmp_path, monkeypatch):
    (tmp_path / "a.tgz").write_bytes(PACKERS["a.tgz"](FILES))
    calls, decompressed = [], members.decompressed
    monkeypatch.setattr(members, "decompressed", lambda *arguments: calls.append(1) or decompressed(*arguments))
    assert documents(tmp_path / "a.tgz")
    assert len(calls) == 1


def test_names_only_label_members_and_the_skipped_are_named(tmp_path, monkeypatch):
    files = [("../up", b"Up"), (f"{tmp_path}/root", b"Root"), ("twice", b"Old"), ("twice", b"New"), ("._twice", b"\0")]
    extra = [("soft", tarfile.SYMTYPE, "twice"), ("pipe", tarfile.FIFOTYPE, ""), ("hard", tarfile.LNKTYPE, "twice")]
    path = unpacked(tmp_path / "in", {"a.tgz": gzip.compress(tarred(files, extra))}) / "a.tgz"
    assert sorted(text for _, text in documents(path)) == [b"New", b"New", b"Root", b"Up"]
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]
    monkeypatch.setattr(events, "notice", (notices := []).append)
    report_skipped_members(listed(path))
    assert notices == [
        "Skipped, as replaced by a later member of the same name: a.tgz/twice.",
        "Skipped, as hidden or bookkeeping files: a.tgz/._twice.",
        "Skipped, as links or special files: a.tgz/soft, a.tgz/pipe.",
    ]


def _with(content, at, byte):
    return content[:at] + bytes([byte]) + content[at + 1 :]


TWO = {"a.txt": b"The first.", "b.txt": b"The second."}
TAR, ZIP = tarred(TWO), zipped(TWO, zipfile.ZIP_STORED)
LISTED_AT = ZIP.index(b"PK\1\2")


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.tar", TAR[:1024], "neither a header nor its end mark"),
        ("a.tar", TAR[:1540], "unexpected end of data"),
        ("a.tar", _with(TAR, 1030, 1), "neither a header nor its end mark at byte 1,024"),
        ("a.tar", _with(TAR, 3, 1), "bad checksum"),
        ("a.tar", TAR + TAR, "joined with `cat`"),
        ("a.tgz", gzip.compress(TAR)[:-3], "truncated or damaged gzip"),
        ("a.tar", tarred({".hidden": b"x"}), "no file to read"),
        ("a.zip", ZIP[:-30], "list of members is missing"),
        ("a.zip", ZIP[20:], "one part of several"),
        ("a.zip", ZIP.replace(b"second", b"sekond"), "in b.txt: Bad CRC"),
        ("a.zip", _with(ZIP, LISTED_AT + 8, 1), "is encrypted"),
        ("a.zip", _with(ZIP, LISTED_AT + 10, 9), "method deflate64"),
        ("a.zip", zipped({"b.zip": ZIP}), "in no other archive"),
        ("a.bin", TAR, "if its name ends in .tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, file_name, content, message):
    with pytest.raises(InputError, match=f"{file_name}.*{message}"):
        documents(unpacked(tmp_path, {file_name: content}) / file_name)


def test_an_archive_that_changes_after_it_was_listed_is_refused(tmp_path):
    first, _ = listed(unpacked(tmp_path, {"a.tar": TAR}))
    (tmp_path / "a.tar").write_bytes(TAR + bytes(512))
    with pytest.raises(InputError, match=r"a\.tar changed while it was read"):
        list(read_whole_file(first))


def test_zstd_may_have_the_longest_window(tmp_path):
    packer = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=17))
    stream = packer.compressobj()
    frame = stream.compress(written("jsonl", TEXTS)) + stream.flush()
    frame = _with(frame, 5, (31 - 10) << 3)  # RFC 8878's window descriptor, as `zstd --long=31` writes it for a pipe.
    assert zstandard.get_frame_parameters(frame).window_size == 2**31
    assert read(tmp_path / "a.zst", frame + frame) == TEXTS * 2
    with pytest.raises(InputError, match="truncated or damaged zstd"):
        read(tmp_path / "a.zst", frame + frame[:-1])
