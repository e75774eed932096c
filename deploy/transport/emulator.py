"""A stand-in for a board: qemu-user for another CPU, lavapipe for a Vulkan GPU.

Each emulator's own variable (QEMU_CPU, QEMU_LD_PREFIX, LP_NATIVE_VECTOR_WIDTH) overrides what the
profile implies, which is how to try a bundle on the wrong hardware.
"""

import os
import shutil
from pathlib import Path

from platformdirs import user_cache_path

from ...boards.features import host_arch
from ...boards.profile import Profile
from ...boards.runtime.portable import portable_runner
from ...boards.runtime.upstream import iree_runner
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from .local import LocalTransport

_QEMU = {"armv7": "qemu-arm", "aarch64": "qemu-aarch64", "x86_64": "qemu-x86_64"}
# The least capable CPU that has a profile's features, so that a stray instruction shows.
_QEMU_CPUS = {
    "armv7": {"cortex-a7": {"neon", "vfp4", "fp16", "hwdiv", "hwdiv-arm"}},
    "aarch64": {
        "cortex-a53": {"neon", "fp-armv8", "crc"},
        "cortex-a76": {"neon", "fp-armv8", "crc", "dotprod", "fullfp16", "lse", "rdm", "rcpc"},
    },
}
_LANE_BITS = 32


def find_sysroot(arch: str) -> Path | None:
    """A folder with the libraries that `iree-run-module` for `arch` loads."""
    root = Path(os.environ.get("QEMU_LD_PREFIX") or f"/usr/{arch}-linux-gnu")
    return root if any(root.glob("lib*/libstdc++.so.6")) else None


def find_lavapipe() -> Path | None:
    """lavapipe's driver manifest, under $SKDEPLOY_LAVAPIPE or else the system's."""
    chosen = os.environ.get("SKDEPLOY_LAVAPIPE")
    if chosen and Path(chosen).is_file():
        return Path(chosen)
    prefixes = [chosen] if chosen else ["/usr/local", "/usr"]
    names = [f"lvp_icd.{host_arch()}.json", "lvp_icd.json"]
    paths = (Path(prefix, "share/vulkan/icd.d", name) for prefix in prefixes for name in names)
    return next((path for path in paths if path.is_file()), None)


def _lavapipe_environment(subgroup_size: int) -> dict[str, str]:
    manifest = find_lavapipe()
    if manifest is None:
        where = os.environ.get("SKDEPLOY_LAVAPIPE") or "/usr"
        raise SkdeployError(
            f"Emulating a Vulkan GPU needs a recent lavapipe, and {where} has none. Install it:\n"
            "  sudo apt install libvulkan1\n"
            "  micromamba create -p ~/lavapipe -c conda-forge mesa-lavapipe\n"
            "  export SKDEPLOY_LAVAPIPE=~/lavapipe"
        )
    width = os.environ.get("LP_NATIVE_VECTOR_WIDTH") or str(subgroup_size * _LANE_BITS)
    return {
        "VK_DRIVER_FILES": str(manifest.absolute()),
        "VK_ICD_FILENAMES": str(manifest.absolute()),
        "LP_NATIVE_VECTOR_WIDTH": width,
        # Older lavapipes take a cached shader of one width for that of another.
        "MESA_SHADER_CACHE_DIR": str(user_cache_path("skdeploy") / f"lavapipe-{width}"),
    }


def _qemu_launcher(profile: Profile) -> list[str]:
    qemu = _QEMU[profile.arch]
    if shutil.which(qemu) is None:
        raise SkdeployError(
            f"Emulating {profile.arch} needs {qemu}, which is not on PATH. On Debian or Ubuntu:\n"
            "  sudo apt install qemu-user libstdc++6-arm64-cross"
        )
    cpus = _QEMU_CPUS.get(profile.arch, {})
    fitting = (name for name, has in cpus.items() if has.issuperset(profile.cpu_features))
    launcher = [qemu, "-cpu", os.environ.get("QEMU_CPU") or next(fitting, "max")]
    if sysroot := find_sysroot(profile.arch):
        launcher += ["-L", str(sysroot.absolute())]
    return launcher


class EmulatorTransport(LocalTransport):
    """Shell commands run natively; `launcher` and `environment` emulate the board's programs."""

    def __init__(self, profile: Profile) -> None:
        super().__init__("emulator")
        # A Vulkan module holds no CPU code, so this computer's runner takes it.
        self.arch = host_arch() if profile.gpu else profile.arch
        if profile.gpu:
            self.environment = _lavapipe_environment(profile.gpu.subgroup_size)
        elif profile.arch != host_arch() or os.environ.get("QEMU_CPU"):
            self.launcher = _qemu_launcher(profile)

    def runner(self, *, progress: Progress = silent) -> Path:
        """Returns a runner that `launcher` can start: IREE's, if its libraries are here."""
        has_libraries = self.arch == host_arch() or find_sysroot(self.arch) is not None
        find = iree_runner if has_libraries and self.arch != "armv7" else portable_runner
        return find(self.arch, progress=progress)
