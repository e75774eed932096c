"""The flags that aim IREE's compiler at a board."""

import re

from ..export.arguments import checked
from .features import Arch
from .profile import HOST, Profile

TRIPLES: dict[Arch, str] = {
    "x86_64": "x86_64-unknown-linux-gnu",
    "aarch64": "aarch64-none-linux-gnu",
    "armv7": "armv7a-none-linux-gnueabihf",
}

_OUT_OF_ORDER = re.compile(r"cortex-(a7\d|x)|neoverse-[nv]")


@checked
def compiler_flags(profile: Profile) -> list[str]:
    """The target's flags, then the profile's own."""
    if profile.gpu is None:
        target = _cpu_flags(profile)
    else:
        target = ["--iree-hal-target-device=vulkan", f"--iree-vulkan-target={profile.gpu.target}"]
    return [*target, *profile.compiler_flags]


def _cpu_flags(profile: Profile) -> list[str]:
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={TRIPLES[profile.arch]}",
        f"--iree-llvmcpu-target-cpu={profile.cpu}",
        # With symbols, a 32-bit ARM module needs __aeabi_unwind_cpp_pr0 and does not load.
        "--iree-llvmcpu-debug-symbols=false",
    ]
    # IREE finds the host's features itself, and refuses a list beside them.
    if profile.cpu != HOST and profile.cpu_features:
        # A small core takes several times as long for a pair of 128-bit loads as for the two.
        # A big one is short of slots to issue them in, and gains from pairs.
        may_run_in_order = profile.arch == "aarch64" and not _OUT_OF_ORDER.match(profile.cpu)
        tuning = ["slow-paired-128"] if may_run_in_order else []
        features = ",".join(f"+{name}" for name in (*profile.cpu_features, *tuning))
        flags.append(f"--iree-llvmcpu-target-cpu-features={features}")
    return flags
