"""Runs ziglang, the cross-compiler, on the C files around this one."""

import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...export.errors import SkdeployError

SOURCE_FOLDER = Path(__file__).parent
OBJECT_FLAGS = ("-I.", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections")
COLD_SOURCES = (
    *("program", "hal/vulkan", "text/template", "text/calls"),
    *("engine/bundle_files.c", "engine/model.c", "engine/options.c", "engine/question.c"),
    *("speech/formats.c", "speech/usage.c", "vm/container.c", "vm/module.c", "vm/parameters.c"),
)
"""These take little of a token's time, and are compiled for size."""


def compile_objects(flags: Sequence[str], sources: Iterable[str | Path], stem: Path) -> list[Path]:
    """Compiles `sources`, relative to `SOURCE_FOLDER`, to objects whose paths start with `stem`.

    Zig caches each object under its flags. Those are the same for a static program, a dynamic one
    and the libraries, so a source is compiled once for all of them.
    """
    groups: dict[str, list[Path]] = {}
    for source in map(Path, sources):
        is_cold = any(map(source.is_relative_to, COLD_SOURCES))
        groups.setdefault("-Os" if is_cold else "-O2", []).append(source)
    common = [flag for flag in flags if flag not in ("-static", "-dynamic")]
    objects = {level: Path(f"{stem.absolute()}{level}.o") for level in groups}
    for level, group in groups.items():
        run_zig("cc", *common, *OBJECT_FLAGS, level, *group, "-r", "-o", objects[level])
    return list(objects.values())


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
