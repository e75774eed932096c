"""`skdeploy status`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from ...export.errors import SkdeployError
from .common import (
    AcceptHostKeyOption,
    BundleOption,
    DeviceOption,
    JsonOption,
    RemoteDirOption,
    print_json,
    print_table,
    show_progress,
)

if TYPE_CHECKING:
    from .settings import Settings


def device_of(settings: "Settings") -> str:
    """The device. The bundle is read only if it is left to its profile to name one."""
    from ..bundles.bundle import DEFAULT_BUNDLE, read_manifest
    from .settings import LOCAL

    if settings.device or (settings.bundle == DEFAULT_BUNDLE and not DEFAULT_BUNDLE.exists()):
        return settings.device or LOCAL
    return settings.device_for(read_manifest(settings.bundle).profile)


def command(
    bundle: BundleOption = None,
    device: DeviceOption = None,
    remote_dir: RemoteDirOption = None,
    accept_host_key: AcceptHostKeyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Show the releases on a board, and check their files."""
    from ...boards.checks import megabytes
    from ..release.history import status
    from ..transport import NO_PUSH
    from .settings import load_settings

    settings = load_settings(bundle=bundle, device=device, remote_dir=remote_dir)
    device = device_of(settings)
    with show_progress() as progress:
        releases = status(
            device,
            remote_dir=settings.remote_dir,
            accept_host_key=accept_host_key,
            progress=progress,
        )
    if as_json:
        print_json({"device": device, "releases": [asdict(release) for release in releases]})
    elif device in NO_PUSH:
        print(f"`{device}` runs a bundle where it lies. Name a board with --device.")
    elif not releases:
        print(f"{device} has no release. `skdeploy push` makes one.")
    else:
        rows = [
            (
                release.id,
                "live" if release.live else "previous",
                release.kind,
                release.model,
                release.board,
                release.weights,
                megabytes(release.bytes),
                release.pushed_at,
                ", ".join(release.faults) or "ok",
            )
            for release in releases
        ]
        titles = [
            "release",
            "state",
            "kind",
            "model",
            "board",
            "weights",
            "size",
            "pushed",
            "files",
        ]
        print_table([titles, *rows])
    if any(release.live and release.faults for release in releases):
        raise SkdeployError(
            "A live release is damaged. Run `skdeploy push` to repair it, or `skdeploy rollback`."
        )
