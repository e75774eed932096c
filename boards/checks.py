"""Whether a board can run what a profile builds, and what to do where it cannot."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..export.errors import SkdeployError
from .facts import Facts
from .features import BASELINE
from .profile import Profile
from .recommend import recommend_cpu_profile

_FEATURE_TITLES = {"neon": "NEON", "vfp4": "VFPv4"}
_OTHER_FOLDER = "Choose another folder with --remote-dir."


@dataclass(frozen=True)
class Problem:
    code: str
    """A stable name, for scripts."""
    message: str
    remedy: str
    fatal: bool = True
    """False for a warning."""

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".rstrip()


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB" if size >= 10**7 else f"{size / 1e6:.1f} MB"


def refuse(problems: Iterable[Problem], device: str, *, advice: str = "") -> None:
    """Raise if any of the problems is fatal."""
    fatal = [f"  {problem}" for problem in problems if problem.fatal]
    if fatal:
        raise SkdeployError(
            "\n".join([f"The bundle cannot run on {device}:", *fatal, advice]).strip()
        )


def check_board(facts: Facts, profile: Profile, *, memory_bytes: int = 0) -> list[Problem]:
    """Check the CPU, the memory that a bundle needs, and that the folder can hold a runner."""
    return [
        *check_programs(facts),
        *check_cpu(facts, profile),
        *check_memory(facts, memory_bytes),
        *check_folder(facts, 0),
    ]


def check_programs(facts: Facts) -> Iterator[Problem]:
    if facts.missing_programs:
        yield Problem(
            "missing-program",
            f"The board has no {', '.join(facts.missing_programs)} on its PATH.",
            "Install coreutils, or a BusyBox with those applets.",
        )


def check_cpu(facts: Facts, profile: Profile | None) -> Iterator[Problem]:
    """With no profile, check that some profile would do."""
    if facts.arch is None:
        yield Problem(
            "unsupported-cpu",
            f"The board runs a {facts.bits}-bit {facts.machine} system.",
            "skdeploy builds for x86-64, 64-bit ARM and ARMv7 only.",
        )
        return
    if profile is not None and profile.backend == "vulkan":
        return  # Its module holds no code for the CPU.
    best = recommend_cpu_profile(facts)
    remedy = f"Build with --board {best or 'FILE'}; `skdeploy doctor` can write a profile."
    lacking = [name for name in BASELINE[facts.arch] if name not in facts.cpu_features]
    if lacking:
        titles = " and ".join(_FEATURE_TITLES[name] for name in lacking if name in _FEATURE_TITLES)
        yield Problem(
            "unsupported-cpu",
            f"The board's CPU ({facts.cpu}) lacks {titles}, and a module would crash on it.",
            "Use a board with NEON and VFPv4: a Cortex-A7 or later.",
        )
    elif profile is not None and profile.arch != facts.arch:
        kernel = (
            f" on an {facts.machine} kernel" if facts.bits == 32 and "64" in facts.machine else ""
        )
        yield Problem(
            "wrong-architecture",
            f"The bundle is for {profile.arch} (profile {profile.name}), but the board runs a "
            f"{facts.bits}-bit {facts.arch} system{kernel}.",
            remedy,
        )
    elif profile is not None:
        missing = [name for name in profile.cpu_features if name not in facts.cpu_features]
        if missing:
            yield Problem(
                "missing-cpu-feature",
                f"The bundle uses {', '.join(missing)} (profile {profile.name}), which the "
                f"board's CPU ({facts.cpu}) lacks.",
                remedy,
            )


def check_memory(facts: Facts, needed: int) -> Iterator[Problem]:
    smaller = "build with --weights q4 or a smaller model."
    if facts.memory_bytes is not None and needed > facts.memory_bytes:
        yield Problem(
            "too-little-memory",
            f"The bundle needs {megabytes(needed)} of memory, and the board has "
            f"{megabytes(facts.memory_bytes)}.",
            smaller.capitalize(),
        )
    elif facts.available_bytes is not None and needed > facts.available_bytes:
        yield Problem(
            "memory-in-use",
            f"The bundle needs {megabytes(needed)} of memory, and only "
            f"{megabytes(facts.available_bytes)} is free, so it may be slow or be killed.",
            f"Stop other programs, or {smaller}",
            fatal=False,
        )


def check_folder(facts: Facts, needed: int) -> Iterator[Problem]:
    folder = facts.folder
    if not folder.writable:
        yield Problem(
            "read-only-folder", f"{folder.path} is read-only for this user.", _OTHER_FOLDER
        )
    if not folder.executable:
        yield Problem(
            "noexec-folder",
            f"{folder.path} is mounted noexec, so the runner cannot start from it.",
            _OTHER_FOLDER,
        )
    if folder.free_bytes is not None and needed > folder.free_bytes:
        yield Problem(
            "disk-full",
            f"The disk is too full: {megabytes(needed)} must be copied, and {folder.path} has "
            f"{megabytes(folder.free_bytes)} free.",
            "Free some space, or choose another folder with --remote-dir.",
        )
