"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import os
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from launch.cli import machines, models, runs, starting
from launch.cluster.processes import DRIVER_DEFAULTS, DRIVER_MODULE, standing_by
from launch.cluster.ranks import Rank, refuse_copies, serves_rank_zero
from launch.entry import run_as_program
from pipeline.errors import Failure as Failure
from pipeline.errors import InputError as InputError
from pipeline.io.paths import place as place

app = typer.Typer(
    help="Pretrain a language model from raw text. Start with `maskwright demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (starting, runs, models, machines):
    app.add_typer(commands.app)

# Under another launcher, the copies of these commands work together, and those of the next ones only read.
_SHARED_BY_RANKS = ("run", "preprocess", "train", "fork", "finetune", "doctor")
_HARMLESS = ("recipes", "plan", "logs", "status", "cancel", "inspect", "verify", "fill-mask", "generate")


def _print_version(wanted: bool) -> None:
    if wanted:
        from pipeline import __version__

        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    # DeepSpeed's launcher and torch.distributed.launch add it. Both also set LOCAL_RANK.
    local_rank: Annotated[int | None, typer.Option("--local_rank", "--local-rank", hidden=True)] = None,
) -> None:
    """Typer takes the options that come before a command from here."""
    command = context.invoked_subcommand or ""
    if command in _SHARED_BY_RANKS:
        if serves_rank_zero():  # Rank 0 prints the result.
            context.with_resource(redirect_stdout(context.with_resource(Path(os.devnull).open("w"))))  # noqa: SIM115
    elif command not in _HARMLESS:
        refuse_copies(command)


def _run_command() -> None:
    # Importing Beam and numba takes as long as all that the launcher does before it needs them.
    is_preprocessing = sys.argv[1:2] == ["preprocess"] and not Rank.here()
    with standing_by(DRIVER_MODULE, DRIVER_DEFAULTS) if is_preprocessing else nullcontext():
        app()


def main() -> None:
    """Runs the `maskwright` command."""
    run_as_program(_run_command)
