"""One source of a corpus: where its files are, and how to read them."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from pipeline.config.conditions import parse_condition
from pipeline.config.filters import Filters, only_filters
from pipeline.config.section import Auto, Chance, NonNegative, Section, Text

RELATIONS = ("entailment", "neutral", "contradiction")  # the labels of `format=inference`
WEIGHTS_KEY = "corpus.weights"  # It is no key of one source, and sets the `weight` of each.


def codec_name(name: str) -> str:
    """Returns Python's canonical name for a text encoding, and raises ValueError for an unknown one."""
    if name == "auto":
        return name
    try:
        b"\0\0\0\0".decode(name, "replace")
    except (LookupError, ValueError):
        raise ValueError(f"`{name}` is no encoding. Give one such as utf-8, utf-16, cp1252 or gb18030.") from None
    return codecs.lookup(name).name.removesuffix("-sig")


class Source(Section):
    """One source of text: its path, its weight in the mix, and how its files are read."""

    path: Text
    """A file, a folder (read recursively) or a glob, on a disk or at an `s3://` or `gs://` URL, or a dataset at
    `hf://datasets/ORG/NAME`. A tar or zip archive is read as a folder."""
    name: Text | None = None
    """The source's name in the metrics. If unset, it is named after its path."""
    weight: NonNegative | None = None
    """The source's sampling weight in the data mix, relative to the other sources'. If none has a weight, they are
    mixed by size."""
    format: Literal[
        "auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "wikiextractor", "wet", "inference", "trees"
    ] = "auto"
    """The file format. `auto` goes by each file's first bytes and name. Compression is always detected. For the
    sentence encoders, `inference` is a table of labelled pairs, and `trees` are bracketed parse trees; neither is
    detected."""
    encoding: Annotated[Text, AfterValidator(codec_name)] = "auto"
    """The text encoding, such as `cp1252` or `gb18030`; `auto` is UTF-8. A byte order mark takes precedence."""
    field: Text | None = None
    """The field or column that holds the text, if it is not detected: `body`, `meta.body`, or `2` with no header.
    A field that lists whole numbers is read as token ids."""
    layout: Literal["auto", "line", "block", "marker", "file"] = "auto"
    """What a document is in plain text: a line, a block between blank lines, the text up to an end-of-text marker, or
    the whole file."""
    wrapped: bool | Auto = "auto"
    """Whether plain text is hard-wrapped, so that the lines of a paragraph are joined."""
    delimiter: Literal["auto", "comma", "tab", "semicolon", "pipe"] = "auto"
    """The delimiter between a table's cells."""
    quoted: bool | Auto = "auto"
    """Whether a table's quotation marks enclose cells, as in CSV, or are just text, as in many TSV files."""
    header: bool | Auto = "auto"
    """Whether a table names its columns. If not, they are numbered from 1."""
    records: Text | None = None
    """The key under which a JSON object lists the records, if it is not detected; `none` if it is itself the record."""
    control_tokens: bool = False
    """Whether the spelling of a special token, such as `<|im_end|>`, is that token. If not, it is ordinary text."""
    where: Text | None = None
    """A condition on a record's fields, such as `score >= 3 and language == 'en'`. Other records are dropped."""
    curate: Annotated[Filters | None, BeforeValidator(only_filters)] = None
    """The source's own filters, in place of all those under `curate`. With `{}` it has none."""
    max_bad_share: Chance = 0.01
    """Share of the source's records that may be bad, and set aside, before the job fails."""
    parallel: Text | None = None
    """A second plain-text file, whose lines translate those of `path`, which is then one file."""
    words_field: Text | None = None
    """A field that lists the text's words, in place of the segmenter's."""
    entities_field: Text | None = None
    """A field that lists the text's entities, as `[start, end]` in characters."""
    phrases_field: Text | None = None
    """A field that lists the text's phrases, as `[start, end]` in characters."""
    links_field: Text | None = None
    """A field that lists the text's mentions of a knowledge graph's entities, as `[start, end, id]` (`ernie-thu`)."""
    turns_field: Text | None = None
    """A field that lists a dialogue's turns. A record that has it needs no text."""
    chat_template: bool = False
    """Write the turns of `turns_field` with the tokenizer's own chat template."""
    text_fields: tuple[Text, ...] | None = None
    """For a method that learns from records of several texts: their fields or columns, such as
    `[query, positive, negatives]`. Each holds a text or a list of texts, and all but the first two may be empty."""
    query_field: Text | None = None
    """For `ernie2`'s search relevance: the field or column with the query for which the text was shown."""
    clicked_field: Text | None = None
    """With `query_field`, the field or column that says whether the text was clicked: true or false, 1 or 0, yes or
    no."""
    hypothesis_field: Text | None = None
    """With `format=inference`, the hypothesis's field or column, if it is not detected. `field` is the premise's."""
    label_field: Text | None = None
    """With `format=inference`, the label's field or column, if it is not detected."""

    @model_validator(mode="after")
    def _only_inference_has_labels(self) -> Self:
        for key in ("hypothesis_field", "label_field"):
            if getattr(self, key) and self.format != "inference":
                raise ValueError(f"`{key}` has no effect without format=inference. Add that, or remove it.")
        return self

    @model_validator(mode="after")
    def _chats_to_render(self) -> Self:
        if self.chat_template and not self.turns_field:
            raise ValueError("`chat_template` needs `turns_field`, such as turns_field=messages. Add it.")
        for key in ("words_field", "entities_field", "phrases_field", "links_field"):
            if self.chat_template and getattr(self, key):
                raise ValueError(f"`{key}` has no effect with `chat_template`. Remove one of them.")
        return self

    @model_validator(mode="after")
    def _fields_to_select_by(self) -> Self:
        if self.where:
            parse_condition(self.where)
            if self.format == "inference":
                raise ValueError("`where` has no effect with format=inference. Remove it.")
        return self

    @model_validator(mode="after")
    def _lines_to_join(self) -> Self:
        if self.wrapped != "auto" and self.layout == "line":
            raise ValueError("`wrapped` has no effect with layout=line. Remove one of them.")
        return self

    @model_validator(mode="after")
    def _a_sentence_on_each_line(self) -> Self:
        if self.parallel:
            for key in sorted(self.reading.keys() - {"encoding", "control_tokens"}):
                raise ValueError(
                    f"`{key}` has no effect on parallel files, which have a sentence on each line. Remove it."
                )
        return self

    @model_validator(mode="after")
    def _whole_search_pairs(self) -> Self:
        if bool(self.query_field) != bool(self.clicked_field):
            raise ValueError("Search pairs need both `query_field` and `clicked_field`. Set the other one.")
        for key in ("words_field", "entities_field", "phrases_field", "turns_field"):
            if self.query_field and getattr(self, key):
                raise ValueError(f"`{key}` has no effect with `query_field`. Remove one of them.")
        if self.query_field and self.field in (self.query_field, self.clicked_field):
            raise ValueError("With `query_field`, `field` names the result that was shown. Give it a field of its own.")
        return self

    @model_validator(mode="after")
    def _several_texts(self) -> Self:
        if self.text_fields is None:
            return self
        if not 2 <= len(set(self.text_fields)) == len(self.text_fields):
            raise ValueError("`text_fields` lists two or more different fields. For a single text, set `field`.")
        for key in sorted(key for key in self.reading if key.endswith("field")):
            raise ValueError(f"`{key}` has no effect with `text_fields`. Remove one of them.")
        return self

    @property
    def first_field(self) -> str | None:
        """The field that is named as holding the text, or the first of several."""
        return self.text_fields[0] if self.text_fields else self.field

    @property
    def has_control_tokens(self) -> bool:
        """Whether the spelling of a special token in this source is read as that token."""
        return self.control_tokens or self.chat_template

    @property
    def reading(self) -> dict[str, Any]:
        """The settings that decide what documents a file gives."""
        others = {"path", "name", "weight", "max_bad_share", "parallel", "curate"}
        return self.model_dump(mode="json", exclude=others, exclude_defaults=True)


def as_sources(value: Any) -> list[Any]:
    """Returns a list of sources from one or several, each a path or a mapping."""
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict | Source) else {"path": item} for item in items]


Sources = Annotated[list[Source], BeforeValidator(as_sources)]
