"""Asking the compiler whether it knows a profile's target, before a long build depends on it."""

import re
import subprocess

from ..export.errors import SkdeployError
from .flags import compiler_flags
from .profile import Profile, load_profile, profile_names
from .tomlfile import suggest

_MODULE = """func.func @f(%x: tensor<64xf32>) -> tensor<64xf32> {
  %y = stablehlo.exponential %x : tensor<64xf32>
  return %y : tensor<64xf32>
}"""


def check_target(profile: Profile) -> None:
    """IREE goes on without a `cpu` that it does not know, and crashes on such a `gpu.target`."""
    flags = compiler_flags(profile)
    if profile.name in profile_names() and flags == compiler_flags(load_profile(profile.name)):
        return
    status, said = try_flags(flags)
    where = f"In the profile {profile.name}"
    if "not a recognized processor" in said:
        listed = re.search(r"accepted CPUs: (.+)", said)
        nearest = suggest(profile.cpu, listed[1].split(", ")) if listed else ""
        raise SkdeployError(
            f"{where}, 'cpu' is '{profile.cpu}', which is not an {profile.arch} core that LLVM "
            f"knows. {nearest}".strip()
        )
    if profile.gpu and "Unknown Vulkan target" in said:
        raise SkdeployError(
            f"{where}, 'gpu.target' is '{profile.gpu.target}', which IREE does not know. "
            "Name the GPU's family, such as valhall3 for a Mali-G610."
        )
    if status:
        report = "\n".join(line[:200] for line in said.splitlines()[:2])
        raise SkdeployError(f"{where}, check 'cpu' and 'compiler_flags'. IREE said:\n{report}")


def try_flags(flags: list[str]) -> tuple[int, str]:
    """The compiler's exit status and messages for a small module."""
    from iree.compiler.tools.binaries import find_tool  # Slow to import; only builds need it.

    done = subprocess.run(
        [find_tool("iree-compile"), "-", *flags], input=_MODULE.encode(), capture_output=True
    )
    return done.returncode, done.stderr.decode(errors="replace")
