"""The commands that look into a run, or stop it."""

import json
from typing import Annotated

import typer

from launch.cli.arguments import AsJson, Run, example, output_path
from pipeline.errors import InputError
from pipeline.io.paths import place

app = typer.Typer()


@app.command(epilog=example("logs runs/wiki --follow"))
def logs(
    run: Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the jobs end.")] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Show the output of the process with this rank.")] = None,
) -> None:
    """Show the logs of a run's jobs."""
    from launch.cluster.job_control import read_log
    from launch.commands.status import status_of
    from pipeline.messages import printable

    for text in read_log(run, rank, follow):
        print(printable(text), end="", flush=True)
    if (state := status_of(run, for_terminal=True))["state"] == "dead" and state["message"]:
        print(printable(f"The job's last output was:\n{state['message']}"))


@app.command(epilog=example("cancel runs/wiki"))
def cancel(run: Run) -> None:
    """Save a checkpoint and stop the jobs of a run or a comparison."""
    from launch.cluster.job_control import cancel, runs_in

    for one in runs_in(run):
        cancel(one)


@app.command(epilog=example("status runs/wiki"))
def status(run: Run, as_json: AsJson = False) -> None:
    """Show a run's state, step, loss and speed."""
    from launch.commands.status import describe_status, status_of
    from pipeline.messages import printable

    state = status_of(run, for_terminal=True)
    lines = (f"{name:16}{value}" for name, value in describe_status(state).items())
    print(json.dumps(state) if as_json else printable("\n".join(lines)))


@app.command(epilog=example("report runs/wiki output=wiki.html"))
def report(
    run: Run,
    output: Annotated[str | None, typer.Argument(metavar="[output=FILE]", help="Default: RUN/report.html.")] = None,
) -> None:
    """Write one HTML page with a run's curves, events, data and examples."""
    from launch.commands.report.run import write_report

    print(write_report(run, output_path(output, "FILE") or (place(run) / "report.html").absolute()))


@app.command(epilog=example("sync runs/wiki --follow"))
def sync(
    run: Run, follow: Annotated[bool, typer.Option("--follow", help="Keep sending until training ends.")] = False
) -> None:
    """Send a run's metrics to Weights & Biases, from a machine that can reach it."""
    from launch.commands.sync import sync_run

    print(sync_run(run, follow))


@app.command(epilog=example("inspect runs/wiki --rows 3"))
def inspect(
    run: Run,
    rows: Annotated[
        int | None,
        typer.Option(min=1, help="How many examples or documents to show. Default: 5, or all with --json or --step."),
    ] = None,
    pass_number: Annotated[
        int | None, typer.Option("--pass", min=0, help="The pass over the data, counted from 0. It need not be stored.")
    ] = None,
    phase: Annotated[int | None, typer.Option(min=1, help="The training phase, counted from 1.")] = None,
    step: Annotated[int | None, typer.Option(min=1, help="Show this step's global batch.")] = None,
    before_rollback: Annotated[
        int | None,
        typer.Option(min=1, help="With --step, show the batch as it was before this rollback, counted from 1."),
    ] = None,
    valid: Annotated[bool, typer.Option("--valid", help="Show validation examples.")] = False,
    documents: Annotated[bool, typer.Option("--documents", help="Show the stored documents.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show examples as the model receives them."""
    from launch.commands.inspect import show_documents, show_examples, show_step
    from pipeline.shards.dataset import Dataset

    limit = rows or (None if as_json else 5)
    if documents and (valid or phase or pass_number is not None):
        raise InputError(
            "--documents shows the whole store, so --valid, --phase and --pass have no effect. Remove them."
        )
    if step and (documents or valid or phase or pass_number is not None):
        raise InputError("--step decides the examples alone. Remove --documents, --valid, --phase and --pass.")
    if before_rollback and not step:
        raise InputError("--before-rollback has no effect without --step. Add it.")
    if step:
        show_step(run, step, before_rollback, rows, as_json)
    elif documents:
        show_documents(run, limit, as_json)
    else:
        dataset = Dataset("valid" if valid else "train", (phase or 1) - 1)
        show_examples(run, dataset, pass_number or 0, limit, as_json)


@app.command(epilog=example("verify runs/wiki"))
def verify(run: Run, as_json: AsJson = False) -> None:
    """Check a run's shards and checkpoints, and audit its examples."""
    from launch.commands.verify import show_verification

    show_verification(run, as_json)
