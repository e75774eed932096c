"""`skd check-text` as a program of its own, so that a build for a board need not compile all of
`skd` for this computer too."""

import hashlib
import platform
from pathlib import Path

from ...export.errors import SkdeployError
from ..features import host_arch
from .portable import Libc, compile_with_zig, zig_flags
from .store import cached_program
from .zig import SOURCE_FOLDER

_SOURCES = (
    "base.c",
    "os/pages.c",
    "engine/tables.c",
    "engine/text_answers.c",
    "program/check_text.c",
)


def text_checker() -> Path:
    """Returns the program for this computer, compiled on first use."""
    if platform.system() != "Linux":
        raise SkdeployError("their checker runs only on Linux.")
    libc: Libc | None = "glibc" if platform.libc_ver()[0] == "glibc" else None
    flags = [*zig_flags(host_arch(), libc), "-Dcheck_text=main"]
    sources = [*map(SOURCE_FOLDER.joinpath, _SOURCES), *sorted(SOURCE_FOLDER.glob("text/**/*.c"))]
    digest = hashlib.sha256(repr(flags).encode())
    for path in [*sources, *sorted(SOURCE_FOLDER.rglob("*.h"))]:
        digest.update(path.read_bytes())
    names = [path.relative_to(SOURCE_FOLDER) for path in sources]
    return cached_program(
        f"text-checker-{digest.hexdigest()[:16]}",
        "check-text",
        lambda program: compile_with_zig(flags, program, names),
    )
