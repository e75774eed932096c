"""`skdeploy bench`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from ...boards.checks import megabytes
from .common import (
    BundleOption,
    DeviceOption,
    JsonOption,
    RemoteDirOption,
    RunnerOption,
    ThreadsOption,
    connect_to,
    note,
    print_json,
    print_table,
    show_progress,
)
from .settings import load_settings


def command(
    bundle: BundleOption = None,
    device: DeviceOption = None,
    remote_dir: RemoteDirOption = None,
    runner: RunnerOption = None,
    depth: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=1, help="A prompt length; repeatable. Default: 16 128 512."),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Decode steps to time. Default: 32.")
    ] = None,
    repeats: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs behind each median. Default: 3.")
    ] = None,
    threads: ThreadsOption = None,
    tune: Annotated[
        bool,
        typer.Option("--tune", help="Find the best thread counts, and keep them on the device."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Measure a bundle's speed and memory on a device."""
    from ..checks.benchmarking import REPEATS, bench

    settings = load_settings(
        bundle=bundle, device=device, remote_dir=remote_dir, runner=runner, threads=threads
    )
    with show_progress() as progress, connect_to(settings, progress) as deployment:
        result = bench(
            deployment,
            depths=depth or (),
            tokens=tokens,
            repeats=repeats or REPEATS,
            threads=settings.threads,
            tune=tune,
            progress=progress,
        )
    if result.emulated:
        note("These are an emulator's figures. They say nothing about a board's.")
    values = asdict(result)
    values |= values.pop("figures")
    if as_json:
        print_json(values)
        return
    depths = values.pop("depths")
    del values["emulated"]
    print_table((_title(key), _cell(key, value)) for key, value in values.items())
    if depths:
        print()
        rows = [[_cell(key, value) for key, value in row.items()] for row in depths]
        print_table([("DEPTH", "PREFILL tokens/s", "DECODE tokens/s", "GB/s"), *rows])


def _title(key: str) -> str:
    plain = key.replace("_per_s", "/s").removesuffix("_s").removesuffix("_bytes")
    return plain.replace("_", " ").capitalize()


def _cell(key: str, value: Any) -> str:
    if value is None:
        return "default" if key.endswith("threads") else "-"
    if key.endswith("_bytes"):
        return megabytes(value)
    if key.endswith("_per_s"):
        return f"{value:,.1f}"
    if key.endswith("_s"):
        return f"{value * 1000:,.0f} ms"
    return f"{value:.3g}" if isinstance(value, float) else str(value)
