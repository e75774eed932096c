"""What `pack` lays out in a root file system: the runtime, the models and their licences."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distribution, distributions
from pathlib import Path

from ...boards.runtime.libraries import make_variable, shared_library, static_library
from ...boards.runtime.portable import Libc, portable_runner
from ...boards.runtime.zig import SOURCE_FOLDER
from ...export.checkpoint.licence import LICENCE, heading
from ...export.errors import SkdeployError
from ...export.progress import Progress
from ..bundles.bundle import MANIFEST, Bundle
from ..bundles.known import ANSWERS
from .server_settings import DEFAULT_LISTEN
from .service_files import INITS, PACKED_PROGRAM, PACKED_UNIT, SETTINGS, UNPRIVILEGED, settings_text

MODELS = "usr/share/skdeploy"
DOCUMENTS = "usr/share/doc"

_UNKNOWN_LICENCE = b"No licence is known: the checkpoint had no licence file, and named none.\n"
_ONLY_NAMES_APACHE = heading("the model card") + b"license: apache-2.0\n"


@dataclass(frozen=True)
class File:
    content: bytes | Path
    mode: int = 0o644

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size


@dataclass(frozen=True)
class Link:
    target: str


Overlay = Mapping[str, File | Link]
"""By path from the root. Folders are implied."""


def runtime_files(
    arch: str, libc: Libc, library_folder: str, *, is_static: bool, progress: Progress
) -> Overlay:
    program = portable_runner(arch, libc=None if is_static else libc, progress=progress)
    shared = shared_library(arch, libc)
    description = (
        "Name: skd\n"
        "Description: Runs skdeploy bundles\n"
        f"Version: {make_variable('VERSION')}\n"
        "Cflags: -I/usr/include\n"
        f"Libs: -L/{library_folder} -lskd\n"
        f"Libs.private: {make_variable('LIBS')}\n"
    )
    return {
        PACKED_PROGRAM[1:]: File(program, 0o755),
        "usr/include/skd.h": File(SOURCE_FOLDER / "include/skd.h"),
        f"{library_folder}/libskd.a": File(static_library(arch, libc)),
        f"{library_folder}/libskd.so": Link(shared.name),
        f"{library_folder}/{shared.name}": File(shared),  # Android's takes the link's place.
        f"{library_folder}/pkgconfig/skd.pc": File(description.encode()),
    }


def service_files(*, only_systemd: bool) -> Overlay:
    """Of these, only BusyBox init's starts the server without being enabled."""
    options = [("listen", DEFAULT_LISTEN), ("user", UNPRIVILEGED)]
    files = {SETTINGS[1:]: File(settings_text(options).encode())}
    for name, init in INITS.items():
        text = init.text(PACKED_PROGRAM, None).encode()
        if name == "systemd":
            files[PACKED_UNIT[1:]] = File(text)
        elif not only_systemd:
            files[init.path[1:]] = File(text, 0o755)
    return files


def runtime_licence(*, is_static: bool) -> bytes:
    """Ours, and those of what ziglang links into the runtime."""
    zig = distribution("ziglang")
    linked = {"Zig, whose compiler support routines it holds": "ziglang/LICENSE"}
    if is_static:
        linked["musl, the C library that skd holds"] = "ziglang/lib/libc/musl/COPYRIGHT"
    folder = Path(str(zig.locate_file("")))
    texts = (heading(name) + (folder / path).read_bytes() for name, path in linked.items())
    return b"\n".join([heading("skdeploy") + _apache_licence(), *texts])


def model_files(bundle: Bundle) -> Overlay:
    """The files that the board reads, under a manifest that lists only those.

    That manifest says nothing of where the bundle was built.
    """
    manifest, folder = bundle.manifest, f"{MODELS}/{bundle.manifest.kind}"
    entries = {name: manifest.files[name] for name in (*manifest.device_files, ANSWERS)}
    files = {name: File(bundle.folder / name) for name in entries}
    folders = {key: "" for key in ("source", "base") if Path(getattr(manifest, key)).is_absolute()}
    packed = manifest.model_copy(update={"files": entries, "build_key": ""} | folders)
    files[MANIFEST] = File(packed.encode())
    return {f"{folder}/{name}": file for name, file in files.items()}


def model_licence(bundle: Bundle) -> bytes:
    manifest = bundle.manifest
    text = (bundle.folder / LICENCE).read_bytes() if LICENCE in manifest.files else _UNKNOWN_LICENCE
    if text == _ONLY_NAMES_APACHE:  # Whoever passes the model on must give a copy of it.
        text += b"\n" + _apache_licence()
    notice = (
        f"The {manifest.kind} model in /{MODELS}/{manifest.kind} is {manifest.model},\n"
        f"changed by skdeploy: it is compiled, with {manifest.weights} weights.\n\n"
    )
    return notice.encode(errors="replace") + text


def licence_warning(bundle: Bundle) -> str | None:
    """Says so if the pack lacks the text of the model's licence."""
    model = bundle.manifest.model
    remedy = "put its text in the checkpoint's folder as LICENSE, and build again."
    if LICENCE not in bundle.manifest.files:
        return f"No licence is known for {model}. If you may pass the model on, {remedy}"
    text = (bundle.folder / LICENCE).read_bytes()
    is_only_named = text.startswith(heading("the model card")) and text.count(b"==== From ") == 1
    if is_only_named and text != _ONLY_NAMES_APACHE:
        return f"{model} only names its licence. If a copy must go with the model, {remedy}"
    return None


def _apache_licence() -> bytes:
    """The Apache License 2.0, which is also skdeploy's own."""
    # A checkout's own egg-info may come first, and has none.
    for installed in distributions(name="skdeploy"):
        if text := installed.read_text("licenses/LICENSE"):
            return text.encode()
    raise SkdeployError("This installation of skdeploy lacks its LICENSE file. Install it again.")
