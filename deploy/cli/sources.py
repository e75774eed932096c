"""The options that say which checkpoint a model's name stands for."""

from typing import Annotated

import typer

RevisionOption = Annotated[
    str | None,
    typer.Option(metavar="REV", help="A branch, tag or commit on the Hub. Default: main."),
]
SubfolderOption = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="A folder within the model, such as checkpoint-500."),
]
BaseOption = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="A LoRA adapter's base. Default: the one that it names."),
]
