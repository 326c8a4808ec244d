"""Whether the stored ids are those of `tokenizers`, for every document of some corpora.

    python -m benchmarks.tokenizer_parity 'corpus/en/*.jsonl.gz' 'corpus/zh/*.jsonl.gz'

The corpora are gzipped JSONL. The `.py` files of Python's standard library are added as source code.
"""

import argparse
import glob
import hashlib
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import orjson
import tokenizers
from huggingface_hub import hf_hub_download

from benchmarks.preprocess_peers import public_tokenizers, texts_of
from benchmarks.preprocess_speed import maskwright, measure
from pipeline.run.folder import RunFolder
from pipeline.shards.manifest import Manifest


def source_code() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts]
    return [path.read_text(errors="replace") for path in paths]


def stored_ids(root: Path) -> dict[int, np.ndarray]:
    """Each document's ids, by the hash of its text."""
    run = RunFolder(root, root / "data", root)
    stores = [shard.open(run.shards) for shard in Manifest.of(run).shards]
    return {text_hash: one.tokens[row] for one in stores for row, text_hash in enumerate(one.text_hash.tolist())}


def compare(texts: list[str], oracle: tokenizers.Tokenizer, stored: dict[int, np.ndarray]) -> Counter[str]:
    """A unigram model in `tokenizers` reads the text `</s>` as that special token, which Maskwright never does."""
    specials = {token: added.content for token, added in oracle.get_added_tokens_decoder().items() if added.special}
    counts = Counter({"equal": 0, "differ": 0})
    for first in range(0, len(texts), 100):
        batch = texts[first : first + 100]
        for text, theirs in zip(batch, oracle.encode_batch_fast(batch, add_special_tokens=False), strict=True):
            ours = stored.get(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little"), [])
            if np.array_equal(ours, theirs.ids):
                counts["equal"] += 1
            else:
                is_spelled = any(specials[token] in text for token in specials.keys() & theirs.ids)
                counts["spell a special token" if is_spelled else "differ"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", help="globs of gzipped JSONL files with a `text` field")
    parser.add_argument("--also", nargs="*", default=["google-t5/t5-small"], help="further tokenizers on the hub")
    arguments = parser.parse_args()
    corpora = {one: [text for file in sorted(glob.glob(one)) for text in texts_of(file)] for one in arguments.corpora}
    corpora["source code"] = [text for text in source_code() if text.strip()]
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        with (work / "all.jsonl").open("wb") as lines:
            lines.writelines(orjson.dumps({"text": text}) + b"\n" for texts in corpora.values() for text in texts)
        files = {name: str(path / "tokenizer.json") for name, path in public_tokenizers(work).items()}
        files |= {name: hf_hub_download(name, "tokenizer.json") for name in arguments.also}
        for number, (name, file) in enumerate(files.items()):
            settings = [f"corpus={work}/all.jsonl", f"output={work}/{number}", f"tokenizer.pretrained={file}"]
            measure([maskwright(), "preprocess", "llama", *settings])
            oracle, stored = tokenizers.Tokenizer.from_file(file), stored_ids(work / str(number))
            oracle.encode_special_tokens = True  # A text that spells a special token is text.
            for title, texts in corpora.items():
                counts = compare(texts, oracle, stored)
                print(f"{name}, {title}:", ", ".join(f"{count:,} {kind}" for kind, count in counts.items()), flush=True)
                failed |= counts["differ"] > 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
