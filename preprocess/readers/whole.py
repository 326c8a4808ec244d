"""Reading a small file from start to end, outside any stage."""

from collections.abc import Iterator

from preprocess.readers.detect import detect_form
from preprocess.readers.documents import read_documents
from preprocess.readers.files import CorpusFile
from preprocess.readers.pieces import Piece
from preprocess.readers.records import Document


def read_whole_file(file: CorpusFile) -> Iterator[Document]:
    """A bad record is an error here."""
    return read_documents(Piece(file), detect_form(file))
