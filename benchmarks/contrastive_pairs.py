"""Queries and passages from Wikipedia articles, for the benchmarks of `contrastive`."""

import glob
import gzip
import json
import random
import re
from collections.abc import Iterator

_FEWEST_SENTENCES, _FEWEST_WORDS = 4, 8


def articles(pattern: str) -> Iterator[dict[str, str]]:
    for path in sorted(glob.glob(pattern)):
        with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
            yield from map(json.loads, file)


def sentence_pairs(article: dict[str, str]) -> list[tuple[str, str]]:
    """From each longer paragraph a random sentence, and the paragraph without it. They come in a random order."""
    draw, pairs = random.Random(article["id"]), []
    for paragraph in article["text"].split("\n"):
        sentences = re.split(r"(?<=[a-z0-9)\"][.!?]) (?=[A-Z])", paragraph)
        fitting = [place for place, one in enumerate(sentences) if len(one.split()) >= _FEWEST_WORDS]
        if len(sentences) >= _FEWEST_SENTENCES and fitting:
            pairs.append((sentences.pop(draw.choice(fitting)), " ".join(sentences)))
    return draw.sample(pairs, len(pairs))
