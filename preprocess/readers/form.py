"""How a file holds its documents."""

from dataclasses import dataclass

DELIMITERS = {"comma": ",", "tab": "\t", "semicolon": ";", "pipe": "|"}
UTF8 = "utf-8"
_NAMES = {
    "jsonl": "JSONL",
    "json": "JSON",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "wikiextractor": "wikiextractor's <doc> form",
    "wet": "Common Crawl WET",
    "parallel": "parallel text, a pair on each line",
    "inference": "inference pairs",
    "trees": "bracketed trees",
}


@dataclass(frozen=True)
class Table:
    delimiter: str  # A key of DELIMITERS.
    quoted: bool | None  # None: the first rows have no quotation mark, so each later one is judged by itself.
    columns: tuple[str, ...]
    header_line: int  # 0 if there is none.

    def __str__(self) -> str:
        header = {0: " with no header", 1: ""}.get(self.header_line, f" with its header on line {self.header_line}")
        return f"a {self.delimiter}-separated table{header}" + ", quotation marks as text" * (self.quoted is False)


@dataclass(frozen=True)
class Form:
    format: str  # As in `Source.format`. Both kinds of table are `csv`.
    compression: str | None = None
    encoding: str = UTF8
    lone_returns: bool = False  # Lines end in a carriage return alone.
    field: str | None = None  # For the formats that have records.
    annotations: tuple[tuple[str, str], ...] = ()  # Each kind, and its field.
    search: tuple[str, str] | None = None  # For search pairs: the fields of the query and of the click.
    escaped: bool = False  # The text has `&amp;` for `&`.
    table: Table | None = None
    layout: str = "line"
    wrapped: bool = False  # Single line ends are only where a line was full.

    @property
    def is_seekable(self) -> bool:
        """Whether reading can start at any byte."""
        is_verbatim = not (self.compression or self.lone_returns) and self.encoding == UTF8
        return is_verbatim and self.format in ("jsonl", "text") and self.layout != "file"

    @property
    def unit(self) -> str:
        """What a place in the file is counted in."""
        return "row" if self.format in ("parquet", "arrow") else "line"

    def __str__(self) -> str:
        if self.format == "text":
            unit = {"block": "block between blank lines"}.get(self.layout, self.layout)
            parts = [f"plain text, a document per {unit}", *["hard-wrapped"] * self.wrapped]
        else:
            fields = (("text", self.field), *self.annotations) if self.field else ()
            fields += tuple(zip(("query", "click"), self.search or (), strict=False))
            parts = [str(self.table or _NAMES[self.format]), *(f"{kind} in `{name}`" for kind, name in fields)]
            parts += ["from wikiextractor"] * self.escaped
        if self.format == "inference":  # Its reader finds the rest.
            return parts[0]
        return f"{', '.join(parts)} ({', '.join(filter(None, (self.encoding.upper(), self.compression)))})"
