"""The other sides of preprocess_speed.py, each a command that imports only what it needs, and their tokenizers."""

import glob
import json
import os
import sys
import tempfile
import time
from collections import Counter
from functools import cache, partial
from itertools import chain
from multiprocessing import Pool
from pathlib import Path

SEQ_LEN = 512
ON_THE_HUB = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M",
    "BERT": "google-bert/bert-base-uncased",
}
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def public_tokenizers(work: Path) -> dict[str, Path]:
    """Saves each tokenizer in a folder. Llama 3's own is gated, so GPT-2's vocabulary stands behind its pattern."""
    import tokenizers
    from huggingface_hub import hf_hub_download
    from tokenizers import pre_tokenizers

    folders = {name: work / name for name in (*ON_THE_HUB, "Llama-3-style")}
    for name, repository in ON_THE_HUB.items():
        for file in ("tokenizer.json", "tokenizer_config.json", "config.json"):
            folders[name].mkdir(exist_ok=True)
            (folders[name] / file).write_bytes(Path(hf_hub_download(repository, file)).read_bytes())
    styled = tokenizers.Tokenizer.from_file(str(folders["GPT-2"] / "tokenizer.json"))
    split = pre_tokenizers.Split(tokenizers.Regex(LLAMA3_PATTERN), "isolated")
    styled.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    styled.model.ignore_merges = True
    folders["Llama-3-style"].mkdir()
    styled.save(str(folders["Llama-3-style"] / "tokenizer.json"))
    return folders


def texts_of(file: str) -> list[str]:
    """Read with the libraries that Maskwright reads with, which are the fastest that we know."""
    import orjson
    from isal import igzip

    with igzip.open(file) as stream:
        return [orjson.loads(line)["text"] for line in stream.read().splitlines()]


@cache
def loaded(library: str, folder: str):
    module = __import__(library)
    load = module.Tokenizer.from_file if library == "tokenizers" else module.Tokenizer
    return load(f"{folder}/tokenizer.json")


def seconds_in_tokenizers(folder: str, file: str) -> float:
    tokenizer, texts = loaded("tokenizers", folder), texts_of(file)
    started = time.perf_counter()
    tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return time.perf_counter() - started


def run_tokenizers(files: list[str], folder: str, workers: int, _work: str) -> None:
    """Prints the seconds of encoding for each copy of the corpus, as if the processes had shared them perfectly."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    by_copy = Counter()
    with Pool(workers) as pool:
        for file, seconds in zip(files, pool.map(partial(seconds_in_tokenizers, folder), files, 1), strict=True):
            by_copy[Path(file).name.partition("-")[0]] += seconds / workers
    print(json.dumps(list(by_copy.values())))


def call_gigatoken(folder: str, file: str) -> None:
    list(map(loaded("gigatoken", folder).encode, texts_of(file)))  # This is faster than its `encode_batch`.


def run_gigatoken(files: list[str], folder: str, workers: int, _work: str) -> None:
    """It keeps no ids, and writes nothing."""
    with Pool(workers) as pool:
        pool.map(partial(call_gigatoken, folder), files, 1)


def run_datasets(files: list[str], folder: str, workers: int, work: str) -> None:
    """The way of transformers' `run_mlm.py`, keeping only the ids, which spares it work."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def tokenise(batch):
        return tokenizer(batch["text"], return_attention_mask=False, return_token_type_ids=False)

    def group(batch):
        ids = list(chain.from_iterable(batch["input_ids"]))
        return {"input_ids": [ids[start : start + SEQ_LEN] for start in range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)]}

    with tempfile.TemporaryDirectory(dir=work) as scratch:
        data = datasets.load_dataset("json", data_files=files, split="train", cache_dir=scratch, num_proc=workers)
        data = data.map(tokenise, batched=True, num_proc=workers, remove_columns=data.column_names)
        data.map(group, batched=True, num_proc=workers)


if __name__ == "__main__":
    peer, corpus, tokenizer_folder, processes, work_folder = sys.argv[1:]
    run = {"tokenizers": run_tokenizers, "gigatoken": run_gigatoken, "datasets": run_datasets}[peer]
    run(sorted(glob.glob(corpus)), tokenizer_folder, int(processes), work_folder)
