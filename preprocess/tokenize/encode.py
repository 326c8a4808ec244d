"""Encoding documents' text as tokens and their marks."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numba import njit

from pipeline.ragged import Ragged, offsets_of
from pipeline.shards.marks import PARAGRAPH, SENTENCE, UPPERCASE, WORD
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.spelling import spelling_columns
from preprocess.corpus.annotations import Annotations
from preprocess.tokenize.chinese import ChineseSegmenter
from preprocess.tokenize.segment import SPACE, mark_text
from preprocess.tokenize.supplied import link_tokens, mark_spans_and_turns, mark_words, places_of
from preprocess.tokenize.text_encoder import TextEncoder
from preprocess.tokenize.tokens import Tokens

_NO_LINKS = np.zeros((0, 2), np.int64)


class DocumentEncoder:
    """Tokenises documents, and marks the tokens that start words, sentences, paragraphs and annotated spans."""

    def __init__(self, tokenizer: Tokenizer, segmenter: ChineseSegmenter | None = None, fast: bool = True) -> None:
        """Without a segmenter, each Han character is a word. Without `fast`, only the tokenizer's library is used."""
        self.tokenizer, self._segmenter, self._fast = tokenizer, segmenter, fast
        self._text_encoder = TextEncoder(tokenizer, fast)

    @cached_property
    def _with_control_tokens(self) -> "DocumentEncoder":
        return DocumentEncoder(self.tokenizer.with_control_tokens(), self._segmenter, self._fast)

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
        if control_tokens:
            columns = self._with_control_tokens.columns(texts, annotations, with_marks=with_marks)
            if with_marks:
                _set_apart(columns["marks"].values, np.isin(columns["tokens"].values, self.tokenizer.control_ids))
            return columns
        # Links and the spellings of unknown words are placed as marks are.
        has_links = any(given and given.links is not None for given in annotations)
        with_starts = with_marks or has_links or self.tokenizer.has_whole_words
        tokenised = {row: one.tokens for row, one in enumerate(annotations) if one and one.tokens is not None}
        several = {row: one.texts for row, one in enumerate(annotations) if one and one.texts is not None}
        tokens = self._tokens_apart(texts, several) if several else self._tokens(texts, tokenised, with_starts)
        ids = Ragged(tokens.ids.astype(self.tokenizer.id_type, copy=False), tokens.offsets)
        if tokens.starts is None:
            return {"tokens": ids, "supplied_links": Ragged(_NO_LINKS, np.zeros(len(texts) + 1, np.int64))}
        starts = Ragged(tokens.starts, tokens.offsets)
        marks, links = self._mark(texts, annotations, starts)
        if tokenised:
            _set_apart(marks.values, np.isin(ids.values, self.tokenizer.control_ids))
        spellings = spelling_columns(texts, ids, starts, self.tokenizer) if self.tokenizer.has_whole_words else {}
        return {"tokens": ids, **({"marks": marks} if with_marks else {}), "supplied_links": links, **spellings}

    def _tokens(self, texts: list[bytes], tokenised: dict[int, np.ndarray], with_starts: bool) -> Tokens:
        """The rows in `tokenised` already have their ids and starts."""
        tokens = self._text_encoder.encode(
            [b"" if row in tokenised else one for row, one in enumerate(texts)], with_starts
        )
        if tokenised:
            given = [(rows[:, 0], rows[:, 1] if with_starts else None) for rows in tokenised.values()]
            tokens = tokens.replacing(list(tokenised), Tokens.of_rows(given))
        return tokens if (bos := self.tokenizer.specials.bos) is None else _without_first(bos, tokens)

    def _tokens_apart(self, texts: list[bytes], several: dict[int, np.ndarray]) -> Tokens:
        """Each row in `several` has the start and the end of its own texts, between which nothing is tokenised."""
        spans = [several[row].tolist() if row in several else [[0, len(text)]] for row, text in enumerate(texts)]
        parts = [text[start:end] for text, own in zip(texts, spans, strict=True) for start, end in own]
        ids, starts, offsets = self._tokens(parts, {}, with_starts=True)
        shifts = np.array([start for own in spans for start, _ in own]).repeat(np.diff(offsets))
        assert starts is not None
        return Tokens(ids, (starts.clip(0) + shifts).astype(starts.dtype), offsets[offsets_of(list(map(len, spans)))])

    def _mark(
        self, texts: list[bytes], annotations: Sequence[Annotations | None], starts: Ragged
    ) -> tuple[Ragged, Ragged]:
        """The tokens' marks, and the supplied links. Each of `starts` moves to the first byte that its token covers."""
        text = Ragged.of_bytes(texts)
        byte_marks = Ragged(mark_text(text.values, text.offsets), text.offsets)
        if self._segmenter:
            self._segmenter.join_words(text.values, text.offsets, byte_marks.values)
        annotated = [
            (row, given, places_of(text[row], byte_marks[row]))
            for row, given in enumerate(annotations)
            if given and given.tokens is None
        ]
        for row, given, places in annotated:
            if given.words is not None:
                mark_words(byte_marks[row], places[given.words])
        marks = Ragged(_mark_tokens(byte_marks.values, text.offsets, starts.values, starts.offsets), starts.offsets)
        links = [_NO_LINKS] * len(texts)
        for row, given, places in annotated:
            mark_spans_and_turns(marks[row], starts[row], places, given)
            if given.links is not None:
                links[row] = link_tokens(starts[row], places, given.links)
        return marks, Ragged(np.concatenate([_NO_LINKS, *links]), offsets_of(list(map(len, links))))


def _without_first(bos: int, tokens: Tokens) -> Tokens:
    """A chat template spells the token that opens a text, which the sampler would then put there a second time."""
    ids, starts, offsets = tokens
    firsts = offsets[:-1][np.diff(offsets) > 0]
    if not len(spelled := firsts[ids[firsts] == bos]):
        return tokens
    starts = None if starts is None else np.delete(starts, spelled)
    return Tokens(np.delete(ids, spelled), starts, offsets - spelled.searchsorted(offsets))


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
        own = slice(offsets[document], offsets[document + 1])
        if own.stop > own.start:
            _mark_document(byte_marks[text_offsets[document] : text_offsets[document + 1]], starts[own], marks[own])
    return marks


@njit(cache=True)
def _mark_document(byte_marks: np.ndarray, starts: np.ndarray, marks: np.ndarray) -> None:
    one, end = np.uint64(1), np.uint64(len(byte_marks))  # Unsigned indices need no check for a negative one.
    owner = owner_start = np.uint64(0)
    for token in np.arange(len(starts) + 1, dtype=np.uint64):
        start = np.uint64(max(starts[token], 0)) if token < len(starts) else end
        while start < end and byte_marks[start] == SPACE:
            start += one
        if start > owner_start:
            covered = 0
            for position in range(owner_start, start):
                covered |= byte_marks[position]
            if not (byte_marks[owner_start] & WORD or covered & SENTENCE):
                covered &= ~WORD
            marks[owner] |= covered & ~SPACE
            owner, owner_start = token, start
        if token < len(starts):
            starts[token] = owner_start
    marks[0] |= WORD | SENTENCE | PARAGRAPH
