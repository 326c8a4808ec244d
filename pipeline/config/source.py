"""One source of a corpus: where its files are, and how to read them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from pipeline.config.section import NonNegative, Section, Text


class Source(Section):
    path: Text
    """A file, a folder (read recursively) or a glob."""
    name: Text | None = None
    """What the metrics call this source, if not after its path."""
    weight: NonNegative | None = None
    """Its share of the training examples, relative to the other sources'. Unset for all: by their sizes."""
    format: Literal["auto", "jsonl", "text"] = "auto"
    """`auto` goes by each file's name and first bytes. Gzip is always detected."""
    field: Text | None = None
    """The JSONL field that holds the text, if it is not `text`."""
    layout: Literal["auto", "line", "block", "file"] = "auto"
    """A plain-text document is a line, a block between blank lines, or the whole file."""
    words_field: Text | None = None
    """A JSONL field that lists the text's words, in place of the segmenter's."""
    entities_field: Text | None = None
    """A JSONL field that lists the text's entities, as `[start, end]` in characters."""
    phrases_field: Text | None = None
    """The same for its phrases."""
    turns_field: Text | None = None
    """A JSONL field that lists a dialogue's turns. A record that has it needs no text."""

    @property
    def reading(self) -> dict[str, Any]:
        """The settings that decide what documents a file gives."""
        return self.model_dump(mode="json", exclude={"path", "name", "weight"}, exclude_defaults=True)


def as_sources(value: Any) -> list[Any]:
    """One source or several, each a path or a mapping."""
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict | Source) else {"path": item} for item in items]


Sources = Annotated[list[Source], BeforeValidator(as_sources)]
