"""Adding marks to store shards that were tokenised for a method which reads none. The shards stay as they are."""

from collections import Counter
from itertools import chain, zip_longest

from pipeline.errors import InputError
from pipeline.shards.arrow_file import content_hash
from preprocess.corpus.chunks import all_groups, runs_of
from preprocess.corpus.group_reader import GroupReader
from preprocess.corpus.groups import Group
from preprocess.job import Counters, Job, Stage
from preprocess.stages.store_stage import build_store, encoder_of, write_marks
from preprocess.stages.stored import StoredGroup, curator_of, marker_paths, unfinished_groups


def marking_stages(job: Job) -> list[Stage]:
    """Returns the stage that marks what other runs have tokenised, if the job needs marks and finds a store.

    It comes before the tokenising, which marks all else as it reads it.
    """
    return [MARK] if job.has_marks_files and (job.run.shards / "store").exists() else []


def _plan(job: Job) -> list[Group]:
    unmarked = unfinished_groups(job, all_groups(job))
    untokenised = set(map(id, unfinished_groups(job, unmarked, tokens_only=True)))
    return sorted((group for group in unmarked if id(group) not in untokenised), key=lambda group: -group.size)


def _mark(job: Job, group: Group) -> Counters:
    (marker,) = marker_paths(job, [group], tokens_only=True)
    stored, encoder, curator = StoredGroup.load(marker), encoder_of(job), curator_of(job).of(group.source)
    documents = curator.curate(chain.from_iterable(GroupReader(job, group).pieces()), Counter(), group.held_out)
    batches = runs_of(documents, job.config.data.shard_size)
    stores = (build_store(batch, encoder, Counter(), group.source.has_control_tokens)[0] for batch in batches)
    shards = []
    for shard, store in zip_longest(stored.shards, filter(len, stores)):
        if shard is None or store is None or content_hash([store.without_marks().columns]) != shard.file.content:
            raise InputError(
                f"{group.pieces[0].file.label}, or a file that is read with it, no longer gives the tokens that "
                f"{job.run.shards} has for it, so they cannot be marked. Restore the corpus, or choose a new data.dir."
            )
        shards.append(write_marks(job, shard, store))
    stored.model_copy(update={"shards": shards}).save(*marker_paths(job, [group]))
    return {"shards": len(shards), "tokens": sum(shard.tokens for shard in shards)}


MARK = Stage("Marking", _plan, _mark)
