"""A trained model with its tokenizer, from a run folder or an export."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import tokenizers
import torch
from safetensors.torch import load_file

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.places import place
from pipeline.run_folder import open_run
from pipeline.storage import Marker, StoredFile
from pipeline.tokenizer.base import Specials, Tokenizer
from pipeline.tokenizer.folder import cached_tokenizer
from pipeline.tokenizer.framing import framing_tokenizer, special_names
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from training.checkpoints.folder import chosen_checkpoint
from training.export.architectures import architecture_of
from training.models import build_model
from training.models.language_model import LanguageModel

EXPORT_MARKER = "maskwright.json"
EXPORT_WEIGHTS = "model.safetensors"
EXPORT_HEADS = "heads.safetensors"  # What the transformers class has no place for.


class ExportMarker(Marker):
    config: Config  # without paths
    step: int
    phase: int = 0
    data: str  # the manifest's fingerprint
    specials: Specials
    files: list[StoredFile]


@dataclass(frozen=True)
class Trained:
    config: Config
    step: int
    model: LanguageModel
    tokenizer: Tokenizer
    data: str = ""  # the manifest's fingerprint
    phase: int = 0  # of its last step

    def on_best_device(self) -> Self:
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        return self

    def read_prompt(self, text: str) -> tokenizers.Encoding:
        if text.encode(errors="replace").decode() != text:
            raise InputError(f"{text!a} is not valid UTF-8. Check the terminal's encoding.")
        return self._prompt_reader.encode(text.replace("[MASK]", special_names(self.tokenizer)["mask"]))

    @cached_property
    def _prompt_reader(self) -> tokenizers.Tokenizer:
        return framing_tokenizer(self.config, self.tokenizer)


def load_trained(location: str, step: int | None = None) -> Trained:
    path = place(location)
    if (path / EXPORT_MARKER).is_file():
        trained = _from_export(path)
        if step not in (None, trained.step):
            raise InputError(f"{path} is an export of step {trained.step}. For another step, give the run folder.")
        return trained
    if not (path / "config.yaml").is_file():
        raise InputError(f"{location} is neither a run folder nor a Maskwright export. Give the `output` of a run.")
    _, run = open_run(path)
    checkpoint = chosen_checkpoint(run, step)
    marker = checkpoint.marker
    tokenizer = cached_tokenizer(run.tokenizer, marker.tokenizer)
    model = build_model(marker.config.in_phases[marker.progress.phase], tokenizer.vocab_size)
    checkpoint.load_weights(model)
    return Trained(marker.config, marker.progress.step, model.eval(), tokenizer, marker.data, marker.progress.phase)


def _from_export(folder: Path) -> Trained:
    marker = ExportMarker.load(folder / EXPORT_MARKER)
    files = {file.path: file for file in marker.files}
    tokenizer = HuggingFaceTokenizer(
        files[HuggingFaceTokenizer.FILE_NAME].checked(folder).read_bytes(), marker.specials
    )
    architecture, weights = architecture_of(marker.config), load_file(files[EXPORT_WEIGHTS].checked(folder))
    model = build_model(marker.config.in_phases[marker.phase], tokenizer.vocab_size)
    settings = architecture.settings(marker.config, tokenizer)
    state = model.state_dict() | (load_file(files[EXPORT_HEADS].checked(folder)) if EXPORT_HEADS in files else {})
    restored = {name: architecture.restore(name, weights, settings) for name in state if architecture.names_for(name)}
    model.load_state_dict(state | restored)
    return Trained(marker.config, marker.step, model.eval(), tokenizer, marker.data, marker.phase)
