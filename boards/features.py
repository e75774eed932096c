"""CPU architectures and features: LLVM's names for them, and Linux's."""

import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from ..export.errors import SkdeployError

Arch = Literal["x86_64", "aarch64", "armv7"]

CPUINFO_NAMES: dict[Arch, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "ssse3": ("ssse3",),
        "sse4.1": ("sse4_1",),
        "sse4.2": ("sse4_2",),
        "avx": ("avx",),
        "avx2": ("avx2",),
        "fma": ("fma",),
        "f16c": ("f16c",),
        "bmi2": ("bmi2",),
        "avxvnni": ("avx_vnni",),
        "avx512f": ("avx512f",),
        "avx512bw": ("avx512bw",),
        "avx512dq": ("avx512dq",),
        "avx512vl": ("avx512vl",),
        "avx512vnni": ("avx512_vnni",),
    },
    "aarch64": {
        "neon": ("asimd",),
        "dotprod": ("asimddp",),
        "fullfp16": ("asimdhp",),
        "i8mm": ("i8mm",),
        "bf16": ("bf16",),
    },
    # A 64-bit kernel shows a 32-bit program its 64-bit names; `asimd` implies all of ARMv7's.
    "armv7": {
        "neon": ("neon", "asimd"),
        "vfp4": ("vfpv4", "asimd"),
        "fp16": ("vfpv4", "asimd"),
        "hwdiv-arm": ("idiva", "asimd"),
        "dotprod": ("asimddp",),
    },
}
"""The features that a profile may name, and the words of /proc/cpuinfo that show each."""

BASELINE: dict[Arch, tuple[str, ...]] = {
    "x86_64": (),
    "aarch64": ("neon",),
    "armv7": ("neon", "vfp4", "fp16"),
}
"""What every module needs. Without VFPv4, `exp` links on ARMv7 and then crashes."""

_MACHINES: dict[str, Arch] = {
    "x86_64": "x86_64",
    "amd64": "x86_64",
    "aarch64": "aarch64",
    "arm64": "aarch64",
}


def arch_of(machine: str) -> Arch | None:
    """The architecture that `uname -m` names, if it is one of ours."""
    return "armv7" if machine.startswith("armv") else _MACHINES.get(machine.lower())


def cpuinfo_words(cpuinfo: str) -> set[str]:
    """The feature words that every core lists."""
    lines = (line.partition(":") for line in cpuinfo.splitlines())
    cores = [set(words.split()) for key, _, words in lines if key.strip() in ("flags", "Features")]
    return set.intersection(*cores) if cores else set()


def features_of(arch: Arch, words: Iterable[str]) -> tuple[str, ...]:
    present = set(words)
    return tuple(name for name, shown in CPUINFO_NAMES[arch].items() if present.intersection(shown))


class HostError(SkdeployError):
    """This computer can build bundles and push them, but not run them."""


def host_arch() -> Arch:
    arch = arch_of(platform.machine())
    if arch is None or platform.system() != "Linux":
        raise HostError(
            f"Bundles do not run on this machine ({platform.system()}, {platform.machine()}), "
            "nor under an emulator on it. Build for a board with --board (`skdeploy boards` lists "
            "them), and name the board with --device."
        )
    return arch


def host_features() -> tuple[str, ...]:
    return features_of(host_arch(), _host_words())


def host_is_zen5() -> bool:
    # Only AMD has the first, and only since Zen 5 the second.
    return {"sse4a", "avx512_vp2intersect"} <= _host_words()


def _host_words() -> set[str]:
    return cpuinfo_words(Path("/proc/cpuinfo").read_text())
