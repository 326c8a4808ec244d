"""Starting a run from another run's checkpoint, with other settings."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launch.cluster.ranks import serves_rank_zero
from launch.display import say
from launch.stages.fork_reading import fork_bookmark, reads_alike
from pipeline.audit.overlap import newly_held_out
from pipeline.config.changes import data_identity, refuse_fork_changes
from pipeline.config.load import load_config, open_run
from pipeline.config.phases import keys_of
from pipeline.config.schema import Config
from pipeline.config.source import WEIGHTS_KEY
from pipeline.config.tree import flatten
from pipeline.errors import DamagedError, InputError
from pipeline.hub.original import load_original, save_original
from pipeline.io.ownership import remove_marked
from pipeline.io.paths import is_remote, place, remove
from pipeline.io.storage import staged
from pipeline.run.folder import RunFolder
from pipeline.run.growing_files import upload_growing
from pipeline.run.metrics import rewind_metrics
from pipeline.shards.manifest import Manifest
from pipeline.tokenizer.folder import cached_tokenizer, save_tokenizer
from training.checkpoints.folder import MARKER_NAME, Checkpoint, chosen_checkpoint, saved_folders, step_folder, step_of
from training.data.position import Bookmark
from training.phase import aimed_as_fork, phases_of
from training.progress import Health
from training.stability.rollbacks import Rollbacks


def fork_config(root: str, step: int | None, overrides: Sequence[str]) -> Config:
    """Returns the config of a run that starts from a checkpoint of the run `root`, with `overrides` applied."""
    _, run = open_run(root)
    given = {override.partition("=")[0] for override in overrides}
    if "output" not in given:
        raise InputError("A fork needs a folder of its own. Add output=runs/NAME.")
    defaults = [f"data.dir={run.shards}", "wandb.name=null"]
    config = load_config(str(run.config), [*defaults, *overrides])
    if RunFolder.of(config).root.resolve() == run.root.resolve():
        raise InputError(f"output={config.output} is the run being forked. Choose a new folder.")
    if serves_rank_zero():  # It needs only the folder, and choosing a checkpoint reads all of that.
        return config
    if origin := _earlier_origin(RunFolder.of(config), run, step):
        reached = open_run(RunFolder.of(config).root)[0]
    else:
        checkpoint = chosen_checkpoint(run, step)
        origin, reached = str(checkpoint.folder), checkpoint.marker.config.as_trained(checkpoint.marker.progress.phase)
    if "phases" in given and (rotary := _rotary_settings(reached, config, given)):
        config = load_config(str(run.config), [*defaults, *rotary, *overrides])
    config = config.model_copy(update={"fork_from": origin})
    if config.model.has_context_limit and not config.model.max_positions and config.context < reached.context:
        return config.updated("model", max_positions=reached.context)
    return config


def _rotary_settings(reached: Config, fork: Config, given: set[str]) -> list[str]:
    """The overrides by which a fork with phases of its own keeps what its parent's phases have adapted the model to."""
    in_every_phase = {key for key in keys_of(fork.phases) if all(key in phase for phase in fork.phases)}
    stated = {".".join(key.split(".")[:2]) for key in given | in_every_phase}
    old, new = (flatten(config.model.model_dump(), "model.") for config in (reached, fork))
    keys = (f"model.{key}" for key in reached.model.EXTENDS_CONTEXT if f"model.{key.partition('.')[0]}" not in stated)
    return [f"{key}={'null' if old[key] is None else old[key]}" for key in keys if old[key] != new.get(key)]


def _earlier_origin(fork: RunFolder, parent: RunFolder, step: int | None) -> str | None:
    """The same command continues a fork, though its parent has since gone on and removed that checkpoint."""
    origin = open_run(fork.root)[0].fork_from if fork.config.is_file() and saved_folders(fork) else None
    if origin and origin.rpartition("/")[0] == str(parent.checkpoints) and step in (None, step_of(place(origin))):
        return origin
    return None


def with_moved_origin(trained: Config, now: Config) -> Config:
    """Returns a checkpoint's config with the parent's path from the run's own config, as the two may have moved."""
    origin = trained.fork_from and open_run(RunFolder.of(now).root)[0].fork_from
    if origin and os.path.basename(origin) == os.path.basename(trained.fork_from or ""):
        return trained.model_copy(update={"fork_from": origin})
    return trained


