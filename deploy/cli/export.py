"""`skdeploy export`."""

from pathlib import Path
from typing import Annotated

import typer

from ..bundles.bundle import Weights
from .common import show_progress
from .sources import BaseOption, RevisionOption, SubfolderOption


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hugging Face id.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.mlir", help="The module to write.")
    ],
    revision: RevisionOption = None,
    subfolder: SubfolderOption = None,
    base: BaseOption = None,
    composites: Annotated[
        bool, typer.Option("--composites", help="Keep attention, norms and the like whole.")
    ] = False,
    weights: Annotated[Weights, typer.Option(help="The weight format. Default: q8.")] = "q8",
    external_weights: Annotated[
        bool | None,
        typer.Option(
            "--external-weights/--baked-weights",
            help="Keep the weights in a file beside the module. Default: if over 16 MiB.",
        ),
    ] = None,
) -> None:
    """Write a model as pure StableHLO, for any compiler."""
    from ...export.entries import export_model

    with show_progress() as progress:
        files = export_model(
            model,
            output,
            revision=revision,
            subfolder=subfolder,
            base=base,
            composites=composites,
            weights=weights,
            external_weights=external_weights,
            progress=progress,
        )
    print(*filter(None, (files.module, files.description, files.weights)), sep="\n")
