"""The peak memory of importing, exporting and loading a model, against its size and that of its largest tensor.

    python benchmarks/streaming_memory.py [--before CHECKOUT] [--bucket s3://bucket/run]

The model is a random Llama in bf16 with SmolLM2's tokenizer. Each step runs in a new process, and its figure is the
most resident memory beyond what that had after its imports. `--before` also measures another checkout.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from launch import cli
from pipeline.config.load import load_config
from pipeline.config.render import as_yaml
from pipeline.io.paths import copy_file, place, remove
from pipeline.io.storage import StoredFile, write_text
from pipeline.run.folder import RunFolder
from pipeline.tokenizer.folder import tokenizer_digest
from training.checkpoints.folder import MARKER_NAME, CheckpointMarker, step_folder
from training.checkpoints.warm_start import bring_initial
from training.distributed.parallel_config import ParallelConfig
from training.inference.load_model import load_trained
from training.progress import Progress

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "vocab_size": 49152}


def save_model(folder: Path, layers: int) -> None:
    import torch
    import transformers

    with torch.device("meta"):
        config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers, tie_word_embeddings=True)
        model = transformers.LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    noise = 0.02 * torch.randn(SHAPE["hidden_size"])
    for parameter in model.parameters():
        parameter.data.view(-1, len(noise)).copy_(noise)
    model.save_pretrained(folder, max_shard_size="300MB")
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    sizes = [parameter.numel() for parameter in model.parameters()]
    print(
        f"{sum(sizes):,} parameters. In fp32: {sum(sizes) / 250e3:,.0f} MB, of which {max(sizes) / 250e3:.0f} in one."
    )


def save_checkpoint(model: str, output: str, scratch: Path) -> None:
    """Gives the run a checkpoint of its starting weights, in one part."""
    from safetensors.torch import load_file, save_file

    config = load_config(None, [f"model.init_from={model}", f"output={output}"])
    run = RunFolder.of(config)
    write_text(run.config, as_yaml(config))
    copy_file(run.initial / "model.safetensors", initial := scratch / "initial.safetensors")
    save_file(
        {f"weight/{name}": one for name, one in load_file(initial).items()}, part := scratch / "part-0.safetensors"
    )
    layout = ParallelConfig(device="cpu", processes=1, zero=0, precision="fp32", micro_batch_size=1)
    files, tokenizer = [StoredFile.describe(part, part.name)], tokenizer_digest(run.tokenizer)
    marker = CheckpointMarker(
        config=config, data="", tokenizer=tokenizer, layout=layout, progress=Progress(step=1), files=files
    )
    marker.save(step_folder(run, 1) / MARKER_NAME)
    copy_file(part, step_folder(run, 1) / part.name)


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def import_model(model: str, output: str) -> None:
    bring_initial(load_config(None, [f"model.init_from={model}", f"output={output}"]))


def report_peak(title: str, step: Callable[[], object]) -> None:
    before = megabytes("VmRSS")
    step()
    print(f"  {title}: {megabytes('VmHWM') - before:,.0f} MB", flush=True)


def measure(model: str, output: str) -> None:
    import launch.stages.export_stage  # noqa: F401  So that its imports do not count.

    for work in (
        partial(report_peak, "import", partial(import_model, model, output)),
        partial(save_checkpoint, model, output, Path(model).parent),
        partial(report_peak, "export in bf16", partial(cli.models.export, output, dtype="bf16")),
        partial(report_peak, "load", partial(load_trained, f"{output}/export")),
    ):
        (process := multiprocessing.get_context("fork").Process(target=work)).start()
        process.join()
        if process.exitcode:
            sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=21)
    parser.add_argument("--before", help="another checkout, to measure as well")
    parser.add_argument("--bucket", help="a place in object storage that does not exist yet, to keep a run there too")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure)
        return
    if options.bucket and place(options.bucket).exists():
        parser.error(f"{options.bucket} exists.")
    with tempfile.TemporaryDirectory() as scratch:
        save_model(model := Path(scratch, "model"), options.layers)
        here, disk = str(Path(__file__).resolve().parents[1]), f"{scratch}/run"
        for checkout, output in ((here, disk), (options.before, disk), (here, options.bucket)):
            if checkout and output:
                print(f"{checkout}, with the run at {output}:", flush=True)
                environment = os.environ | {"PYTHONPATH": checkout, "MASKWRIGHT_CACHE_DIR": f"{scratch}/cache"}
                subprocess.run([sys.executable, __file__, "--measure", model, output], env=environment, check=True)
                remove(place(output))


if __name__ == "__main__":
    main()
