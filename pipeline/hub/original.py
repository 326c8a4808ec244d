"""What a checkpoint had beside the model that we make of it, so that its export can give that back."""

import json
from pathlib import Path
from typing import Any

from pydantic import Field

from pipeline.config.schema import Config
from pipeline.hub.architecture import Architecture, architectures
from pipeline.hub.embedding_files import embedding_file_names
from pipeline.hub.model_files import ModelFiles, read_object
from pipeline.hub.transformers_config import CONFIG_FILE
from pipeline.io.ownership import remove_marked
from pipeline.io.storage import Marker, StoredFile, staged
from pipeline.tokenizer.base import Specials
from pipeline.tokenizer.chat import TEMPLATE_FILE

GENERATION_FILE = "generation_config.json"
TOKENIZER_SETTINGS_FILE = "tokenizer_config.json"
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", *_SENTENCEPIECE_FILES)
TOKENIZER_FILES = (*VOCABULARY_FILES, TOKENIZER_SETTINGS_FILE, "special_tokens_map.json", "added_tokens.json")
# Most licences must accompany a derived model. The model card stays behind, as its claims are about other weights.
_LICENCES = (*(f"{name}{suffix}" for name in ("LICENSE", "NOTICE") for suffix in ("", ".txt", ".md")), "USE_POLICY.md")
_NAMED_TEMPLATES = "additional_chat_templates"
_MARKER, _SPARE = "marker.json", "spare.safetensors"


class Original(Marker):
    """A checkpoint's files and spare tensors, and what we took it to be. An export changes only what differs since.

    The checkpoint is someone else's, or one of our own exports.
    """

    config: Config
    """Ours for it."""
    settings: dict[str, Any]
    """The config.json that we would write for that config."""
    tokenizer: str
    """The `fingerprint` of our tokenizer for it."""
    specials: Specials
    tokenizer_settings: dict[str, Any]
    """Its tokenizer_config.json, with what its older files and its class add."""
    adopted_rows: int | None
    """The length of its embedding table, unless its tokenizer is one that we wrote."""
    dtype: str
    """That of its embedding table."""
    dtypes: dict[str, str]
    """The dtype of each of its tensors, by the name that the tensor is stored under."""
    stored: list[StoredFile] = []  # noqa: RUF012  In a run folder, the files that hold the two fields below.
    files: dict[str, bytes] = Field(default_factory=dict, exclude=True, repr=False)
    spare: bytes = Field(b"", exclude=True, repr=False)
    """A safetensors file of its tensors that a run may not train, by their current names in transformers."""

    @property
    def architecture(self) -> Architecture:
        return architectures()[self.settings["model_type"]]

    def read(self, file: str) -> dict[str, Any]:
        """Returns the JSON object in one of its files, which is empty if it has no such file."""
        return json.loads(self.files.get(file, "{}"))

    @property
    def stop_tokens(self) -> list[int]:
        """The ids at which transformers ends a text."""
        stated = self.read(GENERATION_FILE if GENERATION_FILE in self.files else CONFIG_FILE).get("eos_token_id")
        return [token for token in (stated if isinstance(stated, list) else [stated]) if isinstance(token, int)]


def save_original(original: Original | None, folder: Path) -> None:
    """Stores an original in place of any that an earlier attempt has left, or with None only removes that."""
    remove_marked(folder)
    if original is None:
        return
    files = original.files | {_SPARE: original.spare}
    with staged(folder) as temporary:
        for name, content in files.items():
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary / name).write_bytes(content)
        stored = [StoredFile.describe(temporary / name, name) for name in files]
        original.model_copy(update={"stored": stored}).save(temporary / _MARKER)


def load_original(folder: Path) -> Original | None:
    """Returns the original in a folder, or None if the run has none."""
    if not (folder / _MARKER).is_file():
        return None
    original = Original.load(folder / _MARKER)
    original.files = {file.path: file.checked(folder).read_bytes() for file in original.stored}
    original.spare = original.files.pop(_SPARE)
    return original


def read_side_files(files: ModelFiles, config: Config) -> dict[str, bytes]:
    """Returns the files that go with a model into its export, by name. No code or other weights are among them."""
    for_embedding = embedding_file_names(files) if config.embedding.pooling else []
    names = (CONFIG_FILE, GENERATION_FILE, *TOKENIZER_FILES, TEMPLATE_FILE, *_LICENCES, *for_embedding)
    found = {name: path.read_bytes() for name in names if (path := files.fetch(name))}
    for name in found.keys() & {CONFIG_FILE, GENERATION_FILE, TOKENIZER_SETTINGS_FILE}:
        read_object(found[name], files.title(name))  # Damage shows now, and not after the training.
    if TEMPLATE_FILE in found:
        names = tuple(name for name in files.under(_NAMED_TEMPLATES) if name.endswith(".jinja"))
        found |= {name: path.read_bytes() for name in names if (path := files.fetch(name))}
    return found


def as_json(settings: dict[str, Any]) -> bytes:
    """Returns the content of a JSON file, laid out as transformers writes it."""
    return (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()


def rewritten(original: Original, file: str, settings: dict[str, Any]) -> bytes:
    """Returns the content of a JSON file with these settings, which is the original's own if it has the same."""
    return original.files[file] if file in original.files and settings == original.read(file) else as_json(settings)
