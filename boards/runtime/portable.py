"""Cross-compiles our runtime's program, `skd`, from the C files around this one."""

import hashlib
import subprocess
import sys
from pathlib import Path
from typing import Literal

from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from .store import cached_program

Libc = Literal["glibc", "musl"]

SOURCE_FOLDER = Path(__file__).parent
C_FLAGS = ("-std=c11", "-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64", "-Wall", "-Wextra", "-pthread")
OLDEST_GLIBC = (2, 17)
# For each architecture: Zig's name, the suffix of its ABI, and the least CPU.
_TARGETS = {
    # Without NEON, so that the runtime starts on the CPUs that it has to refuse.
    "armv7": ("arm", "eabihf", "generic+v7a+vfp3d16-neon-d32"),
    "aarch64": ("aarch64", "", "baseline"),
    "x86_64": ("x86_64", "", "baseline"),
}


def portable_runner(arch: str, *, libc: Libc | None = None, progress: Progress = silent) -> Path:
    """Our runtime as a program for `arch`, compiled on first use.

    Without `libc` it is static, and runs CPU bundles on any Linux. Vulkan bundles need one that is
    linked to the board's C library, because it must load the board's `libvulkan`.
    """
    if arch not in _TARGETS:
        raise SkdeployError(f"There is no runner for {arch}, only for {', '.join(_TARGETS)}.")
    flags = zig_flags(arch, libc)
    digest = hashlib.sha256(repr(flags).encode())
    for source in sorted(SOURCE_FOLDER.rglob("*.[ch]")):
        digest.update(source.read_bytes())

    def make(program: Path) -> None:
        progress(f"Compiling the runtime for {arch} (once)", 0, 0)
        compile_with_zig(flags, program)

    key = f"portable-{arch}-{libc or 'static'}-{digest.hexdigest()[:16]}"
    return cached_program(key, "skd", make)


def zig_flags(arch: str, libc: Libc | None = None) -> list[str]:
    name, suffix, cpu = _TARGETS[arch]
    abi = f"gnu{suffix}.{OLDEST_GLIBC[0]}.{OLDEST_GLIBC[1]}" if libc == "glibc" else f"musl{suffix}"
    target = ["-target", f"{name}-linux-{abi}", f"-mcpu={cpu}", "-dynamic" if libc else "-static"]
    return [*target, *C_FLAGS, "-Werror", "-O2", "-s"]


def compile_with_zig(flags: list[str], program: Path) -> None:
    # Relative names keep this computer's paths out of the program.
    sources = sorted(path.relative_to(SOURCE_FOLDER) for path in SOURCE_FOLDER.rglob("*.c"))
    result = subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", *flags, "-I.", *sources, "-o", program.absolute()],
        cwd=SOURCE_FOLDER,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        raise SkdeployError(f"ziglang could not compile the runtime:\n{result.stderr}")
