"""The command that checks the machines."""

from typing import Annotated

import typer

from launch.cli.arguments import AsJson, Overrides, example

app = typer.Typer()


@app.command(epilog=example("doctor --json"))
def doctor(
    config: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="A config whose nodes to check. Default: this machine.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check the devices, attention kernels, collectives and bandwidth."""
    from launch.commands.doctor import show_examination
    from pipeline.config.load import load_config

    show_examination(load_config(config, overrides or []) if config else None, as_json)
