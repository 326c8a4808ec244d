"""The order of stages. Everything that can be checked is checked before the first one starts."""

from collections.abc import Collection
from pathlib import Path

from launch.claim import claim
from launch.data_stage import match_pinned_data, provide_data
from pipeline.config.render import as_yaml
from pipeline.config.schema import Config
from pipeline.run_folder import RunFolder
from pipeline.shards.manifest import Manifest
from pipeline.storage import write_text
from preprocess.groups import Corpus
from preprocess.units import check_units


def run_stages(config: Config, stages: Collection[str]) -> Path:
    """Runs the named stages (`preprocess`, `train`, `export`) that are not done. Returns the result's folder."""
    run = RunFolder.of(config)
    if "preprocess" not in stages:
        Manifest.of(run)  # Refuses a run without data before its folder is made.
    elif not (run.manifest.is_file() or run.checkpoints.is_dir()):
        Corpus.of(config).probe()
        check_units(config)
    with claim(run):
        manifest = Manifest.of(run) if run.manifest.is_file() else None
        if manifest:
            config = match_pinned_data(config, manifest.config, manifest.inputs)
        plan = None
        if "train" in stages or run.checkpoints.is_dir():
            from launch import training_stage  # Imports torch, which preprocessing alone can do without.

            plan = training_stage.TrainingPlan.of(config)
            if manifest:
                plan.settle(config, manifest)
            elif plan.checkpoint:  # The data was removed, and is made again as it was.
                config = match_pinned_data(config, plan.checkpoint.marker.config, inputs=None)
        exporting = "export" in stages and training_stage.can_export(config)

        write_text(run.config, as_yaml(config))
        manifest = provide_data(config, manifest)
        config = config.updated("data", passes=manifest.config.data.passes)
        config = plan.settle(config, manifest) if plan else config
        write_text(run.config, as_yaml(config))
        if plan and "train" in stages:
            plan.carry_out(config)
        if exporting:
            training_stage.provide_export(run)
    return run.export if exporting else run.root
