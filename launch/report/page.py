"""Gathers what the page shows. The template escapes all of it, and the page runs no script."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from launch.display import printable, say
from launch.example_view import ExampleView
from launch.inspection import stored_examples
from launch.report import charts
from launch.status import describe_status, status_of
from pipeline import journal
from pipeline.config.render import as_yaml
from pipeline.errors import DamagedError, InputError
from pipeline.metrics import read_metrics
from pipeline.run_folder import RunFolder, open_run
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from pipeline.storage import write_text

_EXAMPLES, _MOST_PIECES, _MOST_EVENTS = 5, 600, 200
_MARKED_IN_CHARTS = ("rollback", "restart")
_SINGLE_CHARTS = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "tokens_per_second": "Tokens per second",
    "mfu": "Model FLOPs utilisation",
    "memory_gb": "Peak memory, GB",
    "data_wait_seconds": "Seconds waiting for data",
}
_FIRST_LINE = "<!doctype html><!-- maskwright report -->"


def write_report(root: str, path: Path) -> Path:
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_FIRST_LINE.encode())):
        raise InputError(f"{path} exists and is not a report. Choose another output=FILE.")
    config, run = open_run(root)
    run = run.published()
    entries = list(journal.Reader(run).new_entries())
    events = [entry for entry in entries if "message" in entry and entry["kind"] != "checkpoint"]
    manifest = Manifest.of(run) if run.manifest.is_file() else None
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("launch.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters |= {"printable": printable, "clock": lambda time: f"{datetime.fromtimestamp(time, UTC):%F %T}"}
    page = pages.get_template("page.html").render(
        name=run.root.name,
        config=config,
        settings=as_yaml(config),
        status=describe_status(status_of(root)),
        box=charts,
        charts=list(filter(None, _charts(read_metrics(run.metrics), events))),
        events=events[-_MOST_EVENTS:],
        earlier_events=max(0, len(events) - _MOST_EVENTS),
        samples=next((entry for entry in reversed(entries) if entry["kind"] == "samples"), None),
        data=manifest and manifest.statistics(),
        **(_examples(manifest, run) if manifest else {}),
    )
    write_text(path, f"{_FIRST_LINE}\n{page}\n".encode(errors="backslashreplace").decode())
    return path


def _charts(rows: list[dict[str, Any]], events: list[journal.Entry]) -> Iterator[charts.Chart | None]:
    names = dict.fromkeys(name for row in rows for name in row if not name.startswith("valid_"))
    terms = [name for name in names if name.endswith("_loss")]
    marked = [(event["step"], event["message"]) for event in events if event["kind"] in _MARKED_IN_CHARTS]
    for name in ["loss", *(terms if len(terms) > 1 else []), *(name for name in names if name.endswith("_accuracy"))]:
        term, _, measure = name.rpartition("_")
        yield charts.chart_of(f"{measure.capitalize()}{term and ': '}{term}", [name, f"valid_{name}"], rows, marked)
    for name in dict.fromkeys(name for row in rows for name in row if name.startswith("valid_loss/")):
        yield charts.chart_of(f"Loss on {name.partition('/')[2]}", [name], rows, marked)
    for name, title in _SINGLE_CHARTS.items():
        yield charts.chart_of(title, [name], rows, marked)


def _examples(manifest: Manifest, run: RunFolder) -> dict[str, Any]:
    try:
        view, examples = ExampleView(manifest, run), list(islice(stored_examples(manifest, run, TRAIN, 0), _EXAMPLES))
    except DamagedError as error:
        say(f"{error} The report has no examples.")
        return {}
    shown = [(view.heading(example, {}), view.pieces(example)) for example in examples]
    return {"legend": view.legend, "examples": shown, "most_pieces": _MOST_PIECES}
