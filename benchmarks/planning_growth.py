"""How the planning of preprocessing grows with the corpus. The shards are made up, and no data is moved.

    python -m benchmarks.planning_growth [--recipe bert] [TERABYTES ...]

The stages' own planners run one after another in one process, from tokenising to writing examples, for a run with
near-deduplication and a validation corpus. Each shard comes from a file of its own, of 32 MB and 8,000 documents.
Stand-ins give the markers and the sizes of the files that the tasks would write, if a tenth of the documents were
copies and another tenth near-copies. A second process plans the tokenising after a restart, with the store complete.

A read is one of the shuffle's files that a task or a planner opens. A stage's bytes and reads are scaled up from up to
2,000 evenly spaced tasks. The planner's memory is the growth of the peak resident size from the end of the imports. It
includes the job's groups, and a ticket for each task.
"""

import argparse
import importlib
import json
import logging
import multiprocessing
import pickle
import resource
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from pipeline.config.load import load_config
from pipeline.io import fan_out
from pipeline.io.storage import Marker
from pipeline.strided_sample import spread_over
from pipeline.tokenizer.folder import save_tokenizer
from pipeline.tokenizer.words import word_tokenizer
from preprocess.beam.merge import Merge, with_merges
from preprocess.beam.record_file import HEAD_SIZE
from preprocess.beam.runners.tickets import issue_tickets
from preprocess.beam.shuffle import Level, Partition, Shuffle
from preprocess.corpus.groups import Group
from preprocess.curation import blocks, dedup, minhash
from preprocess.curation.held_out import held_out_stages
from preprocess.job import Job
from preprocess.readers.cursor import Piece
from preprocess.readers.files import InputFile
from preprocess.stages.example_stage import WRITE_EXAMPLES
from preprocess.stages.markers import TaskMarker
from preprocess.stages.store_stage import TOKENISE
from preprocess.stages.stored import StoredGroup, marker_paths

SHARD_SIZE, DOCUMENTS, COPIED = 32_000_000, 8000, 0.1
SHARDS_FOR_ONE_HELD_OUT = 1000
KEY_SIZE = 25  # The bytes of a record of `keys`.
# The bytes that each shuffle holds for a document. A near-copy shares about half of its bands.
BYTES = {
    "keys": KEY_SIZE * (1 + minhash.BANDS),
    "equal": COPIED * 16,
    "alike": COPIED * 1.5 * minhash.BANDS * 24,
    "signatures": COPIED * 2 * (16 + minhash.HASHES),
    "held": 8 / SHARDS_FOR_ONE_HELD_OUT,
}
WRITES = {
    "Listing fingerprints": ["keys"],
    "Matching fingerprints": ["equal", "alike"],
    "Fetching signatures": ["signatures"],
    "Listing held-out text": ["held"],
}
TASKS_TO_LOOK_AT = 2000
MEMORY, PEAK = "Bytes of the planner's memory", "Bytes of its whole process"


def kind_of(shuffle: Shuffle) -> str:
    return shuffle.folder.name.partition("-")[0]


class Scratch:
    """A stand-in for the shuffles' folders, which holds only the number of files in each."""

    def __init__(self, documents: int) -> None:
        self.documents, self.heads_read = documents, 0
        self.files: dict[tuple[str, Level | None], int] = {}

    def sizes(self, shuffle: Shuffle) -> dict[str, int]:
        if not (count := self.files.get((kind_of(shuffle), level := shuffle.level))):
            return {}
        names = level.names_with(Partition(0, 1).keys, range(level.runs)) if level else map(str, range(count))
        return dict.fromkeys(names, HEAD_SIZE + int(self.documents * BYTES[kind_of(shuffle)] / count))

    def count(self, shuffle: Shuffle) -> int:
        self.heads_read += self.files[kind_of(shuffle), shuffle.level]
        return int(self.documents * BYTES[kind_of(shuffle)]) // KEY_SIZE

    def write(self, title: str, tasks: Sequence[Any]) -> None:
        """Records the files of a stage's tasks."""
        self.files |= {(name, None): len(tasks) for name in WRITES.get(title, [])}
        if tasks and isinstance(tasks[0], Merge):
            self.files |= Counter((kind_of(task.target), task.target.level) for task in tasks)

    @property
    def size(self) -> int:
        return sum(HEAD_SIZE * count + int(self.documents * BYTES[kind]) for (kind, _), count in self.files.items())


class Markers:
    """A stand-in for the shards' folders, which makes up each marker from the key in its name."""

    KEY = "?" * 32

    def __init__(self, job: Job) -> None:
        self.job = job
        self.endings = ["-0000.arrow", "-0000-minhash.arrow", *(["-0000-marks.arrow"] if job.has_marks_files else [])]
        files = (self._file("store", ending) for ending in self.endings)
        shard = dict(zip(("file", "signatures", "marks"), files, strict=False))
        shard |= {"tokens": 8_000_000, "unknown_tokens": 0, "sentences": 300_000, "lowest_hash": 2**50}
        group = {"forms": {"JSON Lines": ["part-000000.jsonl", 1]}, "records": DOCUMENTS, "lines": DOCUMENTS}
        self._group = json.dumps(group | {"dropped": {}, "shards": [shard], "stored_by_piece": [DOCUMENTS]})
        removed = {"file": self._file("removed", "-00.arrow"), "documents": {"duplicate": 800, "near_duplicate": 800}}
        self._removed = json.dumps(removed | {"tokens": 1_600_000, "lowest_kept_hash": 2**50})

    def _file(self, folder: str, ending: str) -> dict[str, Any]:
        path = f"{folder}/!!/{self.KEY}{ending}"
        return {"path": path, "size": SHARD_SIZE, "sha256": self.KEY * 2, "rows": [DOCUMENTS], "content": self.KEY}

    def load(self, kind: type[Marker], path: Path) -> Marker:
        if kind is StoredGroup:
            text = self._group
        elif kind is dedup.RemovedFromBlock:  # A block has two shards, but for the last of an odd number.
            is_short = len(self.job.groups) % 2 and path == blocks.divide_store(self.job).markers[-1]
            text = f'{{"shards": [{", ".join([self._removed] * (1 if is_short else 2))}]}}'
        else:
            text = f'{{"removed": {self._removed}}}'
        return kind.model_validate_json(text.replace(self.KEY, path.name[:32]).replace("!!", path.name[:2]))

    def walk_store(self, _: Path) -> Iterator[tuple[str, int]]:
        for path in marker_paths(self.job, self.job.groups):
            for ending in {".json", path.name[32:], *self.endings}:
                yield f"{path.name[:2]}/{path.name[:32]}{ending}", SHARD_SIZE


