"""Made-up files under the names that the docs' commands use."""

import gzip
import json
import random
import string

from tests.beir import made_up, write_beir
from tests.support import PER_RECIPE, jsonl, make_texts
from tests.tasks import WORDS, rows_of


def _table(rows):
    return "".join("\t".join(map(str, cells)) + "\n" for cells in [rows[0], *(row.values() for row in rows)])


def _lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def corpus_text():
    """With enough rare words to fill the recipes' own vocabularies."""
    draw = random.Random(0)

    def rare_words():
        return " ".join("".join(draw.choices(string.ascii_lowercase, k=9)) for _ in range(15)).capitalize() + "."

    return jsonl([f"{text} {rare_words()} {rare_words()} {rare_words()}" for text in make_texts(300)])


def write_files(folder):
    text, sentences = corpus_text().decode(), [row["text"] for row in rows_of("classify", 200)]
    labelled = [{"text": one, "label": number % 2} for number, one in enumerate(sentences[:80])]
    pairs = [row | {"label": number % 3} for number, row in enumerate(rows_of("pairs", 300))]
    choices = [{"prompt": one, "option0": WORDS[0], "option1": WORDS[1], "label": 0} for one in sentences[:4]]
    tags = [zip(row["tokens"], row["tags"], strict=True) for row in rows_of("tag", 24)]
    tagged, scored = ["".join(f"{word}\t{tag}\n" for word, tag in one) for one in tags], rows_of("regress", 16)
    questions = [f"{'AB'[number % 2] * 3}:x {one}\n" for number, one in enumerate(sentences)]
    contents = {
        "wiki/a.jsonl.gz novels/a.jsonl.gz corpus/wikipedia-00.jsonl.gz my-text/a.jsonl texts/a.jsonl": text,
        "held-out.jsonl text.jsonl": jsonl(make_texts(5, seed=1)).decode(),
        "train.tsv sst-2/train.tsv": _table(labelled[:40]),
        "dev.tsv test.tsv sst-2/dev.tsv": _table(labelled[40:]),
        "new.txt reviews.txt val.en test_2016.en val.de test_2016.de": "".join(f"{one}\n" for one in sentences[:4]),
        "train.en train.de train.en.gz train.de.gz": "".join(f"{one}\n" for one in sentences[4:]),
        "snli/train.tsv": _table(pairs[:240]),
        "snli/dev.tsv": _table(pairs[240:]),
        "sts-b/train.tsv": _table(scored[:8]),
        "sts-b/dev.tsv": _table(scored[8:]),
        "qa/train.jsonl": _lines(rows_of("rank", 4)),
        "pairs.jsonl": _lines([{"query": one, "positive": one[::-1], "negatives": []} for one in sentences]),
        "codah/dev.tsv": _table(choices),
        "exams/dev.jsonl": _lines([{"question": make_texts(1)[0]}]),
        "trec/train.txt": "".join(questions[:160]),
        "trec/test.txt": "".join(questions[160:]),
        "wnut17/train.conll": "\n".join(tagged[:12]),
        "wnut17/dev.conll": "\n".join(tagged[12:]),
        "SimLex-999.txt wordsim353.txt": "".join(f"{WORDS[i]}\t{WORDS[-i]}\t{i}\n" for i in range(1, 20)),
        "bert.yaml": "{recipe: bert, corpus: wiki, output: runs/from-file}",
        # The guides' own, for 64 GPUs, are in test_submit.py.
        "bert-large.yaml": "{recipe: bert, corpus: wiki, output: runs/bert-large, launch: {backend: local}}",
    }
    if graph := PER_RECIPE.get("ernie-thu"):
        contents["triples.tsv fb15k-237/train.tsv.gz"] = graph["objective.triples"].read_text()
        contents["names.tsv fb15k-237/entity2text.txt"] = graph["objective.entity_names"].read_text()
    write_beir(folder / "scifact", *made_up(20))
    for names, content in contents.items():
        for path in (folder / name for name in names.split()):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
