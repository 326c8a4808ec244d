"""`metrics.jsonl`: one object for each logged step, once, however often the run resumed."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.storage import write_text


def read_metrics(path: Path) -> list[dict[str, Any]]:
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):  # A crash may have cut the last line short.
            rows.append(json.loads(line))
    return rows


def append_metrics(path: Path, row: dict[str, float]) -> None:
    with path.open("a") as file:
        # JSON has no infinity, so a skipped step's gradient norm is null.
        file.write(json.dumps({name: value if math.isfinite(value) else None for name, value in row.items()}) + "\n")


def rewind_metrics(path: Path, step: int) -> None:
    """Drops the rows after `step`, whose steps a resumed run takes again."""
    write_text(path, "".join(json.dumps(row) + "\n" for row in read_metrics(path) if row["step"] <= step))
