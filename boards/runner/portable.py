"""Cross-compiles the portable runner from the C files beside this one."""

import hashlib
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from .store import cached_program

SOURCE_FOLDER = Path(__file__).parent
C_FLAGS = ("-std=c11", "-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64", "-Wall", "-Wextra", "-pthread")
_ZIGLANG = "ziglang==0.17.1"
_TARGETS = {
    # Without NEON, so that the runner starts on the CPUs that it has to refuse.
    "armv7": ("-target", "arm-linux-musleabihf", "-mcpu=generic+v7a+vfp3d16-neon-d32"),
    "aarch64": ("-target", "aarch64-linux-musl", "-mcpu=baseline"),
    "x86_64": ("-target", "x86_64-linux-musl", "-mcpu=baseline"),
}


def portable_runner(arch: str, *, progress: Progress = silent) -> Path:
    """Our runner as a static program for `arch`, compiled on first use."""
    if arch not in _TARGETS:
        raise SkdeployError(f"There is no runner for {arch}, only for {', '.join(_TARGETS)}.")
    digest = hashlib.sha256(repr(zig_flags(arch)).encode())
    for source in sorted(SOURCE_FOLDER.glob("*.[ch]")):
        digest.update(source.read_bytes())

    def make(program: Path) -> None:
        progress(f"Compiling the runner for {arch} (once)", 0, 0)
        _compile(arch, program)

    return cached_program(f"portable-{arch}-{digest.hexdigest()[:16]}", "skdeploy-runner", make)


def zig_flags(arch: str) -> list[str]:
    return [*_TARGETS[arch], *C_FLAGS, "-Werror", "-O2", "-static", "-s"]


def _compile(arch: str, program: Path) -> None:
    if find_spec("ziglang") is None:
        raise SkdeployError(
            f"IREE has no runner for this {arch} board, and compiling ours needs ziglang. "
            f"It is the extra `arm32`: {shlex.quote(sys.executable)} -m pip install {_ZIGLANG}"
        )
    sources = sorted(SOURCE_FOLDER.glob("*.c"))
    result = subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", *zig_flags(arch), *sources, "-o", program],
        cwd=program.parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        raise SkdeployError(f"ziglang could not compile the runner for {arch}:\n{result.stderr}")
