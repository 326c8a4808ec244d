"""Reading a task's file, and saying how it was read."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config.tasks import Columns, Task
from pipeline.errors import InputError
from pipeline.tasks.records import Record
from preprocess.task_files.building import build_records
from preprocess.task_files.columns import Roles, find_roles, word_for
from preprocess.task_files.conll import read_conll, read_conllu
from preprocess.task_files.delimited import read_delimited
from preprocess.task_files.formats import detect_format
from preprocess.task_files.lines import read_aligned, read_fasttext, read_plain, read_trec
from preprocess.task_files.opening import decode, lines_of, open_file
from preprocess.task_files.sheet import Sheet, quoted
from preprocess.task_files.structured import read_json, read_parquet

_COLUMNS = [f"columns.{role}" for role in Columns.model_fields]
# For each format of lines: its reader, the tasks that it can hold, and the settings that it has no use for.
_BY_LINE = {
    "conll": (read_conll, ["tag"], ["columns.id"]),
    "conllu": (read_conllu, ["tag"], []),
    "trec": (read_trec, ["classify"], ["columns.text_pair", "columns.id"]),
    "fasttext": (read_fasttext, ["classify", "regress"], _COLUMNS),
    "text": (read_plain, ["classify", "regress", "tag", "seq2seq"], _COLUMNS),
}


@dataclass(frozen=True)
class TaskFile:
    records: list[Record]
    description: str  # One sentence, for the user to check.


def read_task(files: Sequence[str], task: Task, labelled: bool = True) -> TaskFile:
    """`files` are one, or two aligned ones. Unless `labelled`, labels are neither needed nor read."""
    if len(files) not in (1, 2):
        raise InputError(f"{len(files)} files were given. Give one, or two aligned ones as [train.en, train.de].")
    if task.columns.options and task.task not in ("choice", "rank"):
        raise InputError(f"columns.options has no effect with task={task.task}. Remove it.")
    if task.columns.text_pair and task.task == "tag":
        raise InputError("columns.text_pair has no effect with task=tag. Remove it.")
    sheet, storage = _one(files[0], task, labelled) if len(files) == 1 else _two(list(files), task, labelled)
    if not sheet.rows or not sheet.names:
        raise InputError(f"{sheet.file} has no records. Check the path.")
    roles = find_roles(sheet, task, labelled)
    records = build_records(sheet, task, roles)
    return TaskFile(records, _describe(sheet, storage, task, roles, len(records)))


def _one(file: str, task: Task, labelled: bool) -> tuple[Sheet, list[str | None]]:
    opened = open_file(file, task.encoding)
    if (opened.content.startswith(b"PAR1") and opened.content[4:5] < b" ") or task.format == "parquet":
        if task.format not in ("auto", "parquet"):
            raise InputError(f"{file} is Parquet, not {task.format}. Remove `format`.")
        sheet = read_parquet(file, opened.content)
        _refuse_unused(sheet, task, ["header", "encoding"], labelled)
        return sheet, [opened.compression]
    text, encoding = decode(opened)
    if not text or text.isspace():
        raise InputError(f"{file} is empty. Check the path.")
    name = detect_format(file, text, task, labelled)
    if name in ("tsv", "csv"):
        sheet = read_delimited(file, text, "tab" if name == "tsv" else "comma", task)
    elif name == "json":
        sheet = read_json(file, text)
        if task.format == "squad" and sheet.unit != "question":
            raise InputError(f"{file} is {sheet.form}, without SQuAD's `data` and `paragraphs`. Remove `format`.")
        _refuse_unused(sheet, task, ["header"], labelled)
    else:
        read, kinds, unused = _BY_LINE[name]
        if name == "text" and (labelled or task.task not in kinds or task.pairs is True):
            lack = "has no labels" if labelled else "cannot hold a record's several texts"
            raise InputError(
                f"{file} is plain text, which {lack}. If it is a table or CoNLL, set `format`."
                + " If a second file has a line for each of its lines, give both, as [train.en, train.de]."
                * (task.task in kinds)
            )
        sheet = read(file, lines_of(text))
        if task.task not in kinds:
            raise InputError(f"{file} is {sheet.form}, for task={kinds[0]} and not {task.task}. Check `task`.")
        _refuse_unused(sheet, task, ["header", *unused], labelled)
    return sheet, [encoding.upper(), opened.compression]


def _two(files: list[str], task: Task, labelled: bool) -> tuple[Sheet, list[str | None]]:
    if task.task not in _BY_LINE["text"][1] or task.format not in ("auto", "text"):
        setting = f"format={task.format}" if task.task in _BY_LINE["text"][1] else f"task={task.task}"
        raise InputError(f"Two files are read as aligned text, which {setting} cannot use. Give one file.")
    if files[0] == files[1]:
        raise InputError(f"{files[0]} is given twice. Give the texts, and then their targets.")
    lines, storage = [], []
    for file in files:
        opened = open_file(file, task.encoding)
        text, encoding = decode(opened)
        # Two tables of equal length would pass for aligned.
        if task.format == "auto" and (name := detect_format(file, text, task, False)) != "text":
            raise InputError(
                f"{file} looks like {name}, but two files are read as aligned text, with a record to a line. "
                "Join the two into one file, or if they are aligned, set format=text."
            )
        lines.append(lines_of(text))
        storage += [encoding.upper(), opened.compression]
    sheet = read_aligned(files, lines[0], lines[1], "text_pair" if task.pairs is True and not labelled else "label")
    _refuse_unused(sheet, task, ["header", *_COLUMNS], labelled)
    return sheet, storage


def _refuse_unused(sheet: Sheet, task: Task, keys: list[str], labelled: bool) -> None:
    for key in keys:
        value = getattr(task.columns, key.partition(".")[2]) if "." in key else getattr(task, key)
        if value not in (None, [], "auto", "none") and (labelled or key != "columns.label"):
            raise InputError(f"`{key}` has no effect on {sheet.file}, which is {sheet.form}. Remove it.")


def _describe(sheet: Sheet, storage: list[str | None], task: Task, roles: Roles, count: int) -> str:
    def named(indices: list[int]) -> str:
        names = [sheet.names[index] for index in indices]
        if sheet.form == "aligned text":
            return names[0]
        return quoted(names) if sheet.is_named else f"column{'s' * (len(names) > 1)} {', '.join(names)}"

    uses = []
    for role in Columns.model_fields:
        taken = getattr(roles, role)
        if taken not in (None, []) and not (role == "id" and sheet.usual.get("id") == "line"):
            uses.append(f"the {word_for(task, role)} in {named(taken if role == 'options' else [taken])}")
    if sheet.form == "plain text":
        uses = ["one to a line"]
    unit = "sentence" if sheet.word_lines else "question" if sheet.unit == "question" else "row"
    size = f"{len(sheet.rows):,} {unit}{'s' * (len(sheet.rows) > 1)}"
    if count != len(sheet.rows):
        size += f" of {count:,} {'queries' if count > 1 else 'query'}"
    how = ", ".join(dict.fromkeys(filter(None, storage)))
    form = sheet.form + f" ({how})" * bool(how)
    listed = " and ".join(filter(None, (", ".join(uses[:-1]), uses[-1])))
    return f"{sheet.file}: {form}, {size}, with {listed}."
