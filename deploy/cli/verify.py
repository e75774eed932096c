"""`skdeploy verify`."""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..text.tools import load_tools
from .common import (
    BundleOption,
    DeviceOption,
    JsonOption,
    RemoteDirOption,
    RunnerOption,
    ThreadsOption,
    connect_to,
    print_json,
    print_table,
    show_progress,
)
from .settings import load_settings

if TYPE_CHECKING:
    from ..checks.verification import Verification


def command(
    prompts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT]...", help="Prompts, or audio files for speech. Default: built-in."
        ),
    ] = None,
    bundle: BundleOption = None,
    device: DeviceOption = None,
    remote_dir: RemoteDirOption = None,
    runner: RunnerOption = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="The checkpoint, if it has moved."),
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="An adapter's base, if it has moved.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The most for each prompt. Default: 32.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Tools to offer the model.")
    ] = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare a device with the f32 reference. Exits with 1 if they differ too much."""
    from ..checks.verification import STEPS, verify

    settings = load_settings(
        bundle=bundle,
        device=device,
        remote_dir=remote_dir,
        runner=runner,
        threads=threads,
        system=system,
        tools=tools,
    )
    # skdeploy.toml's do not stand in the way of --raw, but the flags do.
    system, tools = (system, tools) if raw else (settings.system, settings.tools)
    offered = load_tools(tools) if tools else []
    # A device that would fail the checks is the one whose figures are most wanted.
    with show_progress() as progress, connect_to(settings, progress, check=False) as deployment:
        result = verify(
            deployment,
            prompts or (),
            model=model,
            base=base,
            steps=steps or STEPS,
            raw=raw,
            system=system,
            tools=offered,
            threads=settings.threads,
            progress=progress,
        )
    if as_json:
        print_json(asdict(result))
    else:
        _print_report(result)
    if not result.passed:
        raise typer.Exit(1)


def _print_report(result: "Verification") -> None:
    header = ("INPUT", "STEPS", "COSINE", "LOWEST", "TOP-1", "KL", "FIRST DIVERGENCE")
    rows = [
        (
            textwrap.shorten(case.label, 40, placeholder="..."),
            case.steps,
            f"{case.cosine:.6f}",
            f"{case.min_cosine:.6f}",
            f"{case.top1:.0%}",
            f"{case.kl:.2g}",
            "none" if case.first_divergence is None else f"step {case.first_divergence}",
        )
        for case in (*result.cases, result.overall)
    ]
    limits = result.thresholds
    needed = (f">= {limits.cosine}", "", f">= {limits.top1:.0%}", f"<= {limits.kl}", "")
    print_table([header, *rows, (f"{result.weights} needs", "", *needed)])
    if (misses := result.overall.head_misses) is not None:
        steps = result.overall.steps
        print(f"\nThe two-stage head missed the best token in {misses} of {steps} steps.")
    if result.passed:
        print("\nPassed.")
    else:
        print(f"\nFailed: {'; '.join(result.failures)}.")
        print("Run `skdeploy doctor`. If the device is sound, build with wider --weights.")
