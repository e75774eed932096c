"""`skdeploy doctor`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...boards.checks import megabytes
from ...export.errors import SkdeployError
from ..bundles.bundle import Bundle
from .common import (
    AcceptHostKeyOption,
    BundleOption,
    DeviceOption,
    JsonOption,
    RemoteDirOption,
    RunnerOption,
    note,
    print_json,
    print_table,
    show_progress,
)
from .settings import LOCAL, load_settings

if TYPE_CHECKING:
    from ..checks.diagnosis import Diagnosis


def command(
    bundle: BundleOption = None,
    device: DeviceOption = None,
    board: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="Check against this profile, not the bundle's."),
    ] = None,
    remote_dir: RemoteDirOption = None,
    runner: RunnerOption = None,
    write_profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a profile for the device.")
    ] = None,
    accept_host_key: AcceptHostKeyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Examine a device, recommend a profile, and say how to fix what is wrong."""
    from ...boards.profile import load_profile
    from ..checks.diagnosis import doctor

    if write_profile and write_profile.exists():
        raise SkdeployError(f"{write_profile} already exists. Delete it, or choose another name.")
    settings = load_settings(bundle=bundle, device=device, remote_dir=remote_dir, runner=runner)
    use_bundle = bundle or (settings.bundle.exists() and not board)
    opened = Bundle.open(settings.bundle) if use_bundle else None
    profile = load_profile(board) if board else opened.manifest.profile if opened else None
    with show_progress() as progress:
        diagnosis = doctor(
            settings.device_for(profile) if profile else settings.device or LOCAL,
            bundle=opened,
            board=profile,
            remote_dir=settings.remote_dir,
            runner=settings.runner,
            accept_host_key=accept_host_key,
            progress=progress,
        )
    if as_json:
        print_json({"ok": diagnosis.ok} | asdict(diagnosis))
    else:
        _print_report(diagnosis)
    if write_profile:
        _write_profile(diagnosis, write_profile)
    if not diagnosis.ok:
        raise typer.Exit(1)


def _write_profile(diagnosis: "Diagnosis", path: Path) -> None:
    if diagnosis.profile_text is None:
        raise SkdeployError(f"No profile can be written for {diagnosis.device}.")
    path.write_text(diagnosis.profile_text, encoding="utf-8")
    note(f"Wrote {path}. Build with --board {path}.")


def _print_report(diagnosis: "Diagnosis") -> None:
    print_table([*_system_rows(diagnosis), *_runner_rows(diagnosis)])
    print()
    for problem in diagnosis.problems:
        print(f"{'Problem' if problem.fatal else 'Warning'}: {problem.message}")
        if problem.remedy:
            print(f"  {problem.remedy}")
    if not diagnosis.problems:
        print("No problems found.")


def _system_rows(diagnosis: "Diagnosis") -> Iterator[tuple[str, str]]:
    facts = diagnosis.facts
    big = f", {len(facts.big_cores)} of them big" if facts.big_cores != facts.cores else ""
    yield "Device", f"{diagnosis.device} ({facts.model})" if facts.model else diagnosis.device
    yield "CPU", facts.cpu
    yield "Features", " ".join(facts.cpu_features) or "unknown"
    yield "Cores", f"{len(facts.cores)}{big}"
    yield "Userland", f"{facts.bits}-bit {facts.arch or facts.machine}, libc: {facts.libc}"
    yield "Kernel", f"{facts.kernel} {facts.machine}"
    yield "Memory", f"{_size(facts.available_bytes)} free of {_size(facts.memory_bytes)}"
    yield "Disk", f"{_size(facts.folder.free_bytes)} free in {facts.folder.path}"


def _runner_rows(diagnosis: "Diagnosis") -> Iterator[tuple[str, str]]:
    verdict = {True: "runs our modules", False: "fails on our modules", None: "not tried"}
    runner = diagnosis.runner
    yield "Runner", f"{runner}: {verdict[diagnosis.runner_accepts_modules]}" if runner else "none"
    for gpu in diagnosis.vulkan:
        api = ".".join(map(str, gpu.api))
        yield "Vulkan", f"{gpu.name}: {gpu.driver}, API {api}, subgroup size {gpu.subgroup_size}"
        yield "", " ".join(name for name, present in gpu.features.items() if present)
    if not diagnosis.vulkan:
        yield "Vulkan", "no device that this runner can use"
    if diagnosis.profile:
        yield "Checked against", diagnosis.profile
    if diagnosis.recommended:
        gpu_profile = diagnosis.recommended_gpu
        other = f", or --board {gpu_profile} for the GPU" if gpu_profile else ""
        yield "Recommended", f"--board {diagnosis.recommended}{other}"
    elif diagnosis.profile_text:
        yield "Recommended", "a profile of its own, from --write-profile FILE"


def _size(size: int | None) -> str:
    return "unknown" if size is None else megabytes(size)
