"""Telling the user how the corpus was read, and which of its records were bad."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import orjson
from pydantic import BaseModel

from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.io.paths import remove
from pipeline.io.storage import StoredFile, staged
from pipeline.run import events
from pipeline.run.folder import RunFolder
from preprocess.corpus.bundles import Bundle
from preprocess.corpus.groups import Group
from preprocess.corpus.selection import NOT_SELECTED
from preprocess.readers.files import escape_undecodable
from preprocess.readers.records import BAD_RECORD

_MOST_FORMS = 20


class Reading(BaseModel):
    """The part of a group's marker that records how its files were read, and what was dropped."""

    forms: dict[str, tuple[str, int]]  # How the files that start in it were read, the first one, and how many.
    records: int  # good and bad
    lines: int  # or rows, if the group is a part of a file
    dropped: dict[str, int]
    bad_records: StoredFile | None = None


Read = Sequence[tuple[Group, Reading]]


def report_forms(groups: Read) -> None:
    """Tells the user in which formats the files were read."""
    counts: Counter[str] = Counter()
    firsts: dict[str, str] = {}
    for _, reading in groups:
        for form, (first, count) in reading.forms.items():
            counts[form] += count
            firsts[form] = min(firsts.get(form, first), first)
    for form, count in counts.most_common(_MOST_FORMS):
        others = f" and {count - 1:,} more" if count > 1 else ""
        events.notice(f"Read {firsts[form]}{others} as {form}.")
    if len(counts) > _MOST_FORMS:
        events.notice(f"The other files have {len(counts) - _MOST_FORMS:,} further forms.")


def report_selections(groups: Read) -> None:
    """Tells the user how many records each source's `where` keeps, and fails if one keeps none."""
    counts: defaultdict[Source, Counter[str]] = defaultdict(Counter)
    for group, reading in groups:
        if group.source.where:
            counts[group.source].update(reading.dropped, records=reading.records)
    for source, count in counts.items():
        kept = count["records"] - count[NOT_SELECTED] - count[BAD_RECORD]
        records = f"the {count['records']:,} records of {source.path}"
        if count[NOT_SELECTED] and not kept:
            raise InputError(f"`where` keeps none of {records}. Check its values: {source.where}")
        events.notice(f"`where` keeps {kept:,} of {records}.")


def report_bad_records(groups: Read, run: RunFolder) -> None:
    """Lists all bad records in one file, and fails if any source has more than its share."""
    path = run.published().logs / "bad-records.jsonl"
    records: Counter[Source] = Counter()
    bad: Counter[Source] = Counter()
    for group, reading in groups:
        records[group.source] += reading.records - reading.dropped.get(NOT_SELECTED, 0)
        bad[group.source] += reading.dropped.get(BAD_RECORD, 0)
    if not bad.total():
        remove(path)
        return
    firsts: dict[Source, tuple[str | None, str]] = {}
    with staged(path) as temporary, temporary.open("wb") as listing:
        for group, unit, entry in _bad_records(groups, run):
            listing.write(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))
            first = f"{entry['file']}, {unit} {entry['line']}: {entry['cause']}"
            firsts.setdefault(group.source, (group.pieces[0].file.key, first))
    for source, (key, first) in firsts.items():
        share = bad[source] / records[source]
        which = " that `where` does not leave out" if source.where else ""
        count = f"{bad[source]:,} of the {records[source]:,} records of {source.path}{which} ({share * 100:.3g}%)"
        if share > source.max_bad_share:
            raise InputError(
                f"{first} Bad records are {count}, more than {key}.max_bad_share={source.max_bad_share:g} allows. "
                f"They are listed in {path}. Fix them, or raise that share."
            )
        events.notice(f"Set aside as bad: {count}, listed in {path}. The first is {first}")


def _bad_records(groups: Read, run: RunFolder) -> Iterator[tuple[Group, str, dict[str, Any]]]:
    """The pieces of a file follow one another, so the sum of their lines so far gives a record's own."""
    before = 0
    for group, reading in groups:
        before = 0 if isinstance(group.pieces, Bundle) or not group.pieces[0].start else before
        if reading.bad_records:
            with reading.bad_records.checked(run.shards).open("rb") as entries:
                for piece, unit, line, cause, text in map(orjson.loads, entries):
                    file = escape_undecodable(group.pieces[piece].file.location)
                    yield group, unit, {"file": file, "line": before + line, "cause": cause, "record": text}
        before += reading.lines
