"""What the finished runs of a comparison show."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, product
from statistics import fmean
from typing import Any

from launch.commands.compare.downstream import scores_in
from launch.commands.compare.noise import Difference, Spread, differences
from launch.commands.compare.request import Downstream, Member
from launch.commands.compare.work import Work
from pipeline.config.load import open_run
from pipeline.config.schema import Config
from pipeline.config.withheld import as_shown
from pipeline.errors import DamagedError, Failure
from pipeline.io.storage import digest
from pipeline.run.metrics import read_metrics
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest

LOSS = "valid_loss"
# For each kind of task. Only tags that mark entities have an F1.
_USUAL_METRICS = {"classify": ["accuracy"], "choice": ["accuracy"], "rank": ["mrr"], "tag": ["f1", "accuracy"]}
_USUAL_METRICS |= {"span": ["f1"], "seq2seq": ["bleu"], "retrieval": ["ndcg@10"]}
_NOTABLE_MISS, _NOTABLE_RATIO = 0.1, 2


@dataclass(frozen=True)
class Pretrained:
    """A finished pretraining run's metrics and data."""

    rows: list[dict[str, Any]]  # its metrics
    manifest: Manifest
    validation: str  # Equal where two losses were measured on the same questions, in the same way.


@dataclass
class Standing:
    """One member's row of the results: its cost, validation loss and task scores."""

    name: str
    config: str
    parameters: int
    steps: int | None = None
    tokens: float | None = None
    flops: float | None = None
    minutes: float | None = None
    valid_loss: Spread | None = None
    loss_group: int | None = None
    scores: dict[str, Spread] = field(default_factory=dict)  # by task


@dataclass
class Results:
    """The outcome of a comparison, as `--json` prints it."""

    budget: dict[str, float]
    seeds: list[int]
    members: list[Standing] = field(default_factory=list)
    metrics: dict[str, str] = field(default_factory=dict)  # by task
    differences: list[Difference] = field(default_factory=list)
    unfinished: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def pretrained_runs(work: Work) -> dict[str, dict[int, Pretrained]]:
    """Returns the finished pretraining runs, by member and seed. One that cannot be read joins the failures."""
    runs: dict[str, dict[int, Pretrained]] = {member.name: {} for member in work.comparison.members}
    for member, seed in product(work.comparison.members, work.comparison.seeds):
        if member.pretraining(seed) in work.finished and not member.copy_of:
            try:
                runs[member.name][seed] = _read_run(member, seed)
            except Failure as error:
                work.failures[work.label(member.pretraining(seed))] = str(error)
    return runs


def gather(work: Work, runs: dict[str, dict[int, Pretrained]]) -> Results:
    """Returns the results of the runs that have finished so far."""
    comparison, budget = work.comparison, work.allowance.budget
    results = Results({budget.unit: budget.amount}, comparison.seeds, failures=dict(work.failures))
    results.members = [_standing(work, member, list(runs[member.name].values())) for member in comparison.members]
    for number, group in enumerate(_alike([one for one in results.members if one.valid_loss], runs), 1):
        for standing in group:
            standing.loss_group = number
        results.differences += differences(LOSS, {one.name: one.valid_loss for one in group if one.valid_loss}, True)
    for task in comparison.tasks:
        _add_scores(work, task, results)
    wanted = len(comparison.members) * len(comparison.seeds) * (1 + len(comparison.tasks))
    results.unfinished = wanted - len(work.finished - {member.trial for member in comparison.members})
    results.notes = [*results.notes, *_cautions(results, [run for own in runs.values() for run in own.values()])]
    return results


def _read_run(member: Member, seed: int) -> Pretrained:
    config, run = open_run(member.pretraining(seed))
    manifest, rows = Manifest.of(run), read_metrics(run.published().metrics)
    if not rows:
        raise DamagedError(f"Its metrics are gone. Restore them, or remove {run.root.parent} to do that seed again.")
    phase = rows[-1].get("phase", 1) - 1
    parts = [(shard.store.content, part.file.content) for shard, part in manifest.dataset(Dataset("valid", phase))]
    last = config.in_phases[phase]
    objective = last.objective.for_validation().model_dump(mode="json", exclude={"valid_mask_rate", "valid_masking"})
    terms = sorted(name for name in rows[-1] if name.startswith("valid_"))
    how = objective, terms, last.model.kind, last.train.eval_examples, config.source_weights
    return Pretrained(rows, manifest, digest(manifest.tokenizer, parts, how))


