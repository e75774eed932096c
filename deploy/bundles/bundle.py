"""A bundle: a folder with a manifest, a compiled module and the files that the host needs."""

import hashlib
import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from platformdirs import user_cache_path
from pydantic import BaseModel, ConfigDict, field_validator

from ...boards.profile import Profile
from ...boards.tomlfile import validate
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.formats import WeightFormat

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BUNDLE = Path(".skdeploy/bundle")
MANIFEST = "manifest.json"
MODULE = "model.vmfb"
PARAMETERS = "model.irpa"
VOCABULARY = "vocabulary.trie"
SHORTLIST, NARROW_CACHE = "shortlist", "narrow_cache"
"""The keys of `details` that a bundle with a two-stage head, or an 8-bit cache, has."""
FORMAT = "skdeploy-bundle"
VERSION = 1

Kind = Literal["language", "speech", "function"]
Weights = WeightFormat

_PLAIN_NAME = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)
_DEVICE_SUFFIXES = (".vmfb", ".irpa", ".trie", ".table")
_REBUILD = "Run `skdeploy build` again, or copy the bundle again."
_ALWAYS_HASHED_BYTES = 8 << 20
_CLOCK_STEP_NS = 2_000_000_000
_GPU_DRIVER_BYTES = 190_000_000
"""A Vulkan driver, its compiler and the compiled shaders: what lavapipe takes, and a margin."""


class FileEntry(BaseModel):
    model_config = ConfigDict(frozen=True)

    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(size=path.stat().st_size, sha256=digest)


class Manifest(BaseModel):
    """What a bundle holds. Unknown keys are ignored, so adding one needs no new version."""

    model_config = ConfigDict(frozen=True)

    format: str = FORMAT
    version: int = VERSION
    id: str = ""
    """The SHA-256 of all the other keys, and so of every file."""
    kind: Kind
    model: str
    model_type: str = ""
    source: str = ""
    """The checkpoint's folder or Hub id."""
    subfolder: str = ""
    revision: str = ""
    """The branch, tag or commit that was asked for, if any."""
    commit: str = ""
    """The Hub's commit that was built."""
    base: str = ""
    """The folder or Hub id of the model that an adapter was merged into."""
    base_commit: str = ""
    fingerprint: str = ""
    """The checkpoint's, when it was built."""
    build_key: str = ""
    """A hash of everything that went into the build."""
    profile: Profile
    weights: Weights
    kernels: bool = True
    compiler_version: str
    flags: tuple[str, ...] = ()
    entries: dict[str, str]
    """Each function's signature."""
    vocab_size: int = 0
    max_positions: int = 0
    stop_ids: tuple[int, ...] = ()
    prefill_chunk: int = 0
    can_rewind: bool = False
    weight_bytes: int = 0
    bytes_per_token: int = 0
    """The weights that one decode step reads."""
    cache_bytes_per_position: int = 0
    cache_fixed_bytes: int = 0
    scratch_bytes: int = 0
    step_version: int = 0
    """Of the module's step entries; 0 if it has none."""
    state: tuple[dict[str, str | int], ...] = ()
    """The name, kind and size of each part of the state that the step entries keep."""
    details: dict[str, Any] = {}
    """What only this kind of bundle needs."""
    files: dict[str, FileEntry]

    @field_validator("files")
    @classmethod
    def _check_names(cls, files: dict[str, FileEntry]) -> dict[str, FileEntry]:
        for name in files:
            if not _PLAIN_NAME.fullmatch(name):
                raise ValueError(
                    f"the file name {name!r} is not a plain name inside the bundle's folder."
                )
        return files

    @property
    def external_weights(self) -> bool:
        return PARAMETERS in self.files

    @property
    def device_files(self) -> tuple[str, ...]:
        """The names of the files that the runner reads."""
        return tuple(name for name in self.files if name.endswith(_DEVICE_SUFFIXES))

    @property
    def device_bytes(self) -> int:
        return sum(self.files[name].size for name in self.device_files)

    @property
    def resident_bytes(self) -> int:
        """The module and its weights. Tables are mapped too, but few of their pages are read."""
        return sum(self.files[name].size for name in (MODULE, PARAMETERS) if name in self.files)

    def memory_bytes(self, positions: int = 0) -> int:
        """The memory that the module needs with this many positions in its cache."""
        cache = self.cache_fixed_bytes + positions * self.cache_bytes_per_position
        driver = _GPU_DRIVER_BYTES if self.profile.gpu else 0
        return self.resident_bytes + self.scratch_bytes + cache + driver

    def encode(self) -> bytes:
        """Returns the contents of the manifest's file, with its id."""
        values = self.model_dump(mode="json")
        values["id"] = _checksum(values)
        return f"{json.dumps(values, indent=2)}\n".encode()

    def write(self, folder: Path) -> None:
        """Store the manifest in `folder`, with its id."""
        (folder / MANIFEST).write_bytes(self.encode())


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    @checked
    def open(cls, folder: str | Path) -> Self:
        """Read a bundle, and check every file against the manifest."""
        folder = Path(folder).expanduser().absolute()
        manifest = read_manifest(folder)
        for name, entry in manifest.files.items():
            _check_file(folder / name, entry)
        return cls(folder, manifest)

    @property
    def id(self) -> str:
        """16 hex digits that change with any byte of the bundle."""
        return self.manifest.id[:16]

    @property
    def device_files(self) -> tuple[str, ...]:
        """The names of the files that go to the board."""
        return self.manifest.device_files


