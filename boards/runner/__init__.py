"""The programs that run a module on a board: IREE's own, or the portable one in this folder."""

from pathlib import Path

from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from .portable import portable_runner
from .upstream import can_run_iree_runner, iree_runner

__all__ = ["choose_runner", "iree_runner", "portable_runner"]


def choose_runner(
    arch: str,
    backend: str,
    *,
    glibc: tuple[int, int] | None,
    has_libstdcxx: bool,
    progress: Progress = silent,
) -> Path:
    """The runner for a board whose userland is `arch`: IREE's if it starts there, else ours."""
    if can_run_iree_runner(arch, glibc=glibc, has_libstdcxx=has_libstdcxx):
        return iree_runner(arch, progress=progress)
    if backend != "cpu":
        raise SkdeployError(
            f"A {backend} bundle needs iree-run-module, which runs on aarch64 and x86-64 with "
            "glibc 2.27 or later and libstdc++, and this board lacks one of those. "
            "Build for the board's CPU instead, or name a runner of your own in the profile."
        )
    return portable_runner(arch, progress=progress)
