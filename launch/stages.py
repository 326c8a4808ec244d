"""The order of stages. Everything that can be checked is checked before the first one starts."""

import time
from collections.abc import Collection
from pathlib import Path

from launch.claim import claim
from launch.data_stage import match_pinned_data, provide_data
from launch.forking import Origin
from launch.job import working_on
from pipeline.config.render import as_yaml
from pipeline.config.schema import Config
from pipeline.run_folder import RunFolder
from pipeline.shards.manifest import Manifest
from pipeline.storage import write_text
from preprocess.curation.curator import Curator
from preprocess.groups import Corpus
from preprocess.runners import check_runner
from preprocess.units import check_units
from training.checkpoints.folder import saved_folders


def run_stages(config: Config, stages: Collection[str]) -> Path:
    """Runs the named stages (`preprocess`, `train`, `export`) that are not done. Returns the result's folder."""
    run, limit = RunFolder.of(config), config.train.time_limit
    deadline = limit and time.time() + limit
    origin = Origin(config) if config.fork_from and not saved_folders(run) else None
    if "preprocess" not in stages:
        Manifest.of(run)  # Refuses a run without data before its folder is made.
    elif not (run.manifest.is_file() or run.checkpoints.is_dir() or (origin and origin.shares_data)):
        check_runner(config)
        Corpus.of(config).probe()
        Curator(config.curate).check()
        check_units(config)
    with claim(run), working_on(run, deadline) as job:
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
        if origin and not manifest:
            manifest = origin.lend_data(config)
        manifest = provide_data(config, manifest, job)
        config = config.updated("data", passes=manifest.config.data.passes)
        config = plan.settle(config, manifest) if plan else config
        write_text(run.config, as_yaml(config))
        if plan and "train" in stages:
            if origin:
                origin.copy_to(config, manifest)
                plan = training_stage.TrainingPlan.of(config)
            plan.carry_out(config, job, deadline)
        if exporting:
            training_stage.provide_export(run, job)
    return run.export if exporting else run.root
