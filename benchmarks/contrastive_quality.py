"""How far 400 steps of `contrastive` on plain text lift a small BERT's retrieval on articles that it has not seen.

    python benchmarks/contrastive_quality.py 'wikipedia-0[0-3].jsonl.gz' 'wikipedia-1[01].jsonl.gz' OUTPUT [KEY=VALUE…]

Each held-out article gives one query and one document to each of two tasks. In `sentence`, a sentence must find the
rest of its paragraph, and shares no span with it. In `title`, an article's title must find a paragraph other than its
first. The controls are the mean of the same model's states before the training, and the cosine of TF-IDF vectors.
The same command scores a finished run again.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from contrastive_pairs import articles, sentence_pairs
from sklearn.feature_extraction.text import TfidfVectorizer

import maskwright

MODEL = "google/bert_uncased_L-2_H-128_A-2"


def tasks_of(held_out: str) -> dict[str, list[tuple[str, str]]]:
    tasks: dict[str, list[tuple[str, str]]] = {"sentence": [], "title": []}
    for article in articles(held_out):
        tasks["sentence"] += sentence_pairs(article)[:1]
        later = sentence_pairs(article | {"text": article["text"].partition("\n")[2]})
        tasks["title"] += [(article["title"], passage) for _, passage in later[:1]]
    return tasks


def write_task(folder: Path, pairs: list[tuple[str, str]]) -> Path:
    (folder / "qrels").mkdir(parents=True, exist_ok=True)
    for name, texts in zip(("queries", "corpus"), zip(*pairs, strict=True), strict=True):
        lines = (json.dumps({"_id": f"{name}-{number}", "text": text}) + "\n" for number, text in enumerate(texts))
        (folder / f"{name}.jsonl").write_text("".join(lines))
    rows = "".join(f"queries-{number}\tcorpus-{number}\t1\n" for number in range(len(pairs)))
    (folder / "qrels" / "test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{rows}")
    return folder


def lexical_recall(pairs: list[tuple[str, str]]) -> float:
    queries, passages = zip(*pairs, strict=True)
    words = TfidfVectorizer(sublinear_tf=True).fit(passages)
    best = (words.transform(queries) @ words.transform(passages).T).toarray().argmax(1)
    return float(np.mean(best == np.arange(len(pairs))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("held_out")
    parser.add_argument("output", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    settings = {"model.init_from": MODEL, "corpus": options.corpus, "train.steps": 400, "wandb.mode": "disabled"}
    settings |= dict(setting.split("=", 1) for setting in options.settings)
    export = maskwright.run("contrastive", settings, output=options.output / "run")
    models = maskwright.load(settings["model.init_from"]), maskwright.load(export)
    print("| Task | Queries | Recall@1 before | After | Standard error | nDCG@10 before | After | TF-IDF's recall@1 |")
    print("|---" * 8 + "|")
    for name, pairs in tasks_of(options.held_out).items():
        folder = write_task(options.output / name, pairs)
        before, after = (model.evaluate(task="retrieval", valid_file=folder) for model in models)
        error = math.sqrt(after["recall@1"] * (1 - after["recall@1"]) / len(pairs))
        figures = before["recall@1"], after["recall@1"], error, before["ndcg@10"], after["ndcg@10"]
        print(f"| {name} | {len(pairs):,} | {' | '.join(f'{one:.3f}' for one in (*figures, lexical_recall(pairs)))} |")


if __name__ == "__main__":
    main()
