"""Ways to reach a device: this computer, an emulator, or a board over SSH or adb."""

from ...boards.features import host_arch
from ...boards.profile import Profile
from ...export.errors import SkdeployError
from .adb import AdbTransport, is_adb
from .base import CommandError, LinkError, Process, Transport
from .emulator import EmulatorTransport
from .local import LocalTransport

__all__ = [
    "NO_PUSH",
    "CommandError",
    "EmulatorTransport",
    "LinkError",
    "LocalTransport",
    "Process",
    "Transport",
    "open_transport",
]

NO_PUSH = ("local", "emulator")
"""The devices that run a bundle where it lies."""


def open_transport(
    device: str,
    *,
    profile: Profile | None = None,
    accept_host_key: bool = False,
    password: str | None = None,
) -> Transport:
    """Reach `device`. Only `emulator` needs the `profile`, to know what to emulate."""
    if device in NO_PUSH:
        host_arch()  # Only Linux runs bundles, and a Mac's CPU would be misread.
    if device == "local":
        return LocalTransport()
    if device == "emulator":
        if profile is None:
            raise SkdeployError("The emulator needs a profile. Build a bundle, or give --board.")
        return EmulatorTransport(profile)
    # paramiko takes a tenth of a second to import, which a local run should not pay.
    from .ssh import SshTransport
    from .ssh_config import is_alias

    if is_adb(device) and not is_alias(device):
        return AdbTransport(device)
    return SshTransport(device, accept_host_key=accept_host_key, password=password)
