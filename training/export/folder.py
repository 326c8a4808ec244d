"""Writing a trained model as a folder that `from_pretrained` loads."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline.config.changes import training_identity
from pipeline.config.launch import LaunchConfig
from pipeline.config.path_keys import path_keys
from pipeline.config.runner import PreprocessConfig
from pipeline.config.schema import Config
from pipeline.config.train import WandbConfig
from pipeline.errors import InputError
from pipeline.hub.given_model import EXPORT_MARKER
from pipeline.io.ownership import remove_listed
from pipeline.io.paths import children, is_taken
from pipeline.io.storage import StoredFile, refuse_unless_listed, staged, temporary_for
from pipeline.run import events
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from training.checkpoints.lazy_tensors import write_safetensors
from training.export.architectures import architecture_of
from training.export.card import model_card
from training.export.contents import contents_of
from training.export.task_classes import class_of
from training.export.weight_files import weight_writers
from training.inference.load_model import EXPORT_HEADS, ExportMarker, Trained


def export_model(trained: Trained, folder: Path) -> None:
    """Writes a model as a transformers class. In `folder` it replaces only the same run's earlier export."""
    config = trained.config.as_trained(trained.phase)
    title, layout = class_of(config, trained.tokenizer, architecture_of(config, trained.original, trained.tokenizer))
    weights = {name: weight for name, weight in trained.weights().items() if name not in trained.missing}
    contents = contents_of(trained, layout, weights)
    trained.report_left_out_modules()
    writers = weight_writers(contents.tensors, contents.dtypes, config.export.shard_size)
    if heads := {name: weight for name, weight in weights.items() if not layout.names_for(name)}:
        writers[EXPORT_HEADS] = lambda path: write_safetensors(heads, path, {"format": "pt"})
    # A task's class has no use for the heads of pretraining, which is no news.
    if news := {name.partition(".")[0] for name in heads if not config.tasks or name.startswith("heads.")}:
        names = "place for such a task's head" if config.tasks else ", ".join(sorted(news)).replace("_", " ")
        events.notice(f"transformers' {title} has no {names}. Ours is in {EXPORT_HEADS}, which it ignores.")
    files = dict(contents.files)
    is_ours = not contents.adopted_rows
    if is_ours and not layout.architecture.keeps_tokenizer(json.loads(files[HuggingFaceTokenizer.FILE_NAME])):
        events.notice(
            f"Warning: for a {layout.architecture.NAME} model, transformers 5's AutoTokenizer splits words by that "
            "family's rules, and so gives other ids than this model knows. Load the export's tokenizer with "
            "PreTrainedTokenizerFast.from_pretrained."
        )
    if config.tasks:
        card = model_card(trained, without_paths(trained.config), contents.settings["architectures"][0])
        files["README.md"] = card.encode()

    def write(name: str, path: Path) -> None:
        if name in writers:
            writers[name](path)
        else:
            path.write_bytes(files[name])

    known = {"settings": contents.settings, "adopted_rows": contents.adopted_rows}
    write_export(trained, folder, [*files, *writers], write, **known)


def write_export(
    trained: Trained, folder: Path, names: list[str], write: Callable[[str, Path], None], **known: Any
) -> None:
    """Writes an export's files, and then its marker, which also gets the fields in `known`.

    `write` puts the file of a name at a local path.
    """
    earlier = marker_of_same_run(folder, trained)
    # An export that was cut short has left files without their marker, which `staged` knows by their bytes.
    own = {name.partition("/")[0] for name in names}
    others = [path for path in children(folder) if path.name not in own and not temporary_for(path.name)]
    if not earlier and (others or folder.is_file() or is_taken(folder / EXPORT_MARKER)):
        raise InputError(f"{folder} exists and is not an export of this run. Choose another place, or move it away.")
    replaced = [*earlier.files, StoredFile.describe(folder / EXPORT_MARKER, EXPORT_MARKER)] if earlier else []
    with staged(folder, replaced) as target:
        target.mkdir()
        for name in names:
            (target / name).parent.mkdir(exist_ok=True)
            write(name, target / name)
        files = [StoredFile.describe(target / name, name) for name in names]
        # transformers would take an earlier model.safetensors before the index of the new shards.
        if outdated := [file for file in replaced if file.path not in (*names, EXPORT_MARKER)]:
            for file in files:
                refuse_unless_listed(folder, file.path, [*replaced, file])
            remove_listed(folder, outdated)
        ExportMarker(
            config=without_paths(trained.config),
            step=trained.step,
            phase=trained.phase,
            data=trained.data,
            specials=trained.tokenizer.specials,
            files=files,
            task_files=trained.task_files,
            scores=trained.scores,
            missing=sorted(trained.missing),
            forked_from=trained.forked_from,
            **known,
        ).save(target / EXPORT_MARKER)


def holds_export(folder: Path, trained: Trained) -> bool:
    """Returns whether `folder` has this step whole, in the form that is asked for.

    Its card and settings are the user's to edit.
    """
    marker = marker_of_same_run(folder, trained)
    if not marker or marker.step != trained.step or marker.config.export != trained.config.export:
        return False
    return all(
        file.is_present(folder) if file.path.endswith(".safetensors") else (folder / file.path).is_file()
        for file in marker.files
    )


def marker_of_same_run(folder: Path, trained: Trained) -> ExportMarker | None:
    """Returns the marker of the export in `folder`, if that is of the same run as `trained`."""
    if not (folder / EXPORT_MARKER).is_file():
        return None
    marker = ExportMarker.load(folder / EXPORT_MARKER)
    if marker.forked_from is None:  # It does not say. Up to the step of the fork, a model is the parent's.
        has_same_origin = f"step-{marker.step:08d}" > (trained.forked_from or "")
    else:
        has_same_origin = marker.forked_from == trained.forked_from
    theirs, ours = ((training_identity(one), one.seed) for one in (marker.config, without_paths(trained.config)))
    return marker if has_same_origin and marker.data == trained.data and theirs == ours else None


def without_paths(config: Config) -> Config:
    """Returns the config that an export records. Exports get shared, so it does not say where any file lay."""
    repairs = config.curate.repairs_like(config.corpus)
    config = config.model_copy(
        update={
            "corpus": [],
            "evals": [],
            "output": None,
            "fork_from": None,
            "preprocess": PreprocessConfig(),
            "launch": LaunchConfig(),
            "wandb": WandbConfig(),
        }
    ).updated("data", dir=None, valid=[])
    config = config.updated("curate", exclude=[], exclude_words=None, repair_unicode=repairs)
    files = (
        {key: list(map(os.path.basename, getattr(task, key))) for key in ("train_file", "valid_file")}
        for task in config.tasks
    )
    tasks = zip(config.tasks, files, config.task_names, strict=True)
    config = config.model_copy(
        update={"tasks": [task.model_copy(update=own | {"name": name}) for task, own, name in tasks]}
    )
    if (origin := config.model.init_from) and (origin.startswith("/") or "://" in origin):  # A hub name is no secret.
        config = config.updated("model", init_from=os.path.basename(origin))
    for section, _, key in (name.partition(".") for name in ("tokenizer.pretrained", *path_keys())):
        if isinstance(path := getattr(getattr(config, section), key, None), str):
            config = config.updated(section, **{key: os.path.basename(path.rstrip("/")) or "given"})
    return config
