"""Retrieval tasks in BEIR's layout, and trec_eval's scores for them."""

import json
from statistics import fmean

from tests.support import make_texts


def write_beir(folder, corpus, queries, qrels, split="test"):
    """`corpus` has a text or (title, text) by id, `queries` a text, and `qrels` each query's relevances by document."""
    (folder / "qrels").mkdir(parents=True, exist_ok=True)
    with (folder / "corpus.jsonl").open("w") as file:
        for key, value in corpus.items() if isinstance(corpus, dict) else corpus:
            title, text = ("", value) if isinstance(value, str) else value
            print(json.dumps({"_id": key, "title": title, "text": text}), file=file)
    lines = (json.dumps({"_id": key, "text": text}) + "\n" for key, text in queries.items())
    (folder / "queries.jsonl").write_text("".join(lines))
    rows = (f"{query}\t{key}\t{score}\n" for query, judged in qrels.items() for key, score in judged.items())
    (folder / "qrels" / f"{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    return folder


def made_up(documents):
    """A task in which each query is the beginning of a document."""
    corpus = {f"d{number}": text[:60] for number, text in enumerate(make_texts(documents, seed=5))}
    chosen = list(corpus)[:: documents // 20]
    return corpus, {f"q{key}": corpus[key][:30] for key in chosen}, {f"q{key}": {key: 1} for key in chosen}


def from_squad(path):
    """A task in which a question's own paragraph has relevance 2, and the next of its article 1."""
    corpus, queries, qrels = {}, {}, {}
    for number, article in enumerate(json.loads(path.read_text())["data"]):
        paragraphs = article["paragraphs"]
        for place, paragraph in enumerate(paragraphs):
            corpus[f"{number}-{place}"] = article["title"].replace("_", " "), paragraph["context"]
            for question in paragraph["qas"]:
                queries[question["id"]] = question["question"].strip()
                qrels[question["id"]] = {f"{number}-{(place + 1) % len(paragraphs)}": 1, f"{number}-{place}": 2}
    return corpus, queries, qrels


def trec_eval(qrels, queries, documents, scores, ignore_identical_ids=True):
    """The metrics of the whole matrix of `scores`, which has a row for each of the ids `queries`."""
    import pytrec_eval

    run = {
        query: dict(zip(documents, map(float, row), strict=True)) for query, row in zip(queries, scores, strict=True)
    }
    if ignore_identical_ids:
        for query, hits in run.items():
            hits.pop(query, None)
    rows = (
        pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.1,10,100", "recip_rank"}).evaluate(run).values()
    )
    return {
        "ndcg@10": fmean(row["ndcg_cut_10"] for row in rows),
        **{f"recall@{cutoff}": fmean(row[f"recall_{cutoff}"] for row in rows) for cutoff in (1, 10, 100)},
        "mrr@10": fmean(row["recip_rank"] if row["recip_rank"] > 1 / 10.5 else 0 for row in rows),
        "records": len(rows),
        "documents": len(documents),
    }
