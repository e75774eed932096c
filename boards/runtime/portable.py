"""Cross-compiles our runtime's program, `skd`, from the C files around this one."""

import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from . import bionic
from .store import cached_program
from .zig import COLD_SOURCES, OBJECT_FLAGS, SOURCE_FOLDER, compile_objects, run_zig

Libc = Literal["glibc", "musl", "android"]

C_FLAGS = ("-std=c11", "-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64", "-Wall", "-Wextra", "-pthread")
OLDEST_GLIBC = (2, 17)
_OWN_HEAP = ("-DSKD_OWN_HEAP", "program/heap.c")
# For each architecture: Zig's name, the suffix of its ABI, and the least CPU.
_TARGETS = {
    # Without NEON, so that the runtime starts on the CPUs that it has to refuse.
    "armv7": ("arm", "eabihf", "generic+v7a+vfp3d16-neon-d32"),
    # Android keeps a second stack in x18. Sparing it everywhere lets all builds share objects.
    "aarch64": ("aarch64", "", "baseline+reserve_x18"),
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
        flags = zig_flags(arch, libc)
        if libc == "android":
            objects = compile_objects(flags, all_sources(), program)
            loader = f"-Wl,--dynamic-linker={bionic.loader_of(arch)}"
            bionic.link(flags, objects, program, "-pie", loader)
        else:
            compile_with_zig(flags, program, link_flags=() if libc else _OWN_HEAP)

    return cached_program(cache_key(arch, libc), "skd", make)


def zig_flags(arch: str, libc: Libc | None = None) -> list[str]:
    name, suffix, cpu = _TARGETS[arch]
    calls = []
    if libc == "android" and arch == "armv7":  # It passes floats in the integer registers.
        suffix, calls = "eabi", ["-mfloat-abi=softfp"]
    abi = f"gnu{suffix}.{OLDEST_GLIBC[0]}.{OLDEST_GLIBC[1]}" if libc == "glibc" else f"musl{suffix}"
    target = ["-target", f"{name}-linux-{abi}", f"-mcpu={cpu}", "-dynamic" if libc else "-static"]
    return [*target, *calls, *C_FLAGS, "-Werror", "-O2", "-s"]


def cache_key(arch: str, libc: Libc | None) -> str:
    """Names what is built for this target from the sources as they are now."""
    settings = (zig_flags(arch, libc), OBJECT_FLAGS, COLD_SOURCES)
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(SOURCE_FOLDER.rglob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"portable-{arch}-{libc or 'static'}-{digest.hexdigest()[:16]}"


def all_sources() -> list[Path]:
    # Relative names keep this computer's paths out of the program.
    names = (path.relative_to(SOURCE_FOLDER) for path in SOURCE_FOLDER.rglob("*.c"))
    return sorted(name for name in names if not name.is_relative_to(bionic.FOLDER))


def compile_with_zig(
    flags: Sequence[str],
    output: Path,
    sources: Iterable[str | Path] | None = None,
    *,
    link_flags: Sequence[str] = (),
) -> None:
    """Compiles and links `sources`, which are relative to `SOURCE_FOLDER`. The default is all."""
    with tempfile.TemporaryDirectory() as scratch:
        chosen = all_sources() if sources is None else sources
        objects = compile_objects(flags, chosen, Path(scratch, "sources"))
        # Zig builds its C library anew, in a minute, for each level that a program is linked at.
        run_zig("cc", *flags, *link_flags, *objects, "-o", output.absolute())