def refuse_if_rebuilt(folder: Path, bundle_id: str) -> None:
    """Called after reading a bundle's files, it shows that they were that bundle's."""
    if not read_manifest(folder).id.startswith(bundle_id):
        raise SkdeployError(f"{folder} was built again while in use. Start anew.")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise SkdeployError(
            f"There is no bundle at {folder}: it has no {MANIFEST}. "
            "Make one with `skdeploy build`, or name one with --bundle."
        )
    return parse_manifest(path.read_bytes(), path)


def parse_manifest(data: bytes, where: object) -> Manifest:
    """The manifest in `data`; `where` names it in errors."""
    try:
        values = json.loads(data)
    except ValueError as error:
        raise SkdeployError(f"{where} is damaged: {error}. {_REBUILD}") from error
    if not isinstance(values, dict) or values.get("format") != FORMAT:
        raise SkdeployError(f"{where} is not the manifest of a skdeploy bundle.")
    version = values.get("version")
    if isinstance(version, int) and version > VERSION:
        raise SkdeployError(
            f"{where} has format version {version}, and this skdeploy reads up to {VERSION}. "
            "Upgrade skdeploy, or build the bundle again with this one."
        )
    try:
        manifest = validate(Manifest, values, where)
    except SkdeployError as error:
        raise SkdeployError(f"{error}\nThe manifest is damaged. {_REBUILD}") from error
    if manifest.id != _checksum(values):
        raise SkdeployError(f"{where} is damaged or was edited: its id does not match. {_REBUILD}")
    return manifest


def _checksum(values: Mapping[str, Any]) -> str:
    content = {key: value for key, value in values.items() if key != "id"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _check_file(path: Path, entry: FileEntry) -> None:
    if not path.is_file():
        raise SkdeployError(f"{path} is missing from the bundle. {_REBUILD}")
    status = path.stat()
    if status.st_size != entry.size:
        state = "truncated" if status.st_size < entry.size else "damaged"
        raise SkdeployError(
            f"{path} is {state}: it has {status.st_size:,} bytes, not {entry.size:,}. {_REBUILD}"
        )
    # Hashing the weights would delay every first token, so a good result is remembered until the
    # file is next written. A write within one step of the file system's clock could go unseen.
    is_settled = time.time_ns() - status.st_ctime_ns > _CLOCK_STEP_NS
    stamp = f"{entry.sha256} {status.st_dev} {status.st_ino} {status.st_ctime_ns}"
    record = user_cache_path("skdeploy") / "hashed" / hashlib.sha256(bytes(path)).hexdigest()
    with suppress(OSError):
        if record.read_text() == stamp:
            return
    if FileEntry.of(path) != entry:
        raise SkdeployError(f"{path} is damaged: its SHA-256 is not the manifest's. {_REBUILD}")
    if is_settled and entry.size > _ALWAYS_HASHED_BYTES:
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(stamp)
