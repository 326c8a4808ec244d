"""What became of the sampled examples' links."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.audit.figures import Figure
from pipeline.audit.integrity import REBUILD
from pipeline.audit.sample import StoredPass
from pipeline.errors import DamagedError
from pipeline.samplers.base import Sampler
from pipeline.samplers.entities import NO_ENTITY, EntitySampler, links_in


def link_figures(passes: Sequence[StoredPass], sampler: Sampler) -> Iterator[Figure]:
    if not isinstance(sampler, EntitySampler):
        return
    objective = sampler.objective
    counts, true, shown, is_known, has_others = map(np.concatenate, zip(*map(_links_of, passes), strict=True))
    yield Figure.of_rule("too_few_links", counts < objective.min_links)
    if len(true):
        is_removed = shown == NO_ENTITY
        replaced = int(np.count_nonzero((shown != true) & ~is_removed))
        yield Figure.of_coins("replaced_links", replaced, has_others * objective.link_replace_rate)
        yield Figure.of_coins("removed_links", is_removed.sum(), np.full(len(true), objective.link_remove_rate))
        yield Figure.of_rule("unknown_entities", ~(is_known | is_removed))


def _links_of(stored: StoredPass) -> tuple[np.ndarray, ...]:
    """[examples] counts. Then [links] each: the entity, its input, whether the shard has that, and has a second."""
    links, inputs = links_in(stored.store, stored.columns["ranges"]), stored.columns["link_inputs"]
    if not np.array_equal(links.offsets, inputs.offsets):
        raise DamagedError(f"{stored.place}: the entities do not fit their examples. {REBUILD}")
    pool, shown = stored.store.linked_entities, inputs.values
    return links.lengths, links.values[:, 1], shown, np.isin(shown, pool), np.full(len(shown), len(pool) > 1)
