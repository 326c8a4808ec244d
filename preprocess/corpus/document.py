"""A document, and the description of how a corpus file holds its documents."""

from dataclasses import dataclass
from typing import NamedTuple

from preprocess.corpus.annotations import Annotations
from preprocess.readers.form import Form
from preprocess.readers.records import Skipped
from preprocess.readers.streams import UTF8

# Part of a store shard's key: raise it with any change to the documents that a file gives.
READER_VERSION = 2
_NAMES = {
    "wikiextractor": "wikiextractor's <doc> form",
    "wet": "Common Crawl WET",
    "parallel": "parallel text, a pair on each line",
    "trees": "bracketed trees",
    "code": "source code, a document per file",
}
# What a row of token ids may have beside them, to say how it was padded or packed.
PACKING_FIELDS = ("attention_mask", "position_ids", "seq_lengths")
_LAYOUTS = {"block": "block between blank lines", "marker": "end-of-text marker"}


class Document(NamedTuple):
    """One text of the corpus, with its id and any annotations."""

    id: str
    text: bytes  # UTF-8
    annotations: Annotations | None = None
    piece: int = 0  # its index in the group
    unrepaired: bytes | None = None  # The text as it was read, if `curate.repair_unicode` has changed it.


Record = Document | Skipped


@dataclass(frozen=True)
class CorpusForm(Form):
    """A file's form, with what makes documents of its records: the text's field, or the layout of plain text."""

    field: str | None = None  # For the formats that have fields.
    other_fields: tuple[tuple[str, str], ...] = ()  # Each kind of annotation or part of a pair, and its field.
    escaped: bool = False  # The text has `&amp;` for `&`.
    layout: str = "line"
    wrap_width: int | None = None  # The columns that make a line full, in hard-wrapped text.
    is_tokenised: bool = False  # It holds token ids in place of text.

    @property
    def is_seekable(self) -> bool:
        """Whether reading can start at any byte."""
        if self.format == "megatron":
            return True
        is_verbatim = not (self.compression or self.lone_returns) and self.encoding == UTF8
        return is_verbatim and self.format in ("jsonl", "text") and self.layout in ("line", "block")

    @property
    def fields(self) -> list[str]:
        """The fields that are read from each record."""
        others = PACKING_FIELDS if self.is_tokenised else dict(self.other_fields).values()
        return ["id", self.field or "", *others]

    def __str__(self) -> str:
        if self.format in ("inference", "empty", "binary"):  # An inference file's reader finds the rest.
            return "inference pairs" if self.format == "inference" else f"{self.format}, with no document"
        if self.is_tokenised:
            return f"{self.name}, token ids in `{self.field}`" if self.field else self.name
        parts = [_NAMES.get(self.format, self.name)]
        if self.format == "text":
            parts.append(f"a document per {_LAYOUTS.get(self.layout, self.layout)}")
        if self.wrap_width is not None:
            parts.append("with hard-wrapped lines joined")
        if self.field:
            parts += [f"{kind} in `{name}`" for kind, name in (("text", self.field), *self.other_fields)]
        if self.escaped:
            parts.append("from wikiextractor")
        return f"{', '.join(parts)} ({self.storage})"
