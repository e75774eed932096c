"""The programs that run a module on a board: IREE's own, or our portable runtime."""

from pathlib import Path

from ..export.errors import SkdeployError
from ..export.progress import Progress, silent
from .runtime.portable import OLDEST_GLIBC, portable_runner
from .runtime.upstream import can_run_iree_runner, iree_runner

__all__ = ["choose_runner", "iree_runner", "portable_runner"]


def choose_runner(
    arch: str,
    backend: str,
    *,
    glibc: tuple[int, int] | None,
    has_libstdcxx: bool,
    progress: Progress = silent,
) -> Path:
    """A program that takes `iree-run-module`'s flags: IREE's if it starts there, else ours.

    `arch` is that of the board's userland, which is taken to be musl's if it has no glibc.
    """
    if can_run_iree_runner(arch, glibc=glibc, has_libstdcxx=has_libstdcxx):
        return iree_runner(arch, progress=progress)
    if backend == "cpu":
        return portable_runner(arch, progress=progress)
    if glibc and glibc < OLDEST_GLIBC:
        raise SkdeployError(
            f"A {backend} bundle needs glibc 2.17 or later, or musl. Build for the board's CPU."
        )
    return portable_runner(arch, libc="glibc" if glibc else "musl", progress=progress)
