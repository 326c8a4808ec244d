"""The `preprocess` section: where Beam runs."""

from typing import Literal

from pipeline.config.section import Auto, Count, Section


class PreprocessConfig(Section):
    runner: Literal["local"] = "local"
    """Where Beam runs."""
    workers: Count | Auto = "auto"
    """Worker processes; `auto` is one per core."""
