"""`maskwright inspect`: stored examples and documents, for people or as JSON."""

import json
from itertools import islice
from typing import Any

from rich.console import Console
from rich.text import Text

from launch.display import printable
from pipeline.errors import InputError
from pipeline.marks import SPECIAL, WORD
from pipeline.run_folder import open_run
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import Example, ExampleReader
from pipeline.shards.store import Store
from pipeline.tokenizer.base import Tokenizer

_SEGMENT_STYLES = ("", "cyan")
_MASKED, _REPLACED, _KEPT = "bold yellow", "bold red", "bold green"


def show_documents(root: str, limit: int | None, as_json: bool) -> None:
    _, run = open_run(root)
    manifest = Manifest.of(run)
    tokenizer = manifest.load_tokenizer(run)
    stores = (Store.open(run.shards, shard.store) for shard in manifest.shards)
    documents = ((store, row) for store in stores for row in range(len(store)))
    for store, row in islice(documents, limit):
        name, text = store.document_id(row), tokenizer.decode(store.tokens[row].tolist())
        print(json.dumps({"id": name, "text": text}) if as_json else printable(f"{name}\n{text}\n"))


def show_examples(root: str, dataset: str, pass_number: int, limit: int | None, as_json: bool) -> None:
    """In stored order, which training shuffles."""
    _, run = open_run(root)
    manifest = Manifest.of(run)
    if not manifest.dataset(dataset):
        raise InputError(f"{root} has no validation examples. They come from data.valid_fraction or data.valid.")
    tokenizer, reader = manifest.load_tokenizer(run), ExampleReader(manifest, run, dataset)
    counts = [part.file.rows[pass_number % len(part.file.rows)] for _, part in manifest.dataset(dataset)]
    console = Console(highlight=False)
    if not as_json:
        legend = ("[masked]", _MASKED), " ", ("[replaced→shown]", _REPLACED), " ", ("[=kept]", _KEPT)
        console.print(Text.assemble("Targets: ", *legend, ". Segments: first, ", ("second", _SEGMENT_STYLES[1]), "."))
    for shard, row in islice(((shard, row) for shard, count in enumerate(counts) for row in range(count)), limit):
        example = reader.read(pass_number, shard, row)
        if as_json:
            print(json.dumps(_as_record(example, tokenizer)))
            continue
        labels = "".join(f", {name} {value}" for name, value in example.labels.items())
        sizes = f"{len(example.tokens)} tokens, {len(example.target_positions)} targets"
        console.print(Text(printable(f"\n{' + '.join(example.documents)}: {sizes}{labels}"), style="underline"))
        console.print(_coloured(example, tokenizer))


def _as_record(example: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "tokens": example.tokens.tolist(),
        "input_ids": example.input_ids.tolist(),
        "pieces": list(map(tokenizer.piece, example.tokens.tolist())),
        "word_starts": (example.marks & WORD != 0).tolist(),
        "segment_ids": example.segment_ids.tolist(),
        "documents": example.documents,
        "target_positions": example.target_positions.tolist(),
        **example.labels,
    }


def _coloured(example: Example, tokenizer: Tokenizer) -> Text:
    """The brackets say what the colours say, for output that has none."""
    targets = set(example.target_positions.tolist())
    pieces = []
    for position, (token, shown) in enumerate(zip(example.tokens.tolist(), example.input_ids.tolist(), strict=True)):
        piece, style = tokenizer.piece(token), _SEGMENT_STYLES[example.segment_ids[position] % 2]
        if example.marks[position] & SPECIAL:
            style += " dim"
        elif position in targets and shown == tokenizer.specials.mask:
            piece, style = f"[{piece}]", _MASKED
        elif position in targets:
            piece, style = (
                (f"[={piece}]", _KEPT) if shown == token else (f"[{piece}→{tokenizer.piece(shown)}]", _REPLACED)
            )
        pieces.append(Text(printable(piece), style=style.strip()))
    return Text(" ").join(pieces)
