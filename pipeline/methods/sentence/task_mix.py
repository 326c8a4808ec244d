"""Saying which of a sentence encoder's tasks have examples, and which are left out."""

from collections import defaultdict
from collections.abc import Iterator

from pipeline.methods.sentence.settings import NEEDS, SentenceTasksObjective, task_name
from pipeline.run.folder import RunFolder
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from pipeline.strided_sample import spread_over

_SHARDS_TO_LOOK_AT = 4
_MUCH_CUT_OFF, _MUCH_UNKNOWN = 0.3, 0.15


def describe_steps(manifest: Manifest, run: RunFolder, objective: SentenceTasksObjective) -> Iterator[str]:
    """Yields each task's share of the steps, and what a task or a source lacks."""
    config, trained = manifest.config, set[str]()
    for phase in range(len(config.phase_shares)):
        shares: dict[str, float] = defaultdict(float)
        for part in manifest.task_shares(phase):
            shares[task_name(part.task)] += float(part.share)
        trained |= shares.keys()
        if len(objective.learns) > 1 or len(shares) > 1:
            listed = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
            yield f"Steps by task{f' in phase {phase + 1}' if config.phases else ''}: {listed}."
    if len(trained) > 1:
        yield from _about_sources(manifest, run)
    given = list(map(task_name, objective.trained_tasks(config)))
    for name in (name for name in dict.fromkeys([*objective.learns, *given]) if name not in trained):
        what, how = NEEDS[name.partition("_")[0]]
        if name not in given:
            yield f"The {name} task is left out: it needs {what}. Add a source {f'with {how}' if how else 'of text'}."
        elif not config.has_weights:
            yield f"The {name} task is left out, as its source gives no examples: it needs {what}, within data.seq_len."


def _about_sources(manifest: Manifest, run: RunFolder) -> Iterator[str]:
    config = manifest.config
    for index, name in enumerate(config.source_names[: len(config.corpus)]):
        own = manifest.totals(TRAIN, index)  # Beside a large corpus, the run's own figure would hide it.
        if own["examples"] and (lost := own["cut_off"] / own["tokens"]) > _MUCH_CUT_OFF:
            yield f"Source {name} has {lost:.0%} of its tokens cut off. Raise data.seq_len to keep more."
        if (unknown := _unknown_share(manifest, run, index)) > _MUCH_UNKNOWN:
            yield f"Source {name} has {unknown:.0%} of its words outside the vocabulary. Raise tokenizer.vocab_size."


def _unknown_share(manifest: Manifest, run: RunFolder, source: int) -> float:
    shards = spread_over(manifest.shards[manifest.shards.sources == source], _SHARDS_TO_LOOK_AT)
    unknown, tokens = manifest.load_tokenizer(run).specials.unk, [one.open(run.shards).tokens.values for one in shards]
    return sum(int((own == unknown).sum()) for own in tokens) / max(1, sum(map(len, tokens)))
