"""`maskwright inspect`: stored examples and documents, for people or as JSON."""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
from rich.console import Console
from rich.text import Text

from pipeline.config.load import open_run
from pipeline.errors import InputError
from pipeline.io.paths import place
from pipeline.messages import printable
from pipeline.run.folder import RunFolder
from pipeline.sampling.example import Example
from pipeline.sampling.view import SECOND, Piece, view_of
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import SPECIAL, WORD
from pipeline.shards.reader import ExampleReader
from pipeline.tokenizer.decoding import decoder_of
from preprocess.corpus.annotations import Annotations
from preprocess.tokenize.chinese import ChineseSegmenter
from preprocess.tokenize.encode import DocumentEncoder
from training.checkpoints.folder import step_of
from training.data.replay import Replay
from training.stability.rollbacks import Rollbacks

_STYLES = {"second": "cyan", "special": "dim", "masked": "bold yellow", "replaced": "bold red", "kept": "bold green"}


def show_documents(root: str, limit: int | None, as_json: bool) -> None:
    """Prints the stored documents, decoded from their tokens."""
    _, run = open_run(root)
    manifest = Manifest.of(run)
    tokenizer = manifest.load_tokenizer(run)
    stores = (shard.open(run.shards) for shard in manifest.shards)
    documents = (
        (store, row) for store in stores for row in range(len(store)) if store.removed is None or not store.removed[row]
    )
    for store, row in islice(documents, limit):
        name, text = store.document_id(row), tokenizer.decode(store.tokens[row].tolist())
        print(json.dumps({"id": name, "text": text}) if as_json else printable(f"{name}\n{text}\n"))


def show_examples(root: str, dataset: Dataset, pass_number: int, limit: int | None, as_json: bool) -> None:
    """Prints one pass's examples in stored order, which training shuffles."""
    _, run = open_run(root)
    manifest = Manifest.of(run)
    if dataset.phase >= (phases := len(manifest.config.phase_shares)):
        raise InputError(f"--phase {dataset.phase + 1} is beyond this run, which has {phases}.")
    if not manifest.totals(dataset)["examples"]:
        raise InputError(f"{root} has no validation examples. They come from data.valid_fraction or data.valid.")
    examples = stored_examples(manifest, run, dataset, pass_number)
    _show(((example, {}) for example in islice(examples, limit)), manifest, run, as_json)


def stored_examples(manifest: Manifest, run: RunFolder, dataset: Dataset, pass_number: int) -> Iterator[Example]:
    """Yields one pass's examples in stored order."""
    reader = ExampleReader(manifest, run, dataset)
    for shard, (_, part) in enumerate(manifest.dataset(dataset)):
        for row in range(part.file.rows[pass_number % len(part.file.rows)]):
            yield reader.read(pass_number, shard, row)


def show_step(root: str, step: int, before_rollback: int | None, limit: int | None, as_json: bool) -> None:
    """Prints the global batch of step number `step`, counting from 1, whether or not it has been taken yet."""
    config, run = open_run(root)
    manifest, rollbacks = Manifest.of(run), Rollbacks.of(run)
    if config.fork_from and step <= step_of(place(config.fork_from)):
        raise InputError(f"Step {step} was taken before the fork. Inspect {place(config.fork_from).parents[1]}.")
    if before_rollback:
        if before_rollback > len(rollbacks.done):
            raise InputError(f"--before-rollback {before_rollback} is beyond this run's {len(rollbacks.done)}.")
        del rollbacks.done[before_rollback - 1 :]
    replay = Replay(config, run, manifest, rollbacks)
    phase = next((phase for phase in replay.phases if step - 1 in phase.steps), None)
    if phase is None:
        raise InputError(f"--step {step} is beyond this run, which has {replay.phases[-1].steps.stop}.")
    addresses = replay.locate(phase, step - 1, range(phase.config.train.batch_size)[:limit])
    reader = ExampleReader(manifest, run, Dataset("train", phase.index))
    rows = (
        (reader.read(*one), {"step": step, "row": row, "pass": one.pass_number}) for row, one in enumerate(addresses)
    )
    _show(rows, manifest, run, as_json)


def _show(
    examples: Iterable[tuple[Example, dict[str, int]]], manifest: Manifest, run: RunFolder, as_json: bool
) -> None:
    """Each example comes with further facts about it."""
    view = view_of(manifest, run)
    if as_json and manifest.data_format > 1 and not manifest.config.needs_marks:
        encoder = DocumentEncoder(view.tokenizer, ChineseSegmenter.of(manifest.config.data))
        examples = ((_with_words(example, encoder), further) for example, further in examples)
    # A terminal's own stream, as `sys.stdout` would spell out the colours too.
    console = Console(highlight=False, file=sys.__stdout__ if sys.stdout.isatty() else None)
    if not as_json:
        console.print(Text.assemble("Targets: ", _styled(view.legend), ". Segments: first, ", _styled(SECOND), "."))
    for example, further in examples:
        if as_json:
            print(json.dumps(further | view.record(example)))
        else:
            console.print(Text(printable(f"\n{view.heading(example, further)}"), style="underline"))
            console.print(_styled(view.pieces(example)))


def _with_words(example: Example, encoder: DocumentEncoder) -> Example:
    """For data without marks. The words are found in what the tokens between special ones decode to."""
    marks = example.marks.copy()
    for start, end in np.flatnonzero(np.diff(marks & SPECIAL == 0, prepend=False, append=False)).reshape(-1, 2):
        ids = example.tokens[start:end]
        text, starts = decoder_of(encoder.tokenizer).decode(ids)
        if text[-1:].isspace():  # It starts the word that the example's end has cut off.
            text += b"a"
        given = Annotations(tokens=np.column_stack([ids, starts]).astype(np.int32))
        found = encoder.columns([text], [given])["marks"].values
        marks[end - len(found) : end] |= found & WORD  # The encoder leaves out a first token that opens texts.
    return replace(example, marks=marks)


def _styled(pieces: Iterable[Piece]) -> Text:
    return Text(" ").join(Text(piece.text, style=" ".join(map(_STYLES.__getitem__, piece.roles))) for piece in pieces)
