"""The paths in a run folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.io.cache import cache_folder
from pipeline.io.paths import is_remote, place
from pipeline.io.storage import digest
from pipeline.run.files import checkpoint_files

CONFIG_NAME = "config.yaml"
COMPARISON_MARKER = "comparison.json"


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files, on a disk or in object storage."""

    root: Path
    shards: Path
    log_root: Path  # Where the metrics and logs are written: `root`, or a local folder if that is in object storage.

    @classmethod
    def of(cls, config: Config) -> Self:
        """Returns the folder that a config's `output` and `data.dir` name."""
        if config.output is None:
            raise InputError("No run folder is given. Add output=runs/NAME.")
        root = place(config.output)
        log_root = cache_folder() / "runs" / digest(str(root)) if is_remote(root) else root
        return cls(root, place(config.data.dir) if config.data.dir else root / "data", log_root)

    def published(self) -> Self:
        """Returns the folder as it is seen from outside its job, with the metrics and logs under `root`."""
        return replace(self, log_root=self.root)

    def has_checkpoints(self) -> bool:
        """Returns whether the run has any checkpoint files, sound or not."""
        return bool(checkpoint_files(self.checkpoints))

    @property
    def config(self) -> Path:
        return self.root / CONFIG_NAME

    @property
    def tokenizer(self) -> Path:
        return self.root / "tokenizer"

    @property
    def initial(self) -> Path:
        """The run's own copy of `model.init_from`."""
        return self.root / "initial"

    @property
    def original(self) -> Path:
        """What the export takes over from the checkpoint that the model came from."""
        return self.initial / "original"

    @property
    def manifest(self) -> Path:
        return self.root / "data" / "manifest.json"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.log_root / "metrics.jsonl"

    @property
    def logs(self) -> Path:
        return self.log_root / "logs"

    @property
    def journal(self) -> Path:
        return self.logs / "journal.jsonl"

    @property
    def progress(self) -> Path:
        return self.logs / "progress.json"

    @property
    def job_log(self) -> Path:
        return self.logs / "job.log"

    @property
    def scores(self) -> Path:
        return self.root / "scores.json"

    @property
    def evals(self) -> Path:
        """The run's own copy of the records of the tasks under `evals`."""
        return self.root / "evals.json"

    @property
    def eval_corpora(self) -> Path:
        """The run's own copy of the documents that the retrieval tasks under `evals` search."""
        return self.root / "eval-corpora"

    @property
    def export(self) -> Path:
        return self.root / "export"

    @property
    def scratch(self) -> Path:
        return self.root / ".scratch"


def is_run_folder(root: str | Path) -> bool:
    return (place(root) / CONFIG_NAME).is_file()
