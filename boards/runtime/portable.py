"""Cross-compiles our runtime's program, `skd`, from the C files around this one."""

import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from .store import cached_program

Libc = Literal["glibc", "musl"]

SOURCE_FOLDER = Path(__file__).parent
C_FLAGS = ("-std=c11", "-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64", "-Wall", "-Wextra", "-pthread")
OLDEST_GLIBC = (2, 17)
_OBJECT_FLAGS = ("-I.", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections")
_COLD_FOLDERS = ("program", "hal/vulkan", "text/template", "text/calls")
"""These take little of a token's time, and are compiled for size."""
_OWN_HEAP = ("-DSKD_OWN_HEAP", "program/heap.c")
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

    def make(program: Path) -> None:
        progress(f"Compiling the runtime for {arch} (once)", 0, 0)
        compile_with_zig(zig_flags(arch, libc), program, link_flags=() if libc else _OWN_HEAP)

    return cached_program(cache_key(arch, libc), "skd", make)


def zig_flags(arch: str, libc: Libc | None = None) -> list[str]:
    name, suffix, cpu = _TARGETS[arch]
    abi = f"gnu{suffix}.{OLDEST_GLIBC[0]}.{OLDEST_GLIBC[1]}" if libc == "glibc" else f"musl{suffix}"
    target = ["-target", f"{name}-linux-{abi}", f"-mcpu={cpu}", "-dynamic" if libc else "-static"]
    return [*target, *C_FLAGS, "-Werror", "-O2", "-s"]


def cache_key(arch: str, libc: Libc | None) -> str:
    """Names what is built for this target from the sources as they are now."""
    settings = (zig_flags(arch, libc), _OBJECT_FLAGS, _COLD_FOLDERS)
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(SOURCE_FOLDER.rglob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"portable-{arch}-{libc or 'static'}-{digest.hexdigest()[:16]}"


def all_sources() -> list[Path]:
    # Relative names keep this computer's paths out of the program.
    return sorted(path.relative_to(SOURCE_FOLDER) for path in SOURCE_FOLDER.rglob("*.c"))


def compile_with_zig(
    flags: Sequence[str],
    output: Path,
    sources: Iterable[str | Path] | None = None,
    *,
    link_flags: Sequence[str] = (),
) -> None:
    """Compiles and links `sources`, which are relative to `SOURCE_FOLDER`. The default is all.

    Zig caches each object under its flags. Those are the same for a static program, a dynamic one
    and the libraries, so a source is compiled once for all of them.
    """
    groups: dict[str, list[Path]] = {}
    for source in all_sources() if sources is None else map(Path, sources):
        is_cold = any(map(source.is_relative_to, _COLD_FOLDERS))
        groups.setdefault("-Os" if is_cold else "-O2", []).append(source)
    common = [flag for flag in flags if flag not in ("-static", "-dynamic")]
    with tempfile.TemporaryDirectory() as scratch:
        objects = {level: Path(scratch, f"sources{level}.o") for level in groups}
        for level, group in groups.items():
            run_zig("cc", *common, *_OBJECT_FLAGS, level, *group, "-r", "-o", objects[level])
        # Zig builds its C library anew, in a minute, for each level that a program is linked at.
        run_zig("cc", *flags, *link_flags, *objects.values(), "-o", output.absolute())


def run_zig(*arguments: str | Path) -> None:
    result = subprocess.run(
        [sys.executable, "-m", "ziglang", *arguments],
        cwd=SOURCE_FOLDER,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        raise SkdeployError(f"ziglang could not compile the runtime:\n{result.stderr}")