def _standing(work: Work, member: Member, runs: list[Pretrained]) -> Standing:
    cost = work.allowance.costs[member.name]
    baseline = f"{member.copy_of}, {'as it starts' if cost.config.model.init_from else 'with no pretraining'}"
    written = baseline if member.copy_of else " ".join([member.source, *map(as_shown, member.own)])
    standing = Standing(member.name, written, cost.parameters)
    if member.copy_of:
        standing.steps = standing.tokens = standing.flops = standing.minutes = 0
    elif runs:
        standing.steps = round(fmean(run.rows[-1]["step"] for run in runs))
        standing.tokens = fmean(run.rows[-1]["tokens"] for run in runs)
        standing.flops = standing.tokens * cost.flops / cost.tokens
        standing.minutes = fmean(_seconds(run.rows) for run in runs) / 60
        standing.valid_loss = Spread.of([loss for run in runs if (loss := run.rows[-1].get(LOSS)) is not None])
    return standing


def _seconds(rows: list[dict[str, Any]]) -> float:
    """Each logged step stands for those since the one before."""
    return sum((row["step"] - before["step"]) * row["step_seconds"] for before, row in pairwise([{"step": 0}, *rows]))


def _alike(standings: list[Standing], runs: dict[str, dict[int, Pretrained]]) -> list[list[Standing]]:
    """Groups whose losses compare."""

    def are_alike(one: dict[int, Pretrained], other: dict[int, Pretrained]) -> bool:
        return {one[seed].validation == other[seed].validation for seed in one.keys() & other.keys()} == {True}

    groups: list[list[Standing]] = []
    for standing in standings:
        if own := next((group for group in groups if are_alike(runs[group[0].name], runs[standing.name])), None):
            own.append(standing)
        else:
            groups.append([standing])
    return groups


def _add_scores(work: Work, task: Downstream, results: Results) -> None:
    folders = {
        member.name: [folder for seed in results.seeds if (folder := member.downstream(seed, task)) in work.finished]
        for member in work.comparison.members
    }
    scored = {name: [scores_in(task, folder) for folder in own] for name, own in folders.items()}
    if task.is_probe:
        results.notes.append(f"{task.name} is scored on frozen vectors.")
    elif len({Manifest.of(open_run(folder)[1]).inputs for own in folders.values() for folder in own}) > 1:
        results.notes.append(f"{task.name}'s files changed on the way. To score all alike, give it a new `name`.")
    known = list(dict.fromkeys(name for runs in scored.values() for scores in runs for name in scores))
    usual = _USUAL_METRICS.get(task.kind, ["spearman"])
    results.metrics[task.name] = metric = task.metric or next((name for name in usual if name in known), usual[-1])
    if known and metric not in known:
        results.failures[task.name] = f"No run has a defined {metric}. Set `metric` to one of: {', '.join(known)}."
        return
    for standing in results.members:
        values = [scores[metric] for scores in scored[standing.name] if metric in scores]
        if lacking := len(scored[standing.name]) - len(values):
            results.notes.append(f"{task.name}: {metric} is undefined for {lacking} of {standing.name}'s seeds.")
        if spread := Spread.of(values):
            standing.scores[task.name] = spread
    spreads = {one.name: one.scores[task.name] for one in results.members if task.name in one.scores}
    results.differences += differences(task.name, spreads, is_loss=metric == "mse")


def _documents(config: Config) -> str:
    """Equal where two runs train on the same documents, in the same mix."""
    return digest(repr((config.sources, config.curate, config.data.valid_fraction)))


def _cautions(results: Results, runs: list[Pretrained]) -> Iterator[str]:
    ((unit, amount),) = results.budget.items()
    if len({one.loss_group for one in results.members} - {None}) > 1:
        yield "Losses with different letters measure different things, and rank nothing."
    if not results.metrics:
        yield "To learn which suits a task, add task=… train_file=… valid_file=…; no pretraining is repeated."
    if len({run.manifest.inputs for run in runs}) > 1:
        yield "The corpus's files changed on the way, so the runs did not all have the same data."
    if len({_documents(run.manifest.config) for run in runs}) > 1:
        yield "The members read, curate or split the corpus differently, so they do not have the same text."
    if max(sizes := [one.parameters for one in results.members]) > _NOTABLE_RATIO * min(sizes):
        yield "The members' sizes are far apart, which may count for more than their methods."
    if unit == "tokens" and len({run.manifest.tokenizer for run in runs}) > 1:
        yield "The tokenizers differ, so equal tokens are not quite equal text."
    for one in results.members:
        if one.steps and abs((share := getattr(one, unit) / amount) - 1) > _NOTABLE_MISS:
            yield f"{one.name} used {share:.0%} of the budget."