class Origin:
    """The checkpoint that a fork starts from. It is needed only until the fork has its own copy."""

    def __init__(self, config: Config) -> None:
        folder = place(config.fork_from or "")
        if not (folder / MARKER_NAME).is_file():
            raise InputError(f"fork_from={folder} is not a checkpoint. Give a RUN/checkpoints/step-… folder.")
        self._checkpoint, (_, self._parent) = Checkpoint.open(folder), open_run(folder.parents[1])
        marker = self._checkpoint.marker
        self._tokenizer = cached_tokenizer(self._parent.tokenizer, marker.tokenizer)
        refuse_fork_changes(marker.config, config)
        self._check_steps(config)
        self._check_tokens(config)
        self._check_shapes(config)
        splits_same_corpus = config.corpus and config.corpus == marker.config.corpus and not config.data.valid
        if splits_same_corpus and config.data.valid_fraction > marker.config.data.valid_fraction:
            raise self._leak("A larger data.valid_fraction holds out documents")
        same_shards = RunFolder.of(config).shards == self._parent.shards and self._parent.manifest.is_file()
        self.shares_data = same_shards and _unmixed(config) == _unmixed(marker.config)

    def lend_data(self, config: Config) -> Manifest | None:
        """Gives the fork its parent's tokenizer and original, and returns its manifest if they share their shards."""
        run = RunFolder.of(config)
        remove_marked(run.tokenizer)  # Nothing is pinned to it yet.
        save_tokenizer(self._tokenizer, run.tokenizer)
        save_original(load_original(self._parent.original), run.original)
        if not self.shares_data:
            return None
        manifest = Manifest.of(self._parent)
        manifest.config = manifest.config.model_copy(update={"corpus": config.corpus, "phases": config.phases})
        manifest.check_weights()
        manifest.save(run.manifest)
        return manifest

    def check_validation(self, config: Config, manifest: Manifest) -> None:
        """Refuses validation documents that the parent trained on. A task's records have no hashes to go by."""
        if config.tasks or manifest.fingerprint == self._checkpoint.marker.data:
            return
        run, parent = RunFolder.of(config), self._parent
        try:
            leaks = newly_held_out(manifest, run.shards, Manifest.load(parent.manifest), parent.shards)
        except DamagedError:
            say(f"The data of {parent.root} is gone, so the fork may validate on text that it trained on.")
            return
        if leaks:
            remove(run.manifest)  # So that the same output takes other settings.
            raise self._leak(f"The fork would validate on {leaks:,} documents")

    def _leak(self, documents: str) -> InputError:
        return InputError(
            f"{documents} that {self._parent.root} has among its training data, so valid_loss would be too low. "
            "Keep the parent's data.valid and data.valid_fraction, or give data.valid=PATH with other text."
        )

    def copy_to(self, config: Config, manifest: Manifest) -> None:
        """Copies the checkpoint into the fork's folder, with the metrics and rollbacks that led to it."""
        self._check_steps(config)
        run, marker = RunFolder.of(config), self._checkpoint.marker
        progress, rollbacks = marker.progress.model_copy(deep=True), Rollbacks()
        progress.phase = min(progress.phase, len(config.phase_shares) - 1)
        progress.health.trusted_step = progress.step
        progress.best_step = progress.best_score = None  # The parent's best is not among the fork's checkpoints.
        progress.stale_validations, progress.has_stopped_early = 0, False
        progress = aimed_as_fork(progress, marker.config, config, manifest, manifest.fingerprint == marker.data)
        phases = phases_of(config, progress.horizons)
        if reads_alike(marker, phases, manifest):
            rollbacks.done = [one for one in Rollbacks.of(self._parent).done if one.last_kept_step < progress.step]
        else:
            progress.health, progress.rows_go_on = Health(trusted_step=progress.step), False
            if config.tasks:
                progress.bookmarks = [Bookmark()]
            else:
                bookmark, progress.set_aside = fork_bookmark(marker, self._parent, config, phases, manifest)
                progress.bookmarks = [bookmark]
        progress.rollbacks = len(rollbacks.done)
        rollbacks.save(Rollbacks.path(run))
        rewind_metrics(run.metrics, progress.step, source=self._parent.published().metrics)
        if is_remote(run.root):
            upload_growing(run.metrics, run.published().metrics)
        with staged(step_folder(run, progress.step)) as folder:
            folder.mkdir()
            for file in marker.files:
                _link_or_copy(self._checkpoint.local_path(file), folder / file.path)
            own = {"config": config, "data": manifest.fingerprint, "progress": progress, "valid_loss": None}
            own["data_format"] = manifest.data_format
            marker.model_copy(update=own).save(folder / MARKER_NAME)

    def _check_steps(self, config: Config) -> None:
        if config.train.steps and config.train.steps <= self._checkpoint.step:
            raise InputError(
                f"The fork starts after step {self._checkpoint.step:,}, and would end at {config.train.steps:,}. "
                "Raise train.steps, which counts from the parent's start, or choose an earlier --step."
            )

    def _check_tokens(self, config: Config) -> None:
        progress, budget = self._checkpoint.marker.progress, config.train.tokens
        if budget and (budget <= progress.tokens or progress.last_step(config.train) == progress.step):
            raise InputError(
                f"The fork starts after {progress.tokens:,} tokens, which use up train.tokens={budget:,}. "
                "Raise that, as it counts from the parent's start, or choose an earlier --step."
            )

    def _check_shapes(self, config: Config) -> None:
        import torch

        from training.models.build import build_model

        def shapes(of: Config) -> dict[str, torch.Size]:
            with torch.device("meta"):
                model = build_model(of.in_phases[0], self._tokenizer.vocab_size)
            return {name: weight.shape for name, weight in model.state_dict().items()}

        old, new = shapes(self._checkpoint.marker.config), shapes(config)
        if different := sorted(name for name in old | new if old.get(name) != new.get(name)):
            raise InputError(
                f"These settings need other weights than {config.fork_from} has, such as {different[0]}. "
                "A fork keeps the model's heads and its learned positions."
            )


def _unmixed(config: Config) -> dict[str, Any]:
    """Weights and names change no shard."""
    corpus = [source.model_copy(update={"weight": None, "name": None}) for source in config.corpus]
    phases = [{key: value for key, value in phase.items() if key != WEIGHTS_KEY} for phase in config.phases]
    return data_identity(config.model_copy(update={"corpus": corpus, "phases": phases}))


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
