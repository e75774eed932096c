"""What a Debian package says about itself."""

import hashlib
from collections.abc import Sequence

from ...boards.runtime.libraries import make_variable
from ...boards.runtime.portable import OLDEST_GLIBC, Libc
from .archives import md5_sums
from .overlay import File, Overlay
from .service_files import SETTINGS

# For each architecture: Debian's name, and its folder of glibc's libraries.
_ARCHITECTURES = {
    "armv7": ("armhf", "arm-linux-gnueabihf"),
    "aarch64": ("arm64", "aarch64-linux-gnu"),
    "x86_64": ("amd64", "x86_64-linux-gnu"),
}


def library_folder(arch: str, libc: Libc) -> str:
    triplet = _ARCHITECTURES[arch][1]
    return f"usr/lib/{triplet if libc == 'glibc' else triplet.replace('gnu', 'musl')}"


def dependencies(libc: Libc, *, is_static: bool) -> list[str]:
    """Returns the packages that the runtime needs."""
    if is_static:
        return []
    return [f"libc6 (>= {OLDEST_GLIBC[0]}.{OLDEST_GLIBC[1]})" if libc == "glibc" else "musl"]


def control_files(
    overlay: Overlay, name: str, parts: Sequence[str], arch: str, needs: Sequence[str], time: int
) -> Overlay:
    """`parts` are among runtime, language and speech. Only one package can hold each."""
    sums = md5_sums(overlay)
    held = ", ".join(f"skd-{part}" for part in parts)
    sizes = (entry.size for entry in overlay.values() if isinstance(entry, File))
    fields = {
        "Package": name,
        # A later SOURCE_DATE_EPOCH makes an upgrade, and other contents never share a version.
        "Version": f"{make_variable('VERSION')}+{time}.{hashlib.sha256(sums).hexdigest()[:12]}",
        "Architecture": _ARCHITECTURES[arch][0],
        "Maintainer": "skdeploy pack <root@localhost>",
        "Installed-Size": sum(-(-size // 1024) for size in sizes),
        "Depends": ", ".join(needs),
        "Provides": held,
        "Conflicts": held,
        "Replaces": held,
        "Section": "misc",
        "Priority": "optional",
        "Description": f"language and speech models on the board ({', '.join(parts)})\n"
        " Made by skdeploy pack. `skd run` runs a model, and `skd check` tests it.",
    }
    text = "".join(f"{key}: {value}\n" for key, value in fields.items() if value)
    files = {"control": File(text.encode()), "md5sums": File(sums)}
    files["postinst"] = _script("configure", "systemctl daemon-reload; systemctl try-restart skd")
    if "runtime" in parts:
        files["conffiles"] = File(f"{SETTINGS}\n".encode())
        files["prerm"] = _script("remove", "systemctl disable --now skd")
        files["triggers"] = File(b"activate-noawait ldconfig\n")
    return files


def _script(action: str, commands: str) -> File:
    """A server that is running moves to what was installed, and stops if it is removed."""
    is_live = '[ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ]'
    text = f'#!/bin/sh\nif [ "$1" = {action} ] && {is_live}; then {commands}; fi\nexit 0\n'
    return File(text.encode(), 0o755)
