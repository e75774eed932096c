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
    """Show the releases and the server on a board, and check their files."""
    from ...boards.checks import megabytes
    from ..release.history import list_releases
    from ..release.releases import Store
    from ..release.service import service_status
    from ..transport import NO_PUSH, open_transport
    from .settings import load_settings

    settings = load_settings(bundle=bundle, device=device, remote_dir=remote_dir)
    device = device_of(settings)
    releases, server = [], None
    if device not in NO_PUSH:
        with (
            open_transport(device, accept_host_key=accept_host_key) as transport,
            show_progress() as progress,
        ):
            store = Store(transport, settings.remote_dir)
            releases, server = list_releases(store, progress), service_status(store)
    if as_json:
        listed = [asdict(release) for release in releases]
        print_json({"device": device, "releases": listed, "server": server and asdict(server)})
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
    if server and not as_json:
        state = "answers" if server.answers else "does not answer"
        print(f"The server, which {server.init} starts, {state} at {server.listen}.")
    if any(release.live and release.faults for release in releases):
        raise SkdeployError(
            "A live release is damaged. Run `skdeploy push` to repair it, or `skdeploy rollback`."
        )
