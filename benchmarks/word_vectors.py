"""word2vec beside gensim: on the same cores and words, with equal window, width, negatives and subsampling.

    python benchmarks/word_vectors.py 'corpus/*.jsonl.gz' WORDSIM OUTPUT [--cores 1 2] [--seeds 3] [key=value …]

WORDSIM is a folder of files with two words and a score on each line. gensim scores both sides' vectors. It has the
authors' rate or --gensim-rate, and reads our run's training text, already divided into words, through `corpus_file`.
Both sides are bound to the cores, on which gensim has a worker for each, and we have one process. Our time runs from
the start of the first step to the end of the last validation, and gensim's is that of `train`. Each side takes one
epoch, or with --share only so much of it, with the whole corpus's vocabulary. The runs in OUTPUT are made afresh.
"""

import argparse
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from gensim.models import KeyedVectors, Word2Vec
from side_by_side import MASKWRIGHT, call, spread

from pipeline.config.load import open_run
from pipeline.run import journal
from pipeline.shards.manifest import Manifest
from preprocess.methods.word_vectors.cooccurrence import known_words
from training.methods.word_vectors.sparse_lookup import sampling_loss

SHARED = ["model.size=mini", "wandb.mode=disabled", "launch.processes=1"]
THEIR_RATES = {"cbow": 0.05, "skip_gram": 0.025}  # word2vec.c's


@contextmanager
def bound_to(cores: int) -> Iterator[None]:
    """Binds the threads and processes that start inside it."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    yield
    os.sched_setaffinity(0, allowed)


def compile_kernels() -> None:
    """Fills numba's cache, as the first run after installing does."""
    ids = torch.zeros(1, 1, dtype=torch.int64)
    sampling_loss(torch.zeros(1, 1), torch.zeros(1, 1, requires_grad=True), ids[0], ids).backward()


def write_lines(root: Path, path: Path, share: float) -> tuple[dict[str, int], int]:
    """Writes the first `share` of each shard's training words. Returns the corpus's counts, and the words written."""
    run = open_run(root)[1]
    manifest, written = Manifest.of(run), 0
    tokenizer = manifest.load_tokenizer(run)
    pieces = np.array(list(map(tokenizer.piece, range(tokenizer.vocab_size))), object)
    with path.open("w", encoding="utf-8") as file:
        for shard in manifest.shards:
            store = shard.open(run.shards)
            found = known_words(store, store.split(shard.held_out_below)["train"], tokenizer)
            words, lines = (column[: round(share * len(column))] for column in found)
            file.writelines(" ".join(line) + "\n" for line in np.split(pieces[words], np.diff(lines).nonzero()[0] + 1))
            written += len(words)
    return {piece: count for piece, count in zip(pieces, store.counts.values.tolist(), strict=True) if count}, written


def train_ours(root: Path, settings: list[str], cores: int) -> tuple[KeyedVectors, float]:
    call([MASKWRIGHT, "run", "word2vec", *settings, f"output={root}"], cores)
    first, *_, last = (entry for entry in journal.Reader(open_run(root)[1]).new_entries() if entry["kind"] == "row")
    seconds = first["row"]["step_seconds"] + last["time"] - first["time"]
    return KeyedVectors.load_word2vec_format(root / "export/vectors.txt"), seconds


def train_gensim(
    root: Path, lines: Path, counts: dict[str, int], words: int, rate: float | None, cores: int
) -> tuple[KeyedVectors, float]:
    config = open_run(root)[0]
    objective = config.objective
    model = Word2Vec(
        vector_size=config.model.width,
        sg=int(objective.kind == "skip_gram"),
        window=objective.window,
        negative=objective.negatives,
        sample=objective.subsample,
        alpha=rate or THEIR_RATES[objective.kind],
        min_count=1,
        workers=cores,
        seed=config.seed,
    )
    model.build_vocab_from_freq(counts)
    started = time.perf_counter()
    model.train(corpus_file=str(lines), total_words=words, epochs=1)
    return model.wv, time.perf_counter() - started


def report(name: str, vectors: KeyedVectors, seconds: float, files: list[Path]) -> float:
    scores = {file.stem: vectors.evaluate_word_pairs(file)[1:] for file in files}
    shown = (f"{file} {rank.statistic:.3f} ({unknown:.1f}% left out)" for file, (rank, unknown) in scores.items())
    print(f"  {name:12}{seconds:7.1f} s   Spearman: {', '.join(shown)}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("wordsim", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--kind", choices=list(THEIR_RATES), default="cbow")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seeds", type=int, default=1, help="repeats, each with another seed")
    parser.add_argument("--share", type=float, default=1, help="of an epoch")
    parser.add_argument("--gensim-rate", type=float)
    given, available = parser.parse_intermixed_args(), len(os.sched_getaffinity(0))
    if not (all(0 < cores <= available for cores in given.cores) and 0 < given.share <= 1):
        parser.error(f"--cores must be from 1 to {available}, and --share above 0 and at most 1.")
    files, lines, ratios = sorted(given.wordsim.glob("*.txt")), given.output / "lines.txt", defaultdict(list)
    compile_kernels()
    for seed in range(given.seeds):
        settings = [*SHARED, f"corpus={given.corpus}", f"data.dir={given.output / 'data'}", f"seed={seed}"]
        settings += [f"objective.kind={given.kind}", f"train.epochs={given.share}", *given.settings]
        roots = {cores: given.output / f"{given.kind}-{seed}-on-{cores}" for cores in given.cores}
        for root in roots.values():
            shutil.rmtree(root, ignore_errors=True)
            call([MASKWRIGHT, "preprocess", "word2vec", *settings, f"output={root}"], 1)
        counts, words = write_lines(root, lines, given.share)
        for cores, root in roots.items():
            print(f"Seed {seed}, {words:,} words, cores: {cores}", flush=True)
            with bound_to(cores):
                ours = report("maskwright", *train_ours(root, settings, cores), files)
                theirs = report("gensim", *train_gensim(root, lines, counts, words, given.gensim_rate, cores), files)
            ratios[cores].append(theirs / ours)
    for cores, found in ratios.items():
        print(f"Cores: {cores}. We train at {spread(found, '.2f')} times gensim's speed.")


if __name__ == "__main__":
    main()
