"""The phases of a run: which steps each takes, and at what learning rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest import Manifest
from training.data.step_tokens import tokens_per_step
from training.optim.horizon import Horizon
from training.optim.schedule import learning_rate, steps_before_decay, warmup_steps
from training.progress import Progress


@dataclass(frozen=True)
class Phase:
    """A range of a run's steps with its own settings, such as a longer sequence length."""

    index: int
    config: Config  # the settings in force
    steps: range  # counted from 0
    shares: Sequence[float] = (1.0,)  # of all the run's phases

    @property
    def is_one_of_several(self) -> bool:
        return len(self.shares) > 1


def in_steps(config: Config, manifest: Manifest) -> Config:
    """Returns the config with `train.epochs` and `train.eval_every=epoch` turned into numbers of steps."""
    if not (config.train.epochs or config.train.eval_every == "epoch"):
        return config
    if config.tasks:  # No batch holds two tasks.
        sizes = (task.examples for task in manifest.by_source(TRAIN).values())
        per_epoch: float = sum(-(-size // config.train.batch_size) for size in sizes)
    else:
        shares = config.phase_shares
        if config.train.tokens:
            steps = [share / size for share, size in zip(shares, tokens_per_step(config, manifest), strict=True)]
            shares = [own / sum(steps) for own in steps]
        per_epoch = 1 / sum(
            share * phase.train.batch_size / manifest.totals(Dataset("train", index))["examples"]
            for index, (share, phase) in enumerate(zip(shares, config.in_phases, strict=True))
        )
    if config.train.eval_every == "epoch":
        config = config.updated("train", eval_every=math.ceil(per_epoch))
    if config.train.epochs:
        config = config.updated("train", steps=math.ceil(round(config.train.epochs * per_epoch, 6)), epochs=None)
    return config


def aimed(progress: Progress, config: Config, manifest: Manifest) -> Progress:
    """Returns a copy of `progress` whose last horizon is the config's length, be that in steps, epochs or tokens.

    A token budget is turned into steps once, and again only when it changes.
    """
    train = in_steps(config, manifest).train
    if not train.tokens:
        return progress.aimed_at(train.steps)
    if progress.last_step(train):
        return progress.model_copy(deep=True)
    return _aimed_at_budget(progress, config, manifest, _phases_over(progress, config))


def aimed_as_fork(
    progress: Progress, parent: Config, fork: Config, manifest: Manifest, has_same_data: bool
) -> Progress:
    """Returns a parent's progress, aimed at its fork's length.

    A fork that keeps its parent's shares goes on like an extension. Other shares divide the fork's own length.
    """
    has_new_phases = fork.phase_shares != parent.phase_shares
    if fork.train.tokens and (has_new_phases or not has_same_data or _pace(fork) != _pace(parent)):
        progress = _aimed_at_budget(progress, fork, manifest, 0 if has_new_phases else _phases_over(progress, fork))
    else:
        progress = aimed(progress, fork, manifest)
    if has_new_phases:
        progress.horizons[-1] = progress.horizons[-1]._replace(has_new_phases=True)
    return progress


def _pace(config: Config) -> list[tuple[int, list[float]]]:
    """What decides, beside the data, how many tokens a step of each phase has."""
    return [(phase.train.batch_size, phase.source_weights) for phase in config.in_phases]


def _phases_over(progress: Progress, config: Config) -> int:
    """The last phase is never over, as an extension lengthens it."""
    if not progress.step:
        return 0
    return sum(steps.stop <= progress.step for steps in _steps_of(config.phase_shares, progress.horizons)[:-1])


def _aimed_at_budget(progress: Progress, config: Config, manifest: Manifest, first_phase: int) -> Progress:
    train = config.train
    assert train.tokens
    targets = [round(share * train.tokens) for share in accumulate(config.phase_shares[:-1])] + [train.tokens]
    milestones = _milestones(progress, targets[first_phase:], tokens_per_step(config, manifest)[first_phase:])
    progress = progress.aimed_at(milestones[-1][0], milestones)
    first = progress.horizons[0]
    if not progress.step and warmup_steps(train, first) > steps_before_decay(train.decay or 0, first):
        lengths = f"train.warmup={train.warmup:g}" + (f" and train.decay={train.decay:g}" if train.decay else "")
        raise InputError(f"train.tokens={train.tokens:,} makes {first.steps:,} steps, too few for {lengths}. Raise it.")
    return progress


def _milestones(
    progress: Progress, targets: Sequence[int], step_tokens: Sequence[float]
) -> tuple[tuple[int, int], ...]:
    """Each phase ends at the step nearest to its target, the last of which is the budget. One step at least is left."""
    since, horizons, budget = progress.step, progress.horizons, targets[-1]
    begun_at = min(progress.tokens, budget - 1)
    past = horizons[-1].milestones[1:] if since else ()
    milestones = [(0, 0), *((step, tokens) for step, tokens in past if step < since and tokens < begun_at)]
    if since:
        milestones.append((since, begun_at))
    step, spent = since, float(progress.tokens)
    for target, size in zip(targets, step_tokens, strict=True):
        if target > milestones[-1][1]:
            steps = max(round((target - spent) / size), int(target == budget and step == since))
            step, spent = step + steps, spent + steps * size
            milestones.append((step, target))
    return tuple(milestones)


def phases_of(config: Config, horizons: Sequence[Horizon]) -> list[Phase]:
    """Returns all the run's phases, given the numbers of steps that it has been aimed at."""
    steps = _steps_of(config.phase_shares, horizons)
    return [Phase(index, phase, steps[index], config.phase_shares) for index, phase in enumerate(config.in_phases)]


def _steps_of(shares: Sequence[float], horizons: Sequence[Horizon]) -> list[range]:
    """An extension moves the boundaries that are still ahead, and lengthens the last phase."""
    reached, horizons = list(accumulate(shares))[:-1], horizons[_first_with_these_phases(horizons) :]
    ends = [round(horizons[0].step_at(share)) for share in reached]
    for horizon in horizons[1:]:
        since = horizon.since  # A fork may be shorter than its parent.
        moved = (max(since, round(horizon.step_at(share))) for share in reached)
        ends = [end if end <= since else new for end, new in zip(ends, moved, strict=True)]
    return [range(*bounds) for bounds in pairwise([0, *ends, horizons[-1].steps])]


def _first_with_these_phases(horizons: Sequence[Horizon]) -> int:
    return max((index for index, horizon in enumerate(horizons) if horizon.has_new_phases), default=0)


def rate_at(phase: Phase, horizons: Sequence[Horizon], step: int) -> float:
    """Returns the learning rate at a step of `phase`. `step` counts from 1, over the whole run."""
    if not phase.config.train.schedule_per_phase:
        return learning_rate(phase.config.train, horizons, step)
    start, own = phase.steps.start, list[Horizon]()
    horizons = horizons[_first_with_these_phases(horizons) :]
    for count, since in enumerate((horizon.since for horizon in horizons), 1):
        length = len(_steps_of(phase.shares, horizons[:count])[phase.index])
        if since <= start or not own:
            own = [Horizon(0, length)]
        elif length != own[-1].steps:
            own.append(Horizon(since - start, length))
    return learning_rate(phase.config.train, own, step - start)
