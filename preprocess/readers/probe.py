"""Finding the usual mistakes in a source at once, from the first records of some files."""

from itertools import islice

from pipeline import events
from pipeline.config.source import Source
from pipeline.errors import InputError
from preprocess.readers.annotations import named_fields
from preprocess.readers.detect import Form, detect_form
from preprocess.readers.documents import Piece, read_documents
from preprocess.readers.files import CorpusFile

_FILES_TO_PROBE = 64
_RECORDS_TO_PROBE = 10_000


def probe_source(source: Source, files: list[CorpusFile]) -> None:
    forms = {file: detect_form(file) for file in files[:_FILES_TO_PROBE]}
    for file, form in forms.items():
        list(islice(read_documents(Piece(file), form), 1))
    is_whole = len(forms) == len(files)
    kinds = {"jsonl" if form.field else "text" for form in forms.values()}
    needs = {f"{kind}_field": "jsonl" for kind in named_fields(source)}
    needs |= {"field": "jsonl"} if source.field else {}
    needs |= {"layout": "text"} if source.layout != "auto" else {}
    for key, kind in needs.items():
        if kind not in kinds and is_whole:
            raise InputError(f"`{key}` has no effect on {source.path}, which has no {kind} file. Remove it.")
    _look_for_annotations(source, {file: form for file, form in forms.items() if form.field}, is_whole)


def _look_for_annotations(source: Source, forms: dict[CorpusFile, Form], is_whole: bool) -> None:
    """Any one record may lack a field, so only a source that was read to its end is refused."""
    unseen, count = named_fields(source), 0
    for file, form in forms.items():
        for index, document in enumerate(read_documents(Piece(file), form)):
            unseen = {kind: name for kind, name in unseen.items() if getattr(document.annotations, kind, None) is None}
            if not unseen:
                return
            if index == _RECORDS_TO_PROBE // len(forms):
                is_whole = False
                break
            count += 1
    for kind, name in unseen.items():
        if is_whole:
            raise InputError(
                f"`{kind}_field` has no effect on {source.path}, where no record has `{name}`. "
                "Check the name, or remove it."
            )
        events.notice(f"None of the {count:,} records probed in {source.path} has `{name}`. Check `{kind}_field`.")