def made_up_job(recipe: str, shards: int, folder: Path) -> Job:
    settings = [f"corpus={folder}/text", f"data.valid={folder}/valid", f"output={folder}/run", "curate.dedup=near"]
    job = Job(load_config(recipe, [*settings, f"data.shard_size={SHARD_SIZE}"]), [])
    for number in range(shards):
        held_out = number >= shards - max(1, shards // SHARDS_FOR_ONE_HELD_OUT)
        source, name = job.config.sources[held_out], f"part-{number:06d}.jsonl"
        location = f"{source.path}/{name}"
        file = InputFile(location, f"{source.path}/{name}", name, SHARD_SIZE, 10**18 + number, source, "corpus")
        job.groups.append(Group((Piece(file),), held_out, SHARD_SIZE))
    save_tokenizer(word_tokenizer(dict.fromkeys("abc", 1), False), job.run.tokenizer)
    return job


def count_reads(task: Any) -> int:
    """Returns how many of the shuffles' files a task opens. Held-out keys are left out: a worker reads them once."""
    match task:
        case Merge():
            return len(task.inputs())
        case (blocks.Block() as block, *shuffles):
            return sum(len(one.names_with(block.exchange.addresses(block.first, block.end))) for one in shuffles)
        case (blocks.Exchange(), keys, partition):
            return len(keys.names_with(partition.keys))
    return 0


def plan_every_stage(job: Job, _: Markers) -> Counter[str]:
    counts, scratch = Counter({"Shards": len(job.groups)}), Scratch(len(job.groups) * DOCUMENTS)
    with mock.patch.multiple(Shuffle, sizes=lambda one: scratch.sizes(one), count=lambda one: scratch.count(one)):
        for stage in with_merges(
            job, [TOKENISE, *dedup.dedup_stages(job.config), *held_out_stages(job), WRITE_EXAMPLES]
        ):
            tasks = stage.plan(job)
            counts.update({"Stages": 1, "Tasks": len(tasks)})
            if sample := list(spread_over(tasks, TASKS_TO_LOOK_AT)):
                counts["Bytes of all tasks"] += sum(map(len, map(pickle.dumps, sample))) * len(tasks) // len(sample)
                counts["Reads"] += sum(reads := list(map(count_reads, sample))) * len(tasks) // len(sample)
                counts["Most reads of a task"] = max(counts["Most reads of a task"], *reads)
            scratch.write(stage.title, tasks)
    assert len(tasks) == len(job.groups)
    issue_tickets(range(len(tasks)), job.task_folder, b"key")  # No stage has more, and their size is not the tasks'.
    counts.update({"Reads": scratch.heads_read, "Bytes of scratch files": scratch.size})
    return counts


def plan_after_a_restart(job: Job, markers: Markers) -> Counter[str]:
    with mock.patch.object(fan_out, "walk_files", markers.walk_store):
        assert not TOKENISE.plan(job)
    return Counter()


def peak() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(plan: Any, recipe: str, terabytes: float) -> Counter[str]:
    """Plans a made-up job, and returns the counts."""
    logging.disable(logging.WARNING)
    importlib.import_module("apache_beam")  # A planner's process has it loaded.
    load_config(recipe)
    before = peak()
    with tempfile.TemporaryDirectory() as folder:
        markers = Markers(job := made_up_job(recipe, round(terabytes * 1e12 / SHARD_SIZE), Path(folder)))
        with mock.patch.object(TaskMarker, "load", classmethod(lambda kind, path: markers.load(kind, path))):
            counts = plan(job, markers)
    return counts | Counter({MEMORY: peak() - before, PEAK: peak()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("terabytes", nargs="*", type=float, default=[1.5, 15])
    parser.add_argument("--recipe", default="bert")
    options = parser.parse_args()
    sizes, plans = options.terabytes, (plan_every_stage, plan_after_a_restart)
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        begun = {
            (size, plan): pool.apply_async(measure, (plan, options.recipe, size))
            for size in sorted(sizes, reverse=True)
            for plan in plans
        }
        results = [begun[size, plans[0]].get() | begun[size, plans[1]].get() for size in sizes]  # the larger of each
    print("| |", *(f"{size:g} TB |" for size in sizes), "Growth |")
    for name in results[0]:
        growth = results[-1][name] / max(results[0][name], 1)
        print(f"| {name} |", *(f"{result[name]:,} |" for result in results), f"{growth:.1f}× |")


if __name__ == "__main__":
    main()
