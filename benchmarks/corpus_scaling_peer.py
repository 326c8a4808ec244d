"""datatrove's side of corpus_scaling.py, which starts it with a Python that has datatrove.

It follows datatrove's own examples with their defaults. It is spared shuffling, and writing the text that it keeps.
"""

import argparse
import json
import time
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup.minhash import (
    MinhashConfig,
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupFilter,
    MinhashDedupSignature,
)
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a folder of JSONL files")
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("output", type=Path)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--minhash", action="store_true")
    arguments = parser.parse_args()
    output, workers, config = arguments.output, arguments.workers, MinhashConfig()
    signatures, buckets, removals, tokens = (str(output / name) for name in ("signatures", "buckets", "ids", "tokens"))

    # For each stage, its steps and its tasks. One task for each worker loads the tokenizer least often.
    stages, filters = {}, []
    if arguments.minhash:
        stages["signatures"] = [JsonlReader(arguments.corpus), MinhashDedupSignature(signatures, config)], workers
        stages["buckets"] = [MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets
        stages["clusters"] = [MinhashDedupCluster(buckets, removals, config=config)], 1
        filters.append(MinhashDedupFilter(removals))
    tokenise = DocumentTokenizer(tokens, arguments.tokenizer, eos_token="[SEP]", shuffle_documents=False)
    stages["tokenising"] = [JsonlReader(arguments.corpus), *filters, tokenise], workers

    seconds = {}
    for name, (steps, tasks) in stages.items():
        started = time.perf_counter()
        logs = str(output / "logs" / name)
        LocalPipelineExecutor(steps, tasks=tasks, workers=min(workers, tasks), logging_dir=logs).run()
        seconds[name] = time.perf_counter() - started
    documents = sum(path.stat().st_size // 8 for path in Path(tokens).glob("*.ds.index"))
    count = sum(int(path.read_text().split("\n")[1]) for path in Path(tokens).glob("*.ds.metadata"))
    (output / "result.json").write_text(json.dumps({"documents": documents, "tokens": count, "stages": seconds}))


if __name__ == "__main__":
    main()
