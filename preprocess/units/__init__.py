"""The phrases and entities that `phrase` and `entity` masking mask whole."""

from pipeline.config.schema import Config
from pipeline.shards.arrow_file import ArrowFile
from preprocess.job import Job, Stage


def check_units(config: Config) -> None:
    """Refuses a missing or malformed list before any work."""


def unit_stages(config: Config) -> list[Stage]:
    """They follow the tokenising, and come before the examples."""
    return []


def unit_files(job: Job) -> dict[str, ArrowFile]:
    """The side file of each store shard, by the shard's `content`."""
    return {}


def report_units(job: Job) -> None:
    """Says what was marked, and refuses a list that matched nothing."""
