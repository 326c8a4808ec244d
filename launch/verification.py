"""`maskwright verify`: every stored file of a run, read back and checked."""

from typing import Any

from pipeline.run_folder import open_run
from pipeline.shards.audit import audit
from pipeline.shards.manifest import Manifest
from training.checkpoints.folder import Checkpoint, saved_folders


def verify_run(root: str) -> dict[str, Any]:
    _, run = open_run(root)
    manifest = Manifest.of(run)
    report = audit(manifest, run.shards, manifest.load_tokenizer(run).vocab_size)
    steps = [Checkpoint.open(folder).step for folder in saved_folders(run)]
    return report | {"checkpoints": steps}
