"""`maskwright inspect`: stored examples and documents, for people or as JSON."""

import json
from itertools import islice
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from launch.display import printable
from pipeline.config.objectives import NextTokenObjective, PermutationObjective
from pipeline.errors import InputError
from pipeline.marks import IN_ENTITY, IN_PHRASE, SPECIAL, WORD
from pipeline.run_folder import open_run
from pipeline.samplers.example import NO_LABEL, Example
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from pipeline.shards.store import Store
from pipeline.tokenizer.base import Tokenizer

_SEGMENT_STYLES = ("", "cyan")
_MASKED, _REPLACED, _KEPT = "bold yellow", "bold red", "bold green"

_Legend = tuple[str | tuple[str, str], ...]
_MASK_LEGEND: _Legend = ("[masked]", _MASKED), " ", ("[replaced→shown]", _REPLACED), " ", ("[=kept]", _KEPT)
_ORDER_LEGEND: _Legend = (("[turn:predicted]", _MASKED),)
_NEXT_LEGEND: _Legend = ("each token predicts the next",)


def show_documents(root: str, limit: int | None, as_json: bool) -> None:
    _, run = open_run(root)
    manifest = Manifest.of(run)
    tokenizer = manifest.load_tokenizer(run)
    stores = (Store.open(run.shards, shard.store) for shard in manifest.shards)
    documents = ((store, row) for store in stores for row in range(len(store)))
    for store, row in islice(documents, limit):
        name, text = store.document_id(row), tokenizer.decode(store.tokens[row].tolist())
        print(json.dumps({"id": name, "text": text}) if as_json else printable(f"{name}\n{text}\n"))


def show_examples(root: str, dataset: Dataset, pass_number: int, limit: int | None, as_json: bool) -> None:
    """In stored order, which training shuffles."""
    _, run = open_run(root)
    manifest = Manifest.of(run)
    if dataset.phase >= (phases := len(manifest.config.phase_shares)):
        raise InputError(f"--phase {dataset.phase + 1} is beyond this run, which has {phases}.")
    if not manifest.totals(dataset)["examples"]:
        raise InputError(f"{root} has no validation examples. They come from data.valid_fraction or data.valid.")
    tokenizer, reader = manifest.load_tokenizer(run), ExampleReader(manifest, run, dataset)
    counts = [part.file.rows[pass_number % len(part.file.rows)] for _, part in manifest.dataset(dataset)]
    objective = manifest.config.objective
    is_causal, is_permuted = isinstance(objective, NextTokenObjective), isinstance(objective, PermutationObjective)
    console = Console(highlight=False)
    if not as_json:
        legend = _NEXT_LEGEND if is_causal else _ORDER_LEGEND if is_permuted else _MASK_LEGEND
        console.print(Text.assemble("Targets: ", *legend, ". Segments: first, ", ("second", _SEGMENT_STYLES[1]), "."))
    for shard, row in islice(((shard, row) for shard, count in enumerate(counts) for row in range(count)), limit):
        example = reader.read(pass_number, shard, row)
        order = _order_of(example) if is_permuted else None
        facts = {name: value for name, value in example.labels.items() if value != NO_LABEL}
        facts |= {"reversed": example.is_reversed} if is_permuted else {}
        if as_json:
            spans = {} if is_causal else {"spans": example.spans.tolist()}
            print(json.dumps(_as_record(example, tokenizer) | facts | spans | ({"order": order} if order else {})))
            continue
        sizes = f"{len(example.tokens)} tokens, {len(example.target_positions)} targets"
        summary = ", ".join([sizes, *(f"{name} {int(value)}" for name, value in facts.items())])
        console.print(Text(printable(f"\n{' + '.join(example.documents)}: {summary}"), style="underline"))
        console.print(_coloured(example, tokenizer, set() if is_causal else set(example.target_positions), order))


def _order_of(example: Example) -> list[int]:
    """All positions, in the order in which they are revealed."""
    assert example.levels is not None
    return np.argsort(example.levels, kind="stable").tolist()


def _as_record(example: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    units = {
        f"{name}_starts": (example.marks & (WORD | inside) == WORD).tolist()
        for name, inside in (("word", 0), ("phrase", IN_PHRASE), ("entity", IN_ENTITY))
    }
    return {
        "tokens": example.tokens.tolist(),
        "input_ids": example.input_ids.tolist(),
        "pieces": list(map(tokenizer.piece, example.tokens.tolist())),
        **units,
        "segment_ids": example.segment_ids.tolist(),
        "documents": example.documents,
        "target_positions": example.target_positions.tolist(),
        "target_ids": example.target_ids.tolist(),
    }


def _coloured(example: Example, tokenizer: Tokenizer, targets: set[int], order: list[int] | None) -> Text:
    """The brackets say what the colours say, for output that has none."""
    turns = {position: turn for turn, position in enumerate(filter(targets.__contains__, order or []), 1)}
    pieces = []
    for position, (token, shown) in enumerate(zip(example.tokens.tolist(), example.input_ids.tolist(), strict=True)):
        piece, style = tokenizer.piece(token), _SEGMENT_STYLES[example.segment_ids[position] % 2]
        if position in turns:
            piece, style = f"[{turns[position]}:{piece}]", _MASKED
        elif position in targets and shown == tokenizer.specials.mask:
            piece, style = f"[{piece}]", _MASKED
        elif position in targets:
            piece, style = (
                (f"[={piece}]", _KEPT) if shown == token else (f"[{piece}→{tokenizer.piece(shown)}]", _REPLACED)
            )
        elif example.marks[position] & SPECIAL:
            style += " dim"
        pieces.append(Text(printable(piece), style=style.strip()))
    return Text(" ").join(pieces)
