"""Writing texts in each format that we read, with other code than the readers', and reading them back."""

import bz2
import csv
import gzip
import io
import json
import lzma
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config.source import Source
from preprocess.corpus.detect import detect_form
from preprocess.corpus.documents import read_documents, read_records
from preprocess.corpus.folders import list_files
from preprocess.readers.cursor import Cursor, Piece
from preprocess.readers.records import BAD_RECORD, Skipped

COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
    "bzip2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
}


def rows(texts):
    return [{"id": f"doc-{number}", "text": text} for number, text in enumerate(texts)]


def table(texts, delimiter=",", **options):
    writer = csv.DictWriter(out := io.StringIO(), ["id", "text"], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows(texts))
    return out.getvalue()


def wet_record(text, kind="conversion"):
    headers = f"WARC-Type: {kind}\r\nWARC-Target-URI: http://example.org/\r\nContent-Length: {len(text.encode())}"
    return f"WARC/1.0\r\n{headers}\r\n\r\n{text}\r\n\r\n"


def wiki(texts):
    article = '<doc id="{0}" url="?curid={0}" title="A &amp; B">\nA &amp; B\n\n{1}\n\n</doc>\n'
    return "".join(article.format(number, escape(text)) for number, text in enumerate(texts))


def columnar(kind, records, rows_per_part=2):
    data, out = records if isinstance(records, pa.Table) else pa.Table.from_pylist(records), io.BytesIO()
    if kind == "parquet":
        pq.write_table(data, out, row_group_size=rows_per_part)
    else:
        with {"arrow": pa.ipc.new_file, "stream": pa.ipc.new_stream}[kind](out, data.schema) as writer:
            writer.write_table(data, rows_per_part)
    return out.getvalue()


# By a name for the file. Only tables need theirs.
TEXT_FORMATS = {
    "lines": lambda texts: "".join(f"{text}\n" for text in texts),
    "blocks": lambda texts: "\n\n".join(texts) + "\n",
    "jsonl": lambda texts: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows(texts)),
    "array": lambda texts: json.dumps(rows(texts), ensure_ascii=False),
    "indented": lambda texts: json.dumps(rows(texts), ensure_ascii=False, indent=1),
    "objects": lambda texts: "\n".join(json.dumps(row, ensure_ascii=False, indent=1) for row in rows(texts)),
    "strings": lambda texts: json.dumps(texts, ensure_ascii=False),
    "a.csv": table,
    "semicolons.csv": lambda texts: table(texts, ";", quoting=csv.QUOTE_ALL),
    "a.tsv": lambda texts: table(texts, "\t"),
    "wiki": wiki,
    "wet": lambda texts: wet_record("about: this", "warcinfo") + "".join(map(wet_record, texts)),
}
COLUMNAR = ("parquet", "arrow", "stream")


def written(name, texts):
    return columnar(name, rows(texts)) if name in COLUMNAR else TEXT_FORMATS[name](texts).encode()


def listed(path, **options):
    return list_files([Source(path=str(path), **options)], "corpus")


def _only_file(path, content, options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    (file,) = listed(path, **options)
    return file


def read(path, content=None, **options):
    file = _only_file(path, content, options)
    return [document.text.decode() for document in read_documents(Piece(file), detect_form(file))]


def sift(path, content=None, **options):
    """Each document's text, and each bad record's line."""
    file = _only_file(path, content, options)
    records = read_records(Cursor(Piece(file), detect_form(file)))
    records = [record for record in records if getattr(record, "reason", BAD_RECORD) == BAD_RECORD]
    return [record.line if isinstance(record, Skipped) else record.text.decode() for record in records]
