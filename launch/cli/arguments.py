"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.errors import InputError
from pipeline.io.paths import place

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A recipe's name or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as train.lr=1e-3.")
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, an export, or a transformers folder or hub name.")
]
Step = Annotated[
    int | None, typer.Option(help="The step of the checkpoint to use. Default: the newest, or early stopping's best.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def example(arguments: str) -> str:
    """Returns a command's epilog. Click does not wrap a paragraph that begins with a backspace."""
    return f"\b\nExample:\n  maskwright {arguments}"


def output_path(argument: str | None, kind: str) -> Path | None:
    """Returns the path in an `output=` argument. `kind` is FILE or FOLDER, for the message."""
    if argument is not None and not (argument.startswith("output=") and argument != "output="):
        raise InputError(f"Expected output={kind}, but got `{argument}`.")
    return place(argument.removeprefix("output=")).absolute() if argument else None
