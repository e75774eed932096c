"""Skip a test whose emulator or server is missing. CI installs them all, so there it fails."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from skdeploy.deploy.transport.emulator import find_lavapipe, find_sysroot

UNPACKED = Path(__file__).parents[2] / "build"
"""Where .ci/install puts what the system's packages lack."""
VULKAN_HEADERS = Path("/usr/include/vulkan")


def find_program(name):
    """Servers live in sbin, which an ordinary user's PATH lacks."""
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


def find_nss_wrapper():
    return next(Path("/usr/lib").glob("*/libnss_wrapper.so"), None)


def find_validation_layer():
    manifest = Path("/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json")
    return manifest if manifest.exists() else None


def _can_mount():
    command = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "/tmp"]
    return find_program("unshare") and subprocess.run(command, capture_output=True).returncode == 0


_INSTALL = "run .ci/install"
_GET_LAVAPIPE = (
    f"{_INSTALL}, or: apt install libvulkan1; "
    "micromamba create -p build/lavapipe -c conda-forge mesa-lavapipe"
)
_SERVER_TOOLS = "openssh-client busybox libnss-wrapper"
_PROBES = {
    "aarch64-sysroot": (lambda: find_sysroot("aarch64"), "apt install libstdc++6-arm64-cross"),
    "adb-tools": ((UNPACKED / "adb").exists, _INSTALL),
    "armhf-libraries": ((UNPACKED / "armhf").exists, _INSTALL),
    "i386-lavapipe": ((UNPACKED / "i386").exists, _INSTALL),
    "lavapipe": (find_lavapipe, _GET_LAVAPIPE),
    "mount-namespace": (_can_mount, "run as a user who may `unshare --map-root-user --mount`"),
    "nss-wrapper": (find_nss_wrapper, f"apt install {_SERVER_TOOLS}"),
    "root": (lambda: os.getuid() == 0, "run as root, which the service tests give up in turn"),
    "validation-layer": (find_validation_layer, "apt install vulkan-validationlayers"),
    "vulkan-headers": ((VULKAN_HEADERS / "vulkan_core.h").exists, "apt install libvulkan-dev"),
}
_PACKAGES = {
    "ansible-playbook": "ansible-core",
    "dropbear": f"dropbear-bin {_SERVER_TOOLS}",
    "mksquashfs": "squashfs-tools",
    "qemu-aarch64": "qemu-user libstdc++6-arm64-cross",
    "qemu-arm": "qemu-user",
    "qemu-x86_64": "qemu-user",
    "spirv-val": "spirv-tools",
    "systemd-analyze": "systemd",
    "ssh-keygen": "openssh-client",
    "sshd": f"openssh-server {_SERVER_TOOLS}",
}


@cache
def _how_to_get(name):
    if name in _PROBES:
        probe, how = _PROBES[name]
        return None if probe() else how
    return None if find_program(name) else f"apt install {_PACKAGES.get(name, name)}"


def need(*names):
    """Each name is a program, or one of the things in `_PROBES`."""
    for name in names:
        if how := _how_to_get(name):
            stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            stop(f"needs {name}: {how}")
