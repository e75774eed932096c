"""`skdeploy pack`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from .common import JsonOption, note, open_bundle, print_json, show_progress


def command(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ],
    format: Annotated[
        Literal["tar", "deb"],
        typer.Option("--format", help="An overlay for a root file system, or a Debian package."),
    ],
    bundles: Annotated[
        list[Path] | None,
        typer.Option(
            "--bundle",
            metavar="DIR",
            help="Repeat it for a language and a speech bundle. Default: the last one built.",
        ),
    ] = None,
    libc: Annotated[
        Literal["musl", "glibc", "android"] | None,
        typer.Option(
            "--libc",
            help="The board's C library. With musl and no GPU, skd is static. "
            "Default: glibc for a deb or a GPU, else musl.",
        ),
    ] = None,
    only: Annotated[
        Literal["runtime", "models"] | None,
        typer.Option("--only", help="Pack one part, so that it can be updated alone."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Pack bundles and the runtime for a system image or a package manager."""
    from ...boards.checks import megabytes
    from ..release.packing import pack
    from .settings import load_settings

    with show_progress() as progress:
        chosen = bundles or [open_bundle(load_settings()).folder]
        result = pack(chosen, output, format=format, libc=libc, only=only, progress=progress)
    for warning in result.warnings:
        note(f"warning: {warning}")
    if as_json:
        print_json(asdict(result))
    else:
        print(f"Packed {output} for {result.arch} and {result.libc}: {megabytes(result.size)}.")
