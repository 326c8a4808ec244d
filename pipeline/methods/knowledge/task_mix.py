"""Saying which of ERNIE 2.0's tasks each phase has examples of, and which are left out."""

from collections.abc import Iterator

import numpy as np

from pipeline.methods.knowledge.settings import TASKS, mixes_of
from pipeline.run.folder import RunFolder
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import UPPERCASE
from pipeline.strided_sample import spread_over

_SHARDS_TO_LOOK_AT = 4  # of text, and as many of search pairs
_SCARCE = 0.005  # of the examples
_NEEDS = {
    "reordering": "documents of three sentences or more. Check corpus.layout",
    "distance": "several documents of several sentences in a shard. Check corpus.layout",
    "discourse": "English or Chinese sentences that open with a connective, such as `However,`",
}


def describe_task_mix(manifest: Manifest, run: RunFolder) -> Iterator[str]:
    """Yields each task's share of the examples, and what a task lacks."""
    config, mixes = manifest.config, mixes_of(manifest.config)
    scarce: dict[str, float] = {}
    for phase, mix in enumerate(mixes):
        of_text, of_pairs = (_count(manifest, run, Dataset("train", phase), pairs) for pairs in (False, True))
        shares = dict(zip(TASKS, (of_text + of_pairs) / (of_text + of_pairs).sum(), strict=True))
        listed = ", ".join(f"{task} {share:.0%}" for task, share in shares.items() if share)
        yield f"Examples by task{f' in phase {phase + 1}' if config.phases else ''}: {listed}."
        scarce |= {task: shares[task] for task in _NEEDS if getattr(mix, task) and shares[task] < _SCARCE}
    for task, share in scarce.items():
        yield f"The {task} task {'has next to no examples' if share else 'is left out'}: it needs {_NEEDS[task]}."
    if any(mix.relevance for mix in mixes) and not any(source.query_field for source in config.corpus):
        yield "Search relevance is left out: it needs search pairs. Add a source with query_field and clicked_field."
    if any(mix.capitalisation for mix in mixes):
        yield from _about_capitals(manifest, run)


def _count(manifest: Manifest, run: RunFolder, dataset: Dataset, pairs: bool) -> np.ndarray:
    """[tasks]: how much training draws of each from the sources of search pairs, or from the others."""
    config, weights = manifest.config, manifest.config.in_phases[dataset.phase].source_weights
    sources = {index for index, source in enumerate(config.corpus) if bool(source.query_field) == pairs}
    shards = manifest.dataset(dataset)
    shards = shards[np.isin(shards.sources, list(sources)) & (shards.rows[:, 0] > 0)]
    counts = np.zeros(len(TASKS))
    for _, part in spread_over(shards, _SHARDS_TO_LOOK_AT):
        counts += np.bincount(np.asarray(part.file.read(run.shards)[0]["task_label"]), minlength=len(TASKS))
    drawn = sum(weights[index] for index in sources) if weights else int(shards.rows[:, 0].sum())
    return counts * drawn / max(1, counts.sum())


def _about_capitals(manifest: Manifest, run: RunFolder) -> Iterator[str]:
    tokenizer, remedy = manifest.load_tokenizer(run), "set objective.tasks.capitalisation=0"
    shards = spread_over(manifest.shards, _SHARDS_TO_LOOK_AT)
    if not any((shard.open(run.shards).marks.values & UPPERCASE).any() for shard in shards):
        yield f"The text has no capitals, so the capitalisation task teaches nothing. To leave it out, {remedy}."
    elif tokenizer.encode([b"The"]).ids.tolist() != tokenizer.encode([b"the"]).ids.tolist():
        yield f"The tokenizer keeps case, which gives capitalisation away. Take one that folds it, or {remedy}."
