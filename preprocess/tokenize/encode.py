"""Encoding documents' text as tokens and their marks."""

import gc
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from numba import njit

from pipeline.ragged import Ragged, offsets_of
from pipeline.shards.marks import PARAGRAPH, SENTENCE, UPPERCASE, WORD
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.slices import SLICE_SIZE
from pipeline.tokenizer.spelling import spelling_columns
from preprocess.corpus.annotations import Annotations
from preprocess.tokenize.chinese import ChineseSegmenter
from preprocess.tokenize.segment import SPACE, mark_text
from preprocess.tokenize.supplied import link_tokens, mark_spans_and_turns, mark_words, places_of
from preprocess.tokenize.word_table import WordTable

_NO_LINKS = np.zeros((0, 2), np.int64)


class DocumentEncoder:
    """Tokenises documents, and marks the tokens that start words, sentences, paragraphs and annotated spans."""

    def __init__(self, tokenizer: Tokenizer, segmenter: ChineseSegmenter | None = None) -> None:
        """Without a segmenter, each Han character is a word."""
        self.tokenizer, self._segmenter = tokenizer, segmenter
        self._table = WordTable(tokenizer) if tokenizer.word_separators else None

    @cached_property
    def _with_control_tokens(self) -> "DocumentEncoder":
        return DocumentEncoder(self.tokenizer.with_control_tokens(), self._segmenter)

    def columns(
        self,
        texts: list[bytes],
        annotations: Sequence[Annotations | None] = (),
        control_tokens: bool = False,
        with_marks: bool = True,
    ) -> dict[str, Ragged]:
        """Encodes texts as a store's columns, with a row for each: tokens, marks, supplied links and spellings.

        With `control_tokens`, a special token's spelling is that token, and a word by itself. Without
        `with_marks`, the marks are left out, and every other column is the same.
        """
        if not with_marks:
            columns = self.columns(texts, annotations, control_tokens)
            del columns["marks"]
            return columns
        if control_tokens:
            columns = self._with_control_tokens.columns(texts, annotations)
            _set_apart(columns["marks"].values, np.isin(columns["tokens"].values, self.tokenizer.control_ids))
            return columns
        text_rows = Ragged.of_bytes(texts)
        text, text_offsets = text_rows.values, text_rows.offsets
        byte_marks = mark_text(text, text_offsets)
        if self._segmenter:
            self._segmenter.join_words(text, text_offsets, byte_marks)
        byte_mark_rows = Ragged(byte_marks, text_offsets)
        annotated = [
            (row, given, places_of(text_rows[row], byte_mark_rows[row]))
            for row, given in enumerate(annotations)
            if given and given.tokens is None
        ]
        for row, given, places in annotated:
            if given.words is not None:
                mark_words(byte_mark_rows[row], places[given.words])
        tokenised = {row: one.tokens for row, one in enumerate(annotations) if one and one.tokens is not None}
        # The tokenizers return a tuple for each token, and the collector would walk them again and again.
        gc.disable()
        try:
            if tokenised:
                ids, starts, offsets = self._as_given(texts, text_offsets, tokenised)
            else:
                ids, starts, offsets = self._encode(texts, text_rows, byte_mark_rows)
        finally:
            gc.enable()
        if (bos := self.tokenizer.specials.bos) is not None:
            ids, starts, offsets = _without_first(bos, ids, starts, offsets)
        marks = Ragged(_mark_tokens(byte_marks, text_offsets, starts, offsets), offsets)
        if tokenised:
            _set_apart(marks.values, np.isin(ids, self.tokenizer.control_ids))
        links = [_NO_LINKS] * len(texts)
        for row, given, places in annotated:
            own_starts = Ragged(starts, offsets)[row] - text_offsets[row]
            mark_spans_and_turns(marks[row], own_starts, places, given)
            if given.links is not None:
                links[row] = link_tokens(own_starts, places, given.links)
        columns = {"tokens": Ragged(ids.astype(self.tokenizer.id_type, copy=False), offsets), "marks": marks}
        columns["supplied_links"] = Ragged(np.concatenate([_NO_LINKS, *links]), offsets_of(list(map(len, links))))
        if self.tokenizer.has_whole_words:
            starts -= text_offsets[:-1].astype(starts.dtype).repeat(np.diff(offsets))
            columns |= spelling_columns(texts, columns["tokens"], Ragged(starts, offsets), self.tokenizer)
        return columns

    def _as_given(
        self, texts: list[bytes], text_offsets: np.ndarray, tokenised: dict[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `_encode`, where the rows in `tokenised` already have their ids and starts."""
        rows = [
            tokenised[row] if row in tokenised else np.concatenate([*self.tokenizer.encode_long(text)])[:, :2]
            for row, text in enumerate(texts)
        ]
        tokens, lengths = np.concatenate(rows), list(map(len, rows))
        return tokens[:, 0], tokens[:, 1].astype(np.int64) + text_offsets[:-1].repeat(lengths), offsets_of(lengths)

    def _encode(self, texts: list[bytes], rows: Ragged, marks: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ids, their starts in `rows.values`, and the documents' offsets."""
        if rows.lengths.max(initial=0) <= SLICE_SIZE:
            if self._table:
                return self._table.encode(rows.values, rows.offsets, marks.values)
            encoded = self.tokenizer.encode(texts)
            return encoded.ids, encoded.spans[:, 0].astype(np.int64), encoded.offsets
        # These grow in place, where joining arrays would need the memory twice.
        ids, starts, lengths = bytearray(), bytearray(), np.zeros(len(texts), np.int64)
        for row, text in enumerate(texts):
            for own_ids, own_starts in self._encode_in_parts(text, marks[row]):
                ids += own_ids.astype(self.tokenizer.id_type).tobytes()
                starts += (own_starts + rows.offsets[row]).astype(np.int32).tobytes()
                lengths[row] += len(own_ids)
        return np.frombuffer(ids, self.tokenizer.id_type), np.frombuffer(starts, np.int32), offsets_of(lengths)

    def _encode_in_parts(self, text: bytes, marks: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids of one document, and their starts in it. A word that is too long for the table goes around it."""
        values = np.frombuffer(text, np.uint8)
        for start, end in pairwise(self._table.cuts(values, marks, SLICE_SIZE) if self._table else (0, len(text))):
            if self._table and end - start <= SLICE_SIZE:
                ids, starts, _ = self._table.encode(values[start:end], np.array([0, end - start]), marks[start:end])
                yield ids, starts + start
            else:
                yield from ((rows[:, 0], rows[:, 1] + start) for rows in self.tokenizer.encode_long(text[start:end]))


def _without_first(
    bos: int, ids: np.ndarray, starts: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A chat template spells the token that opens a text, which the sampler would then put there a second time."""
    firsts = offsets[:-1][np.diff(offsets) > 0]
    if not len(spelled := firsts[ids[firsts] == bos]):
        return ids, starts, offsets
    return np.delete(ids, spelled), np.delete(starts, spelled), offsets - spelled.searchsorted(offsets)


def _set_apart(marks: np.ndarray, is_control: np.ndarray) -> None:
    marks[is_control] = marks[is_control] & ~np.uint8(UPPERCASE) | WORD
    marks[1:][is_control[:-1]] |= WORD


@njit(cache=True)
def _mark_tokens(
    byte_marks: np.ndarray, text_offsets: np.ndarray, starts: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Gives each token the marks of the bytes that it covers, and moves `starts` to the first of them.

    Whitespace belongs to the word after it. Where several tokens start at one character (a lone space and its word, or
    the bytes of a rare character), the first takes the marks. A token that begins within one word and reaches into the
    next starts neither, so that masking whole words hides all of both.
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
                if not (byte_marks[owner_start] & WORD or covered & SENTENCE):
                    covered &= ~WORD
                marks[owner] |= covered & ~SPACE
                owner, owner_start = token, start
            if token < offsets[document + 1]:
                starts[token] = owner_start
        marks[first] |= WORD | SENTENCE | PARAGRAPH
    return marks
