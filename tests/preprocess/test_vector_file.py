import gzip
import lzma

import numpy as np
import pytest

from pipeline.errors import InputError
from preprocess.readers.vector_file import read_vectors

NAMES = ["1984", ". . .", "at name@domain.com", "café", "\xa0"]
VECTORS = np.arange(15, dtype=np.float32).reshape(5, 3) / 4 - 1
GLOVE = "".join(f"{name} {' '.join(map(str, row))}\n" for name, row in zip(NAMES, VECTORS, strict=True))
FORMS = {
    "glove": GLOVE.encode(),
    "word2vec": ("5 3\n" + GLOVE.replace("\n", " \n")).encode(),
    "windows": ("5 3\n" + GLOVE + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": GLOVE.encode("utf-16"),
    "no last line end": GLOVE.rstrip("\n").encode(),
    "gzip": gzip.compress(GLOVE.encode()),
    "xz": lzma.compress(GLOVE.encode("utf-8-sig")),
}


@pytest.fixture
def read(tmp_path):
    def read(content, wanted=None):
        (tmp_path / "vectors").write_bytes(content)
        return read_vectors(str(tmp_path / "vectors"), wanted)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_vectors(read, form):
    names, vectors = read(FORMS[form])
    assert names == NAMES and vectors.dtype == np.float32 and vectors.flags.writeable
    np.testing.assert_array_equal(vectors, VECTORS)


def test_only_wanted_names_are_kept_and_each_once(read):
    names, vectors = read(FORMS["glove"] + b"1984 9 9 9\n", {"café", "1984", "absent"})
    assert names == ["1984", "café"]
    np.testing.assert_array_equal(vectors, VECTORS[[0, 3]])
    assert read(FORMS["word2vec"], set())[1].shape == (0, 3)


def test_a_tab_lets_a_name_end_in_a_number(read):
    names, vectors = read(b"Apollo 11\t1 2\nApollo 13\t3\t4\n")
    assert (names, vectors.tolist()) == (["Apollo 11", "Apollo 13"], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1 2\nb 1\n", "line 2: 1 numbers end this line, but line 1 has 2"),
        (b"a 1 2\nb c 1\n", "line 2: 1 numbers"),
        (b"a 1 2\n\nb 1 2 3\n", "line 3: 3 numbers"),
        (b"a\t1\t2\nb\t1\t2\t3\n", "line 2: 3 numbers"),
        (b"1 3\na 1 2\n", "line 2: .* the header gives 3"),
        (b"a\tN/A\t2\n", "line 1: 'N/A' is not a finite"),
        (b"a 1 2\nb 1 nan\n", "line 2: 'nan' is not a finite"),
        (b"a 1 2\nb 1 1e39\n", "line 2: '1e39' is not a finite"),
        (b"a 1 2\nb 1 2,5\n", "line 2: '2,5' is not a finite"),
        (b"3 2\na 1 2\nb 1 2\n", "promises 3 vectors, but 2 follow"),
        (b"1 3\na " + VECTORS[0].tobytes() + b"\n", "word2vec's binary form"),
        (b"a,1,2\n", "line 1: no numbers follow"),
        (b"a 1 2\ncaf\xe9 1 2\n", "line 2: byte 0xe9 is not UTF-8"),
        (FORMS["gzip"][:-9], "truncated or damaged gzip"),
        (b"PK\3\4", "zip archive"),
        (b"", "holds no vectors"),
    ],
)
def test_a_faulty_file_is_named_with_its_line(read, content, message):
    with pytest.raises(InputError, match=f"vectors.*{message}"):
        read(content)
