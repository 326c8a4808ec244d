"""`evaluate task=retrieval` against sentence-transformers and trec_eval, and its memory as the corpus grows.

    python -m benchmarks.retrieval parity SQUAD.json [--model NAME]
    python -m benchmarks.retrieval memory [--documents N ...]

`memory` has 1,000 queries, and documents of 600 bytes. Its encoder only hashes each text, so the figure is that of
reading and searching: the most resident memory beyond what a new process had after its imports.
"""

import argparse
import hashlib
import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.streaming_memory import report_peak
from launch.commands.scoring import score_eval
from pipeline.config.load import load_config
from tests.beir import from_squad, trec_eval, write_beir
from training.inference.load_model import Trained, load_trained
from training.models.text_encoder import TextEncoder


class Hashing(torch.nn.Module, TextEncoder):
    vector_width = 64

    def __init__(self) -> None:
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def text_vectors(self, texts, tokenizer):
        hashes = b"".join(hashlib.blake2b(text[:20]).digest() for text in texts)
        return torch.tensor(np.frombuffer(hashes, np.int8).reshape(-1, self.vector_width))


def parity(squad: Path, model: str, folder: Path) -> None:
    from sentence_transformers import SentenceTransformer

    write_beir(folder, *(task := from_squad(squad)))
    corpus, queries, qrels = task
    ours = score_eval(load_trained(model), ["task=retrieval", f"valid_file={folder}"])
    peer = SentenceTransformer(model, device="cpu")
    documents = peer.encode_document(list(map(" ".join, corpus.values())))
    theirs = trec_eval(qrels, queries, corpus, peer.similarity(peer.encode_query(list(queries.values())), documents))
    for name, value in ours.items():
        print(f"{name:12}{value:14.6f}{theirs[name]:14.6f}")


def memory(documents: int, folder: Path) -> None:
    def text(number: int) -> str:
        return f"{number:020}" + " text" * 116

    def score() -> None:
        assert score_eval(trained, ["task=retrieval", f"valid_file={folder}"])["recall@1"] == 1

    chosen, trained = range(0, documents, documents // 1000), Trained(load_config("bert", []), 0, Hashing(), None)
    queries, qrels = {f"q{one}": text(one) for one in chosen}, {f"q{one}": {f"d{one}": 1} for one in chosen}
    write_beir(folder, ((f"d{number}", text(number)) for number in range(documents)), queries, qrels)
    title = f"{documents:,} documents in {(folder / 'corpus.jsonl').stat().st_size / 1e6:,.0f} MB"
    (process := multiprocessing.get_context("fork").Process(target=partial(report_peak, title, score))).start()
    process.join()
    if process.exitcode:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    (scoring := commands.add_parser("parity")).add_argument("squad", type=Path)
    scoring.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    commands.add_parser("memory").add_argument("--documents", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.command == "parity":
            parity(options.squad, options.model, Path(folder))
        else:
            for documents in options.documents:
                memory(documents, Path(folder))


if __name__ == "__main__":
    main()
