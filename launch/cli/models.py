"""The commands that export, use and compare trained models."""

import json
from dataclasses import replace
from typing import Annotated, Literal

import typer

from launch.cli.arguments import AsJson, Model, Overrides, Step, example, output_path
from pipeline.errors import Failure, InputError
from pipeline.io.paths import place

app = typer.Typer()


@app.command(epilog=example("export runs/wiki output=models/wiki"))
def export(
    model: Model,
    output: Annotated[
        str | None,
        typer.Argument(metavar="[output=FOLDER]", help="Default: MODEL/export, or MODEL/export-data with --data."),
    ] = None,
    step: Step = None,
    dtype: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"] | None,
        typer.Option(help="The dtype of the weights. Default: the run's export.dtype."),
    ] = None,
    shard_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The largest file of weights, such as 2GB. Default: the run's, or 5GB."),
    ] = None,
    data: Annotated[bool, typer.Option("--data", help="Write a run's examples as Parquet, not its model.")] = False,
    passes: Annotated[
        int | None, typer.Option(min=1, help="With --data, how many stored passes to write. Default: all.")
    ] = None,
) -> None:
    """Export a model for transformers or as word vectors, or examples for other trainers."""
    from pipeline.hub.given_model import is_run_or_export

    if data and step is not None:
        raise InputError("--data reads no checkpoint, so --step has no effect. Remove it.")
    if data and (dtype or shard_size):
        raise InputError("--data writes no weights, so --dtype and --shard-size have no effect. Remove them.")
    if passes and not data:
        raise InputError("--passes has no effect without --data. Add it.")
    if not output and not is_run_or_export(place(model)):
        raise InputError(f"{model} is not a run folder, so there is no place for its export. Add output=FOLDER.")
    folder = output_path(output, "FOLDER") or place(model) / ("export-data" if data else "export")
    if data:
        from launch.commands.data_export.folder import export_data

        export_data(model, folder, passes)
    else:
        from launch.stages import export_stage
        from pipeline.config.load import open_run
        from pipeline.run.files import has_run
        from training.inference.load_model import Trained, with_trained

        chosen = export_stage.chosen_form(dtype, shard_size)

        def write(trained: Trained) -> None:
            trained = replace(trained, config=trained.config.updated("export", **chosen))
            export_stage.export(trained, folder, open_run(model)[1] if has_run(place(model)) else None)

        with_trained(model, step, write)
    print(folder)


