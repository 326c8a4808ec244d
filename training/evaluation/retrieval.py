"""Exact search of a stream of documents, and trec_eval's metrics. Q = queries, N = documents, D = features, K = kept.

A hit is one int64 that sorts as trec_eval ranks: by the score in fp32, and then by the document's id, both descending.
Its upper half is the score. Its lower half is the id's place among the sorted ids of the relevant documents: 2i + 1
for the ith of them, and 2i for any other id just below that one. The order of those others changes no metric, so no id
need be kept, and the result does not depend on the order in which the documents come.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.tasks.records import Record
from training.evaluation.task_metrics import Scores

_CUTOFF, _RECALL_CUTOFFS = 10, (1, 10, 100)
_KEPT = max(_RECALL_CUTOFFS)
_QUERIES_AT_ONCE = 4096
_NO_HIT = -(2**63)  # It is below any score, and its place is that of no relevant document.
_SIMILARITIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cosine": lambda queries_QD, documents_ND: normalize(queries_QD) @ normalize(documents_ND).T,
    "dot": lambda queries_QD, documents_ND: queries_QD @ documents_ND.T,
    "euclidean": lambda queries_QD, documents_ND: -torch.cdist(queries_QD, documents_ND),
    "manhattan": lambda queries_QD, documents_ND: -torch.cdist(queries_QD, documents_ND, p=1),
}


class Judgements:
    """The relevance of documents to queries, in the terms of hits."""

    def __init__(self, queries: Sequence[Record], ignore_identical_ids: bool) -> None:
        """Each of `queries` has its judged ids as options, and their relevances as its label."""
        relevant = [
            {document.encode(): gain for document, gain in zip(query.options, query.label, strict=True) if gain > 0}
            for query in queries
        ]
        self._ids = sorted({document for gains in relevant for document in gains})
        self._gains = [{self.place(document): gain for document, gain in gains.items()} for gains in relevant]
        # By a document's id, the row of the query that may not retrieve it.
        self.barred = {query.id.encode(): row for row, query in enumerate(queries) if ignore_identical_ids}

    def place(self, document: bytes) -> int:
        """Returns the lower half of a document's hits."""
        index = bisect_left(self._ids, document)
        return 2 * index + (self._ids[index : index + 1] == [document])

    def metrics(self, shares: Sequence[np.ndarray]) -> Scores:
        """Returns the means over the queries, from the `Search.best` of searches that divide the corpus between them.

        A query without a relevant document scores 0.
        """
        places_QK = (reduce(_best_of, map(torch.from_numpy, shares)) & 0xFFFFFFFF).numpy()
        gains_QK, ideal_QK = np.zeros((2, *places_QK.shape))
        for row, gains in enumerate(self._gains):
            gains_QK[row] = [gains.get(place, 0) for place in places_QK[row].tolist()]
            ideal_QK[row, : len(gains)] = sorted(gains.values(), reverse=True)[:_KEPT]
        ranks = np.arange(1, _CUTOFF + 1)
        dcg, ideal_dcg = (one[:, :_CUTOFF] @ (1 / np.log2(ranks + 1)) for one in (gains_QK, ideal_QK))
        is_relevant_QK, num_relevant = gains_QK > 0, np.array([max(1, len(gains)) for gains in self._gains])
        by_query = {
            f"ndcg@{_CUTOFF}": dcg / np.where(ideal_dcg, ideal_dcg, 1),
            **{f"recall@{cutoff}": is_relevant_QK[:, :cutoff].sum(1) / num_relevant for cutoff in _RECALL_CUTOFFS},
            f"mrr@{_CUTOFF}": (is_relevant_QK[:, :_CUTOFF] / ranks).max(1),
        }
        return {name: float(values.mean()) for name, values in by_query.items()}


class Search:
    """Each query's best hits among the documents so far."""

    def __init__(self, judgements: Judgements, queries_QD: np.ndarray, similarity: str, device: torch.device) -> None:
        """`similarity` is as in `embedding.similarity`."""
        self._judgements, self._similarity = judgements, _SIMILARITIES[similarity]
        self._queries_QD = torch.from_numpy(queries_QD).to(device)
        self._best_QK = torch.full((len(queries_QD), _KEPT), _NO_HIT, device=device)

    @property
    def best(self) -> np.ndarray:
        """[Q, K] hits, the best first."""
        return self._best_QK.cpu().numpy()

    def add(self, ids: Sequence[bytes], documents_ND: np.ndarray) -> bool:
        """Ranks more documents. Returns whether all their scores are finite."""
        device, barred = self._best_QK.device, self._judgements.barred
        places_N = torch.tensor(list(map(self._judgements.place, ids)), device=device)
        barred_N = torch.tensor([barred.get(document, -1) for document in ids], device=device)
        # In fp64, so that equal vectors tie wherever they lie in a matrix.
        vectors_ND = torch.from_numpy(documents_ND).to(device, torch.float64)
        for rows in torch.arange(len(self._best_QK), device=device).split(_QUERIES_AT_ONCE):
            scores_QN = self._similarity(self._queries_QD[rows].double(), vectors_ND).float()
            if not scores_QN.isfinite().all():
                return False
            hits_QN = (_ordered(scores_QN) * 2**32 + places_N).masked_fill(rows[:, None] == barred_N, _NO_HIT)
            self._best_QK[rows] = _best_of(self._best_QK[rows], hits_QN)
        return True


def _ordered(scores: Tensor) -> Tensor:
    """Integers that sort as the fp32 scores do. A float's bits are a sign and a magnitude, and -0.0 becomes 0."""
    bits = scores.view(torch.int32).long()
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _best_of(best_QK: Tensor, hits_QN: Tensor) -> Tensor:
    return torch.cat([best_QK, hits_QN], 1).topk(_KEPT).values
