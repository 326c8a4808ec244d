"""The export of tables of vectors: word2vec's text format, and beside it all that loads them as a MODEL."""

import re
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import quote

import numpy as np
from safetensors.torch import save

from pipeline.errors import InputError
from pipeline.given_model import EXPORT_MARKER
from pipeline.places import files_under, is_remote
from pipeline.storage import StoredFile, staged
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from training.export.folder import marker_of_same_run, without_paths
from training.models.word_tables import TableModel
from training.trained import EXPORT_WEIGHTS, ExportMarker, Trained

_WOULD_DIVIDE = re.compile(r"[\s\x00-\x1f\ufeff]")


def export_vectors(trained: Trained, folder: Path) -> None:
    """Replaces the files of the same run's earlier export in `folder`, and nothing else."""
    assert isinstance(trained.model, TableModel)
    tables = trained.model.named_vectors(trained.tokenizer)
    names = [*tables, EXPORT_WEIGHTS, HuggingFaceTokenizer.FILE_NAME]
    # In object storage, the files of an export that was cut short are there without their marker.
    is_new = not folder.is_file() and files_under(folder).keys() <= set(names if is_remote(folder) else ())
    if not (is_new or marker_of_same_run(folder, trained)):
        raise InputError(f"{folder} exists and is not an export of this run. Choose another place, or remove it.")
    with staged(folder) if is_new else nullcontext(folder) as target:
        files = []
        for name in names:
            with staged(target / name) as temporary:
                if name in tables:
                    write_vectors(temporary, *tables[name])
                elif name == EXPORT_WEIGHTS:
                    temporary.write_bytes(save(trained.flat_state()))
                else:
                    temporary.write_bytes(trained.tokenizer.to_huggingface().to_str().encode())
                files.append(StoredFile.describe(temporary, name))
        known = {"step": trained.step, "phase": trained.phase, "data": trained.data}
        config, specials = without_paths(trained.config), trained.tokenizer.specials
        ExportMarker.model_validate(known | {"config": config, "specials": specials, "files": files}).save(
            target / EXPORT_MARKER
        )


def write_vectors(path: Path, names: list[str], vectors: np.ndarray) -> None:
    """Spaces and control characters in a name are written as in a URL."""
    numbers = " %.6g" * vectors.shape[1] + "\n"
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(f"{len(names)} {vectors.shape[1]}\n")
        for name, row in zip(names, vectors, strict=True):
            file.write(_WOULD_DIVIDE.sub(lambda found: quote(found[0]), name) + numbers % tuple(row.tolist()))
