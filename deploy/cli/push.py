"""`skdeploy push`."""

from dataclasses import asdict
from typing import Annotated

import typer

from ...export.errors import SkdeployError
from .common import (
    AcceptHostKeyOption,
    BundleOption,
    JsonOption,
    RemoteDirOption,
    RunnerOption,
    note,
    open_bundle,
    print_json,
    show_progress,
    try_to_remember,
)


def command(
    bundle: BundleOption = None,
    devices: Annotated[
        list[str] | None,
        typer.Option(
            "--device",
            metavar="DEVICE",
            help="[user@]host[:port], an SSH alias or adb[:SERIAL]; repeat it for several boards. "
            "Default: the last push's.",
        ),
    ] = None,
    remote_dir: RemoteDirOption = None,
    runner: RunnerOption = None,
    accept_host_key: AcceptHostKeyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Copy a bundle to a board, test it there, and make it live."""
    from ...boards.checks import megabytes
    from ...boards.profile import HOST
    from ..release.pushing import push_all
    from .settings import load_settings

    first = devices[0] if devices else None
    settings = load_settings(bundle=bundle, device=first, remote_dir=remote_dir, runner=runner)
    opened = open_bundle(settings)
    profile = opened.manifest.profile
    if not (settings.device or profile.device or profile.name == HOST):
        raise SkdeployError(
            "Which board? Name it with --device user@host, or as `device` in skdeploy.toml. "
            "To try the bundle without one, use --device emulator."
        )
    folders = {settings.device_for(profile): settings.remote_dir} | {
        device: load_settings(device=device, remote_dir=remote_dir).remote_dir
        for device in devices or ()
    }
    with show_progress() as progress:
        results = push_all(
            opened,
            list(folders),
            remote_dir=folders,
            runner=settings.runner,
            accept_host_key=accept_host_key,
            progress=progress,
        )
    if live := [result for result in results if not result.error]:
        device = live[0].device
        try_to_remember(bundle=settings.bundle, device=device, remote_dir=folders[device])
    if as_json:
        print_json({"results": [asdict(result) for result in results]})
    for result in live:
        for warning in result.warnings:
            note(f"warning: {result.device}: {warning}")
        if remote_dir and not result.remote_dir:
            note(f"warning: {result.device} keeps no releases, so --remote-dir is not used.")
        if as_json:
            continue
        if result.remote_dir:
            sent = f"{megabytes(result.sent_bytes)} copied" if result.sent_bytes else "unchanged"
            print(f"{result.device}: {result.release} is live in {result.remote_dir} ({sent})")
        else:
            print(f"{result.device}: {result.release} passed its checks, and needs no push")
    failed = [result for result in results if result.error]
    for result in failed:
        note(f"error: {result.device}: {result.error}" if results[1:] else f"error: {result.error}")
    if failed:
        raise typer.Exit(1)
