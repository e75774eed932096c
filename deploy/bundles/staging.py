"""Writing a bundle of any kind: made beside its folder, then swapped in whole."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...boards.profile import Profile
from ...boards.protocol import STEP_VERSION
from ...export.errors import SkdeployError
from .bundle import FORMAT, MANIFEST, FileEntry, Kind, Manifest, Weights

if TYPE_CHECKING:
    from ...boards.compile import Compiled

NO_KERNEL = "no_kernel"
"""The key in a manifest's details that lists a warning for each large operation without one."""


@dataclass(frozen=True)
class Recipe:
    """How to build, whatever the model."""

    profile: Profile
    weights: Weights
    external_weights: bool = False
    kernels: bool = True
    context: int | None = None
    """None means the longest that the model has and the board can bind."""
    exact_head: bool = False


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a kind's builder has put in the folder."""

    kind: Kind
    compiled: "Compiled"
    vocab_size: int = 0
    stop_ids: Sequence[int] = ()
    details: Mapping[str, Any] = field(default_factory=dict)


def describe(folder: Path, recipe: Recipe, contents: Contents, **origin: str) -> Manifest:
    """The manifest for the files in `folder`. `origin` holds its keys about the model."""
    compiled = contents.compiled
    without_kernels = {NO_KERNEL: list(compiled.no_kernel)} if compiled.no_kernel else {}
    values = {
        "kind": contents.kind,
        "profile": recipe.profile,
        "weights": recipe.weights,
        "kernels": recipe.kernels,
        "compiler_version": compiled.compiler_version,
        "flags": compiled.flags,
        "entries": compiled.entries,
        "vocab_size": contents.vocab_size,
        "max_positions": compiled.max_positions,
        "stop_ids": contents.stop_ids,
        "prefill_chunk": compiled.prefill_chunk,
        "can_rewind": compiled.can_rewind,
        "weight_bytes": compiled.weight_bytes,
        "bytes_per_token": compiled.bytes_per_token,
        "cache_bytes_per_position": compiled.cache_bytes_per_position,
        "cache_fixed_bytes": compiled.cache_fixed_bytes,
        "step_version": STEP_VERSION if compiled.state else 0,
        "state": [part._asdict() for part in compiled.state],
        "scratch_bytes": compiled.scratch_bytes,
        "details": {**contents.details, **without_kernels},
        "files": {name: FileEntry.of(folder / name) for name in _file_names(folder)},
    }
    return Manifest.model_validate(values | origin)


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `output` if the block ends without an error."""
    output = output.resolve()
    _check_replaceable(output)
    with _workshop(output) as workshop:
        new, old = workshop / "new", workshop / "old"
        new.mkdir()
        yield new
        _check_replaceable(output)
        if output.exists():
            output.rename(old)
        new.rename(output)


@contextmanager
def _workshop(output: Path) -> Iterator[Path]:
    """A locked folder on the same file system, cleared of what a killed build left in it."""
    workshop = output.with_name(f".{output.name}.building")
    workshop.mkdir(parents=True, exist_ok=True)
    lock = os.open(workshop, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SkdeployError(
                f"Another build is writing {output}. Wait for it, or choose another folder with -o."
            ) from None
        try:
            _clear(workshop, output)
            yield workshop
        finally:
            _clear(workshop, output)
            workshop.rmdir()
    finally:
        os.close(lock)


def _clear(workshop: Path, output: Path) -> None:
    if (workshop / "old").exists() and not output.exists():
        (workshop / "old").rename(output)  # The build ended between its two renames.
    for name in ("new", "old"):
        shutil.rmtree(workshop / name, ignore_errors=True)


def _check_replaceable(output: Path) -> None:
    """Only a bundle, with nothing of the user's in it, may be deleted."""
    elsewhere = "choose another folder with -o."
    if Path.cwd().is_relative_to(output):
        raise SkdeployError(f"A bundle replaces its whole folder, and you are in it; {elsewhere}")
    if not output.exists():
        return
    if not output.is_dir():
        raise SkdeployError(f"{output} is a file, and a bundle is a folder; {elsewhere}")
    if output.is_mount():
        raise SkdeployError(
            f"A bundle replaces its whole folder, and {output} is a mount point. "
            f"Use a folder inside it, such as -o {output / 'bundle'}."
        )
    present = _file_names(output)
    listed = _listed_files(output)
    if present and listed is None:
        raise SkdeployError(
            f"{output} is not a bundle, or its manifest is damaged, so it is left alone. "
            f"Delete it, or {elsewhere}"
        )
    if foreign := [name for name in present if name not in (listed or ())]:
        raise SkdeployError(
            f"{output} holds files that are not the bundle's: {', '.join(foreign[:5])}. "
            f"Move them out, or {elsewhere}"
        )


def _listed_files(folder: Path) -> set[str] | None:
    """What a manifest of any version claims, or None if the folder has no such thing."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return {MANIFEST, *manifest["files"]} if manifest["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _file_names(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files)
