"""Pack bundles and the runtime into one file, for a system image or a package manager."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, get_args

from ...boards.runtime.portable import Libc
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from ..bundles.bundle import Bundle, FileEntry
from ..bundles.text_tables import REFUSED, UNCHECKED
from . import debian
from .archives import write_deb, write_tar
from .overlay import (
    DOCUMENTS,
    File,
    Link,
    licence_warning,
    model_files,
    model_licence,
    runtime_files,
    runtime_licence,
    service_files,
)

Format = Literal["tar", "deb"]
Part = Literal["runtime", "models"]

_DEFAULT_TIME = 946_684_800
"""The start of 2000. GNU tar warns of a time of 0."""
_LATEST_TIME = 8**11 - 1


@dataclass(frozen=True)
class PackResult:
    path: Path
    size: int
    sha256: str
    package: str
    """A deb's name, and that of the folder of licences under usr/share/doc."""
    arch: str
    libc: Libc
    warnings: tuple[str, ...] = ()


@checked
def pack(
    bundles: Bundle | str | Path | Sequence[Bundle | str | Path],
    output: str | Path,
    *,
    format: Format,
    libc: Libc | None = None,
    only: Part | None = None,
    progress: Progress = silent,
) -> PackResult:
    """Write a language bundle, a speech bundle or one of each, with the runtime, to `output`.

    `libc` is the board's C library. With musl and no GPU, `skd` is static and so runs on any Linux.
    That is the default for a tar; for a deb or a GPU it is glibc. `only` leaves out the other part,
    so that each can be updated alone. Files are dated $SOURCE_DATE_EPOCH, or else 2000-01-01.
    """
    _check_choice("format", format, get_args(Format))
    _check_choice("libc", libc, (*get_args(Libc), None))
    _check_choice("only", only, (*get_args(Part), None))
    if libc == "android" and format == "deb":
        raise SkdeployError("Android cannot install a deb. Give --format tar.")
    time = _source_date()
    opened = _open_bundles([bundles] if isinstance(bundles, Bundle | str | Path) else bundles)
    arch = opened[0].manifest.profile.arch
    has_gpu = any(bundle.manifest.profile.gpu for bundle in opened)
    libc = libc or ("glibc" if has_gpu or format == "deb" else "musl")
    is_static = libc == "musl" and not has_gpu
    models = [] if only == "runtime" else opened
    kinds = [bundle.manifest.kind for bundle in models]
    name = f"skd-{kinds[0] if len(kinds) == 1 else only}" if only else "skd"

    path = Path(output).expanduser().absolute()
    with _replacing(path) as file:
        overlay: dict[str, File | Link] = {}
        if only != "models":
            folder = debian.library_folder(arch, libc) if format == "deb" else "usr/lib"
            overlay |= runtime_files(arch, libc, folder, is_static=is_static, progress=progress)
            if libc != "android":
                overlay |= service_files(only_systemd=format == "deb")
            overlay[f"{DOCUMENTS}/{name}/copyright"] = File(runtime_licence(is_static=is_static))
        for bundle, kind in zip(models, kinds, strict=True):
            overlay |= model_files(bundle)
            overlay[f"{DOCUMENTS}/{name}/LICENSE.{kind}"] = File(model_licence(bundle))
        progress(f"Writing {output}", 0, 0)
        if format == "tar":
            write_tar(file, overlay, time)
        else:
            parts: list[str] = [*kinds]
            needs = ["skd-runtime"]
            if only != "models":
                parts, needs = ["runtime", *kinds], debian.dependencies(libc, is_static=is_static)
            needs += ["libvulkan1"] if has_gpu else []
            control = debian.control_files(overlay, name, parts, arch, needs, time)
            write_deb(file, overlay, control, time)
        for bundle in models:
            if Bundle.open(bundle.folder) != bundle:
                raise SkdeployError(f"{bundle.folder} was built again meanwhile. Pack it again.")
    written = FileEntry.of(path)
    warnings = [
        f"`skd` will refuse what needs the {part} of {bundle.manifest.model}: {reason}"
        for bundle in models
        for part, reason in bundle.manifest.details.get(REFUSED, {}).items()
    ]
    warnings += [
        f"The text tables of {bundle.manifest.model} are unchecked. Run `skd check` on a board."
        for bundle in models
        if UNCHECKED in bundle.manifest.details
    ]
    if format == "deb" and time == _DEFAULT_TIME:
        warnings.append("Set SOURCE_DATE_EPOCH, or apt may take a later package for a downgrade.")
    warnings += filter(None, map(licence_warning, models))
    return PackResult(path, written.size, written.sha256, name, arch, libc, tuple(warnings))


def _check_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if value not in choices:
        known = " or ".join(filter(None, choices))
        raise SkdeployError(f"The value of `{name}` is {value!r}, but should be {known}.")


def _source_date() -> int:
    text = os.environ.get("SOURCE_DATE_EPOCH") or str(_DEFAULT_TIME)
    if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) <= _LATEST_TIME):
        raise SkdeployError(f"SOURCE_DATE_EPOCH is {text!r}, but should be seconds since 1970.")
    return int(text)


def _open_bundles(given: Sequence[Bundle | str | Path]) -> list[Bundle]:
    """Returns them in order of kind, and refuses those that cannot go on one board."""
    by_kind: dict[str, Bundle] = {}
    for each in given:
        bundle = Bundle.open(each.folder if isinstance(each, Bundle) else each)
        kind = bundle.manifest.kind
        if kind == "function":
            raise SkdeployError(
                f"{bundle.folder} holds functions, which only `push` can put on a board. "
                "Pack a language or speech bundle."
            )
        if not any(name.endswith(".table") for name in bundle.device_files):
            raise SkdeployError(
                f"An earlier skdeploy built {bundle.folder}, and a board cannot run it alone. "
                "Run `skdeploy build` again."
            )
        if (other := by_kind.setdefault(kind, bundle)).id != bundle.id:
            raise SkdeployError(
                f"{other.folder} and {bundle.folder} are both {kind} bundles. Give only one."
            )
    bundles = [by_kind[kind] for kind in sorted(by_kind)]
    if not bundles:
        raise SkdeployError("There is nothing to pack. Give at least one bundle.")
    if len({bundle.manifest.profile.arch for bundle in bundles}) > 1:
        built = " and ".join(f"{x.folder} is for {x.manifest.profile.arch}" for x in bundles)
        raise SkdeployError(f"{built}. Build both with one --board.")
    return bundles


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    if path.exists() and not path.is_file():
        raise SkdeployError(f"{path} is not a regular file. Name the file to write with -o.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}.packing")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