@app.command(epilog=example("fill-mask runs/wiki 'Paris is the [MASK] of France.'"))
def fill_mask(
    model: Model,
    texts: Annotated[list[str], typer.Argument(metavar="TEXT...", help="Texts, each with at least one [MASK].")],
    top_k: Annotated[int, typer.Option(min=1, help="How many candidates to show for each mask.")] = 5,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Predict the masked tokens of a text."""
    from launch.display import show_filled
    from training.inference.fill_mask import fill_masks
    from training.inference.load_model import load_trained

    for result in fill_masks(load_trained(model, step), texts, top_k):
        if as_json:
            print(json.dumps(result))
        else:
            show_filled(result)


@app.command(epilog=example("generate runs/wiki 'The river' --temperature 0.8"))
def generate(
    model: Model,
    prompts: Annotated[list[str], typer.Argument(metavar="PROMPT...", help="A text to continue, or a source text.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="The maximum number of tokens to generate.")] = 50,
    temperature: Annotated[float | None, typer.Option(help="Sample at this temperature.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample among the k likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Use nucleus sampling, up to this cumulative probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Sample with this seed. Default: 0.")] = None,
    beams: Annotated[int, typer.Option(min=1, help="The number of beams for beam search.")] = 1,
    length_penalty: Annotated[
        float | None, typer.Option(help="Rank beams by log-probability / length ** this. Default: 1.")
    ] = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Generate text by greedy decoding, sampling or beam search."""
    from launch.commands.generate import GenerationOptions

    options = GenerationOptions(temperature, top_k, top_p, seed, beams, length_penalty)

    from pipeline.messages import printable
    from training.inference.generation.text import generate_texts
    from training.inference.load_model import load_trained

    for result in generate_texts(load_trained(model, step).on_best_device(), prompts, max_tokens, options.search()):
        print(json.dumps(result) if as_json else printable(result["whole"]))


@app.command(epilog=example("finetune runs/wiki task=classify train_file=train.tsv output=runs/task"))
def finetune(
    model: Model,
    overrides: Overrides = None,
    submits: Annotated[bool, typer.Option("--submit", help="Queue it as `submit` does, and do not wait.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model on a labelled task.

    \b
    task=classify  A class for a text or a pair of texts
    task=regress   A score for a text or a pair of texts
    task=choice    The right one of several options
    task=rank      An order of candidates for a query
    task=tag       A tag for each word
    task=span      The answer to a question, within a passage
    task=seq2seq   A target text for a source text
    """
    from launch.commands.finetune import finetune, finetuning_configs
    from launch.commands.submit import submit
    from launch.display import show_figures

    if submits and as_json:
        raise InputError("--json has no effect with --submit. The scores will be in scores.json in the run folder.")
    configs = finetuning_configs(model, overrides or [])
    if submits:
        for config in configs:
            print(submit(config, None, False, None), end="")
    else:
        show_figures(finetune(configs), as_json)


@app.command(epilog=example("evaluate runs/task valid_file=test.tsv"))
def evaluate(
    model: Model,
    settings: Overrides = None,
    memory: Annotated[
        int | None, typer.Option(min=0, help="The memory length in tokens. Default: as in training.")
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="The maximum number of examples to evaluate.")] = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Score a model or a linear probe on a task's valid_file=PATH, or measure its loss on corpus=PATH."""
    from launch.commands.evaluate import evaluate_model
    from launch.display import show_figures

    show_figures(evaluate_model(model, settings or [], step, memory, rows), as_json)


@app.command(epilog=example("predict runs/task reviews.csv output=answers.jsonl"))
def predict(
    model: Model,
    settings: Annotated[
        list[str],
        typer.Argument(metavar="FILE [KEY=VALUE]...", help="The input file, and settings such as output=FILE.jsonl."),
    ],
    step: Step = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, as it always does.")] = False,
) -> None:
    """Write a prediction for each record of a file, as JSON lines."""
    from launch.commands.predict import write_predictions
    from training.inference.load_model import load_trained

    for line in write_predictions(load_trained(model, step).on_best_device(), settings):
        print(line)


@app.command(epilog=example("embed runs/wiki corpus=texts.jsonl output=vectors.npy"))
def embed(
    model: Model,
    settings: Annotated[
        list[str],
        typer.Argument(
            metavar="corpus=PATH output=FILE", help="The texts to embed, and a .parquet or .npy file to write."
        ),
    ],
    layers: Annotated[
        str | None, typer.Option(help="Layers to concatenate, such as -1,-2. Layer 0 is the embeddings. Default: -1.")
    ] = None,
    pool: Annotated[
        Literal["mean", "max", "cls", "none"] | None,
        typer.Option(help="How to pool the tokens; `none` keeps a vector for each. Default: the model's way, or mean."),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="The name of the model's prompt to put before each text: query, passage…")
    ] = None,
    prefix: Annotated[str | None, typer.Option(help="A text to put before each text, in place of a prompt.")] = None,
    step: Step = None,
) -> None:
    """Write an embedding for each document, or for each token."""
    from launch.commands.arguments import layer_numbers

    numbers = layer_numbers(layers)

    from launch.commands.embed import embed_corpus

    print(embed_corpus(model, settings, numbers, pool, step, prompt, prefix))


@app.command(epilog=example("compare bert gpt2 corpus=wiki output=runs/which budget.tokens=2M"))
def compare(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG... [KEY=VALUE]...",
            help="Recipes or YAML files, and shared settings. Quote a variant: 'bert objective.masking=word'.",
        ),
    ],
    submits: Annotated[bool, typer.Option("--submit", help="Queue each run as `submit` does, and follow.")] = False,
    as_json: AsJson = False,
) -> None:
    """Pretrain several methods at one budget, and score each on your tasks."""
    from dataclasses import asdict

    from launch.commands.compare import command, table
    from pipeline.messages import printable

    results = command.compare(arguments, submits)
    print(json.dumps(asdict(results)) if as_json else printable(table.as_markdown(results)).rstrip())
    if results.failures:
        raise Failure(f"These failed: {', '.join(results.failures)}. Once fixed, the same command goes on.")
