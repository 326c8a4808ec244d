"""A trained model with its tokenizer, from a run folder or an export."""

from dataclasses import dataclass
from pathlib import Path

import tokenizers
from safetensors.torch import load_file
from tokenizers import AddedToken, processors

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.run_folder import open_run
from pipeline.storage import Marker, StoredFile
from pipeline.tokenizer.base import Specials, Tokenizer
from pipeline.tokenizer.folder import cached_tokenizer
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from training.checkpoint import Checkpoint, latest_checkpoint, step_folder
from training.export.architectures import architecture_of
from training.models import build_model
from training.models.masked_lm import MaskedLM

EXPORT_MARKER = "maskwright.json"
EXPORT_WEIGHTS = "model.safetensors"


class ExportMarker(Marker):
    config: Config  # without paths
    step: int
    data: str  # the manifest's fingerprint
    specials: Specials
    files: list[StoredFile]


@dataclass(frozen=True)
class Trained:
    config: Config
    step: int
    model: MaskedLM
    tokenizer: Tokenizer
    data: str = ""  # the manifest's fingerprint

    def prompt_tokenizer(self) -> tokenizers.Tokenizer:
        """The form for prompts: it reads `[MASK]` as the mask, and adds `[CLS]` and `[SEP]`."""
        tokenizer = self.tokenizer.to_huggingface()
        names = self.special_names()
        tokenizer.add_special_tokens(
            [AddedToken(name, lstrip=role == "mask", normalized=False, special=True) for role, name in names.items()]
        )
        cls, sep = names["cls"], names["sep"]
        second = int(self.config.model.segments > 1)
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[cls, "$A", sep],
            pair=[cls, "$A", sep, f"$B:{second}", f"{sep}:{second}"],
            special_tokens=[(cls, self.tokenizer.specials.cls), (sep, self.tokenizer.specials.sep)],
        )
        return tokenizer

    def special_names(self) -> dict[str, str]:
        specials = vars(self.tokenizer.specials).items()
        return {role: self.tokenizer.piece(token) for role, token in specials if token is not None}


def load_trained(location: str, step: int | None = None) -> Trained:
    path = Path(location)
    if (path / EXPORT_MARKER).is_file():
        trained = _from_export(path)
        if step not in (None, trained.step):
            raise InputError(f"{path} is an export of step {trained.step}. For another step, give the run folder.")
        return trained
    if not (path / "config.yaml").is_file():
        raise InputError(f"{location} is neither a run folder nor a Maskwright export. Give the `output` of a run.")
    _, run = open_run(path)
    if step is not None and not step_folder(run, step).is_dir():
        raise InputError(f"{run.checkpoints} has no checkpoint of step {step}. Choose one that it lists.")
    checkpoint = latest_checkpoint(run) if step is None else Checkpoint.open(step_folder(run, step))
    if checkpoint is None:
        raise InputError(f"{location} has no checkpoint yet. Train it with `maskwright train {run.config}`.")
    tokenizer = cached_tokenizer(run.tokenizer, checkpoint.marker.tokenizer)
    model = build_model(checkpoint.marker.config, tokenizer.vocab_size)
    checkpoint.load_weights(model)
    return Trained(
        checkpoint.marker.config, checkpoint.marker.progress.step, model.eval(), tokenizer, checkpoint.marker.data
    )


def _from_export(folder: Path) -> Trained:
    marker = ExportMarker.load(folder / EXPORT_MARKER)
    files = {file.path: file for file in marker.files}
    tokenizer = HuggingFaceTokenizer(
        files[HuggingFaceTokenizer.FILE_NAME].checked(folder).read_bytes(), marker.specials
    )
    architecture, weights = architecture_of(marker.config), load_file(files[EXPORT_WEIGHTS].checked(folder))
    model = build_model(marker.config, tokenizer.vocab_size)
    if not architecture.modules["pair_head.0"]:
        model.pair_head = None
    model.load_state_dict({name: architecture.restore(name, weights) for name in model.state_dict()})
    return Trained(marker.config, marker.step, model.eval(), tokenizer, marker.data)
