"""From documents' text to their tokens and marks."""

import gc

import numpy as np
from numba import njit

from pipeline.marks import PARAGRAPH, SENTENCE, WORD
from pipeline.ragged import Ragged, offsets_of
from pipeline.tokenizer.base import Tokenizer
from preprocess.segment import SPACE, mark_text
from preprocess.word_table import WordTable


class DocumentEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._table = WordTable(tokenizer) if tokenizer.word_separators else None

    def encode(self, texts: list[bytes]) -> tuple[Ragged, Ragged]:
        """Token ids and marks, a row for each text."""
        text = np.frombuffer(b"".join(texts), np.uint8)
        text_offsets = offsets_of(list(map(len, texts)))
        byte_marks = mark_text(text, text_offsets)
        # The tokenizers return a tuple for each token, and the collector would walk them again and again.
        gc.disable()
        try:
            if self._table:
                ids, starts, offsets = self._table.encode(text, text_offsets, byte_marks)
            else:
                encoded = self.tokenizer.encode(texts)
                ids, starts, offsets = encoded.ids, encoded.spans[:, 0].copy(), encoded.offsets
        finally:
            gc.enable()
        marks = _mark_tokens(byte_marks, text_offsets, starts, offsets)
        return Ragged(ids.astype(self.tokenizer.id_type), offsets), Ragged(marks, offsets)


@njit(cache=True)
def _mark_tokens(
    byte_marks: np.ndarray, text_offsets: np.ndarray, starts: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Gives each token the marks of the bytes that it covers.

    Whitespace belongs to the word after it. Where several tokens start at one character (a lone space and its word, or
    the bytes of a rare character), the first takes the marks.
    """
    marks = np.zeros(len(starts), np.uint8)
    for document in range(len(offsets) - 1):
        first, end = offsets[document], text_offsets[document + 1]
        if first == offsets[document + 1]:
            continue
        owner, owner_start = first, text_offsets[document]
        for token in range(first, offsets[document + 1] + 1):
            start = starts[token] if token < offsets[document + 1] else end
            while start < end and byte_marks[start] == SPACE:
                start += 1
            if start > owner_start:
                covered = 0
                for position in range(np.uint64(owner_start), np.uint64(start)):
                    covered |= byte_marks[position]
                marks[owner] |= covered & ~SPACE
                owner, owner_start = token, start
        marks[first] |= WORD | SENTENCE | PARAGRAPH
    return marks
