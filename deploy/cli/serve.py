"""`skdeploy serve`."""

from pathlib import Path
from typing import Annotated

import typer

from .common import (
    AcceptHostKeyOption,
    DeviceOption,
    RemoteDirOption,
    ThreadsOption,
    note,
    open_bundle,
    show_progress,
)


def command(
    bundles: Annotated[
        list[Path] | None,
        typer.Option(
            "--bundle",
            metavar="DIR",
            help="Repeat it for a language and a speech bundle. "
            "Default: a board's live releases, or else the last one built.",
        ),
    ] = None,
    device: DeviceOption = None,
    listen: Annotated[
        str | None,
        typer.Option(
            "--listen",
            metavar="HOST:PORT",
            help="On this computer, or with --install on the board. Default: 127.0.0.1:8080.",
        ),
    ] = None,
    wyoming: Annotated[
        str | None,
        typer.Option("--wyoming", metavar="HOST:PORT", help="Speech to text for Home Assistant."),
    ] = None,
    api_key_file: Annotated[
        Path | None,
        typer.Option("--api-key-file", metavar="FILE", help="Require the key in this file."),
    ] = None,
    allow_keyless: Annotated[
        bool, typer.Option("--allow-keyless", help="Let other computers in without a key.")
    ] = False,
    cors: Annotated[
        list[str] | None,
        typer.Option("--cors", metavar="ORIGIN", help="Let this origin's web pages call it."),
    ] = None,
    queue: Annotated[
        int | None,
        typer.Option("--queue", metavar="N", help="How many requests may wait. Default: 32."),
    ] = None,
    install: Annotated[
        bool, typer.Option("--install", help="Start it on the board, now and at every boot.")
    ] = False,
    uninstall: Annotated[bool, typer.Option("--uninstall", help="Undo --install.")] = False,
    threads: ThreadsOption = None,
    remote_dir: RemoteDirOption = None,
    accept_host_key: AcceptHostKeyOption = False,
) -> None:
    """Serve OpenAI's API and Wyoming from the device."""
    from ..release.server_settings import ServerSettings
    from ..release.service import install_service, uninstall_service
    from ..release.serving import serve
    from ..transport import NO_PUSH
    from .settings import load_settings
    from .status import device_of

    if install and uninstall:
        raise typer.BadParameter("--install cannot be combined with --uninstall.")
    settings = load_settings(
        bundle=bundles[0] if bundles else None,
        device=device,
        remote_dir=remote_dir,
        threads=threads,
        listen=listen,
        wyoming=wyoming,
        api_key_file=api_key_file,
    )
    device, remote_dir = device_of(settings), settings.remote_dir
    if uninstall:
        had_one = uninstall_service(device, remote_dir=remote_dir, accept_host_key=accept_host_key)
        print(f"Removed the server from {device}." if had_one else f"{device} has no server.")
        return
    wanted = ServerSettings(
        listen=settings.listen or ServerSettings.listen,
        wyoming=settings.wyoming,
        api_key_file=settings.api_key_file,
        allow_keyless=allow_keyless,
        cors=cors or (),
        queue=queue,
        threads=settings.threads,
    )
    if install:
        with show_progress() as progress:
            found = install_service(
                bundles,
                device,
                wanted,
                remote_dir=remote_dir,
                accept_host_key=accept_host_key,
                progress=progress,
            )
        print(f"{device} serves at {found.listen}, and {found.init} starts it at every boot.")
        return
    with serve(
        bundles or (open_bundle(settings) if device in NO_PUSH else None),
        device,
        wanted,
        remote_dir=remote_dir,
        accept_host_key=accept_host_key,
        progress=lambda step, done, total: note(step),
    ) as server:
        if server.wyoming:
            print(f"Wyoming is at {server.wyoming}")
        print(f"Serving {device} at {server.url}", flush=True)
        server.wait()
