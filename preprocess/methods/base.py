"""The hooks through which a method adds its own work to preprocessing."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from pipeline.config.schema import Config
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.manifest import Manifest
from preprocess.curation.held_out import SplitShard
from preprocess.job import Job, Stage


class SideFiles(NamedTuple):
    """The files that a method keeps beside one store shard, and from which its examples are made."""

    links: ArrowFile | None = None
    counts: tuple[Path, ...] = ()  # the markers of its files of counts


class Preprocessing:
    """A method's own checks and Beam stages. This one adds nothing to those that all methods share."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def check_inputs(self) -> None:
        """Refuses a missing or malformed file of the method's, before any work."""

    def reconcile(self, pinned: Config, manifest: Manifest | None) -> tuple[Config, Config]:
        """Returns the config and the one that its data was made with, made to agree on files that have only moved."""
        return self.config, pinned

    def stages_before_reading(self) -> list[Stage]:
        """Returns the stages that need no text."""
        return []

    def stages_before_tokenising(self) -> list[Stage]:
        """Returns the stages that need the tokenizer, but no tokens."""
        return []

    def stages_before_examples(self) -> list[Stage]:
        """Returns the stages that need the token store, with its duplicates and held-out text marked."""
        return []

    def side_files(self, job: Job, shards: Sequence[SplitShard]) -> Sequence[SideFiles]:
        """Returns what those stages put beside each store shard."""
        return [SideFiles()] * len(shards)

    def report(self, job: Job) -> dict[str, Any]:
        """Tells the user what its stages found, and returns its own fields of the manifest."""
        return {}


def preprocessing_of(config: Config) -> Preprocessing:
    """Returns the preprocessing of a run's method."""
    return resolve_name(config.method.preprocessing)(config)
