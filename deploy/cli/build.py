"""`skdeploy build`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from ...boards.profile import load_profile
from ..bundles.bundle import DEFAULT_BUNDLE, DEFAULT_MODEL, Bundle, Weights
from .common import JsonOption, note, open_bundle, print_json, show_progress, try_to_remember
from .settings import (
    Settings,
    build_output,
    load_settings,
)
from .sources import BaseOption, RevisionOption, SubfolderOption


def command(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help=f"A folder or Hub id, of a model or a LoRA adapter. Default: {DEFAULT_MODEL}.",
        ),
    ] = None,
    revision: RevisionOption = None,
    subfolder: SubfolderOption = None,
    base: BaseOption = None,
    board: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="A profile; see `skdeploy boards`. Default: host."),
    ] = None,
    weights: Annotated[Weights | None, typer.Option(help="The weight format. Default: q8.")] = None,
    external_weights: Annotated[
        bool | None,
        typer.Option(
            "--external-weights/--baked-weights",
            help="Keep the weights in a file beside the module. Default: baked.",
        ),
    ] = None,
    kernels: Annotated[
        bool | None,
        typer.Option("--kernels/--no-kernels", help="Use the tuned kernels. Default: yes."),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="The most positions, for prompt and reply together. "
            "Default: the model's limit or, on a GPU, the longest that can be bound.",
        ),
    ] = None,
    exact_head: Annotated[
        bool | None,
        typer.Option(
            "--exact-head/--two-stage-head",
            help="Score the whole vocabulary for each token, not a shortlist. Default: two stages.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help=f"Default: {DEFAULT_BUNDLE}."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compile a model for a board, into a bundle."""
    settings = load_settings(
        model=model,
        revision=revision,
        subfolder=subfolder,
        base=base,
        board=board,
        weights=weights,
        external_weights=external_weights,
        kernels=kernels,
        context=context,
        exact_head=exact_head,
        bundle=build_output(output),
    )
    bundle = _build(settings)
    if as_json:
        print_json({"bundle": bundle.folder} | bundle.manifest.model_dump(mode="json"))
    else:
        print(settings.bundle)


def open_or_build(settings: Settings) -> Bundle:
    """The bundle that the settings name. With nothing built, build the one that they describe."""
    if settings.bundle == DEFAULT_BUNDLE and not settings.bundle.exists():
        note("Nothing has been built in this folder yet.")
        return _build(settings)
    return open_bundle(settings)


def _build(settings: Settings) -> Bundle:
    start = time.monotonic()
    profile = load_profile(settings.board)  # A mistake in it need not wait for the imports.

    from ...boards.checks import megabytes
    from ..bundles.building import build
    from ..bundles.staging import NO_KERNEL
    from ..bundles.text_tables import REFUSED, UNCHECKED
    from ..device.runners import compiling_runtime

    with show_progress() as progress, compiling_runtime(profile, settings.runner, progress):
        bundle = build(
            settings.model,
            profile,
            revision=settings.revision,
            subfolder=settings.subfolder,
            base=settings.base,
            weights=settings.weights,
            external_weights=settings.external_weights,
            kernels=settings.kernels,
            context=settings.context,
            exact_head=settings.exact_head,
            output=settings.bundle,
            progress=progress,
        )
    try_to_remember(
        model=settings.model,
        revision=settings.revision,
        subfolder=settings.subfolder,
        base=settings.base,
        board=settings.board,
        weights=settings.weights,
        bundle=settings.bundle,
    )
    manifest = bundle.manifest
    own_limit = manifest.details.get("model_positions", manifest.max_positions)
    if settings.context is None and manifest.max_positions < own_limit:
        note(
            f"The context is {manifest.max_positions:,} of the model's {own_limit:,} positions: "
            f"the longest that {manifest.profile.name} can bind."
        )
    for warning in manifest.details.get(NO_KERNEL, ()):
        note(f"warning: {warning}")
    for part, reason in manifest.details.get(REFUSED, {}).items():
        note(
            f"warning: `skd` will refuse what needs this model's {part}: {reason}\n"
            "`skdeploy run` is not affected."
        )
    if reason := manifest.details.get(UNCHECKED):
        note(f"warning: the tables for text will be checked only on the board: {reason}")
    note(
        f"{manifest.model} is ready for {manifest.profile.name}: {manifest.weights}, "
        f"{megabytes(manifest.device_bytes)}, in {time.monotonic() - start:.1f} s."
    )
    return bundle
