"""A run's own copy of its word vectors, a row for each token."""

from typing import cast

import numpy as np

from pipeline.run_folder import RunFolder
from pipeline.shards.arrow_file import ArrowFile
from pipeline.storage import Marker

_MARKER = "word-vectors.json"


class _Stored(Marker):
    file: ArrowFile


def save_vectors(vectors: np.ndarray, run: RunFolder) -> None:
    file = ArrowFile.write(run.manifest.parent, "word-vectors.arrow", [{"vector": vectors}])
    _Stored(file=file).save(run.manifest.with_name(_MARKER))


def load_vectors(run: RunFolder) -> np.ndarray:
    (columns,) = _Stored.load(run.manifest.with_name(_MARKER)).file.read(run.manifest.parent)
    return cast(np.ndarray, columns["vector"])
