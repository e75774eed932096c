"""`skdeploy rollback`."""

from dataclasses import asdict

from .common import (
    AcceptHostKeyOption,
    BundleOption,
    DeviceOption,
    JsonOption,
    RemoteDirOption,
    print_json,
    show_progress,
)
from .status import device_of


def command(
    bundle: BundleOption = None,
    device: DeviceOption = None,
    remote_dir: RemoteDirOption = None,
    accept_host_key: AcceptHostKeyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Make a board's previous release live again."""
    from ..bundles.bundle import read_manifest
    from ..release.history import rollback
    from .settings import load_settings

    settings = load_settings(bundle=bundle, device=device, remote_dir=remote_dir)
    device = device_of(settings)
    kind = read_manifest(bundle).kind if bundle else None
    with show_progress() as progress:
        release = rollback(
            device,
            kind=kind,
            remote_dir=settings.remote_dir,
            accept_host_key=accept_host_key,
            progress=progress,
        )
    if as_json:
        print_json({"device": device, "release": asdict(release)})
    else:
        print(f"{device}: {release.id} ({release.model}, {release.weights}) is live again")
