"""Board profiles: what to compile for, read from TOML."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from .. import configs
from ..export.arguments import checked
from ..export.errors import SkdeployError
from .features import BASELINE, CPUINFO_NAMES, Arch, host_arch, host_features
from .tomlfile import read_toml, suggest, validate

Backend = Literal["cpu", "vulkan"]
Count = Annotated[int, Field(strict=True, gt=0)]
Text = Annotated[str, Field(min_length=1)]

HOST = "host"
_BUILT_IN = Path(configs.__file__).parent


class Gpu(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    target: Text
    """IREE's `--iree-vulkan-target`."""
    subgroup_size: Count
    max_binding_bytes: Count = 128 << 20
    """The driver's `maxStorageBufferRange`. Vulkan guarantees 128 MiB."""


class Profile(BaseModel):
    """A board, with `extends` and `host` resolved."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    description: str = ""
    backend: Backend = "cpu"
    arch: Arch
    cpu: Text = "generic"
    """The core that LLVM schedules for."""
    cpu_features: tuple[str, ...] = ()
    """LLVM's names, without the `+`."""
    memory_mb: Count | None = None
    threads: Count | None = None
    compiler_flags: tuple[str, ...] = ()
    device: Text | None = None
    runner: Text | None = None
    gpu: Gpu | None = None

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.backend == "vulkan" and self.gpu is None:
            raise ValueError("backend 'vulkan' needs a [gpu] table with target and subgroup_size.")
        if self.backend == "cpu" and self.gpu is not None:
            raise ValueError('a [gpu] table needs backend = "vulkan".')
        known = CPUINFO_NAMES[self.arch]
        for feature in self.cpu_features:
            if feature not in known:
                raise ValueError(
                    f"'cpu_features' has '{feature}', which is not a feature of {self.arch}. "
                    f"{suggest(feature, known)} The features are {', '.join(known)}."
                )
        missing = [name for name in BASELINE[self.arch] if name not in self.cpu_features]
        if missing and self.backend == "cpu":
            raise ValueError(
                f"'cpu_features' lacks {', '.join(missing)}. Modules for {self.arch} need "
                f"{', '.join(BASELINE[self.arch])}; a CPU without them cannot run one."
            )
        return self

    def to_toml(self) -> str:
        """A file that loads as this profile."""
        return format_toml(self.model_dump(exclude={"name"}, exclude_none=True))


class _GpuTable(BaseModel):
    model_config = ConfigDict(extra="forbid")

    target: Text | None = None
    subgroup_size: Count | None = None
    max_binding_bytes: Count | None = None


class _ProfileFile(BaseModel):
    """One file, which may leave any key to the profile that it extends."""

    model_config = ConfigDict(extra="forbid")

    extends: Text | None = None
    description: str | None = None
    backend: Backend | None = None
    arch: Literal[Arch, "host"] | None = None
    cpu: Text | None = None
    cpu_features: tuple[str, ...] | None = None
    memory_mb: Count | None = None
    threads: Count | None = None
    compiler_flags: tuple[str, ...] | None = None
    device: Text | None = None
    runner: Text | None = None
    gpu: _GpuTable | None = None


def profile_names() -> list[str]:
    """The built-in profiles."""
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


@checked
def load_profile(board: str | Path | Profile) -> Profile:
    """Load a built-in profile by name, or a user's from a file."""
    if isinstance(board, Profile):
        return board
    path = _locate(board, Path())
    values = _read_with_parents(path, ())
    if values.get("arch") == HOST:
        values["arch"] = host_arch()
        if "cpu_features" not in values and values.get("backend") != "vulkan":
            values = {"cpu": HOST, "cpu_features": host_features()} | values
    return validate(Profile, {"name": path.stem} | values, path)


def format_toml(values: dict[str, Any]) -> str:
    """TOML for a profile's keys. JSON spells their strings, numbers and lists as TOML does."""
    tables = {key: value for key, value in values.items() if isinstance(value, dict)}
    text = "".join(
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in values.items()
        if key not in tables
    )
    return text + "".join(f"\n[{key}]\n{format_toml(table)}" for key, table in tables.items())


def _locate(board: str | Path, folder: Path) -> Path:
    names = profile_names()
    if board in names:
        return _BUILT_IN / f"{board}.toml"
    path = folder / Path(board).expanduser()
    if path.is_file():
        return path
    if path.suffix == ".toml" or "/" in str(board):
        raise SkdeployError(f"There is no profile file at {path}.")
    raise SkdeployError(
        f"There is no board called '{board}'. {suggest(str(board), names)}\n"
        f"Give a .toml file, or one of: {', '.join(names)}."
    )


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        chain = " -> ".join(link.name for link in (*children, path))
        raise SkdeployError(f"{path}: 'extends' goes round in a circle: {chain}.")
    values = validate(_ProfileFile, read_toml(path), path).model_dump(exclude_none=True)
    if "extends" not in values:
        return values
    try:
        parent_path = _locate(values.pop("extends"), path.parent)
    except SkdeployError as error:
        raise SkdeployError(f"{path}: 'extends' is wrong. {error}") from error
    parent = _read_with_parents(parent_path, (*children, path.resolve()))
    if values.get("arch", parent.get("arch")) != parent.get("arch"):
        parent.pop("cpu_features", None)
    if "cpu_features" in values or "cpu_features" not in parent:
        # LLVM takes a core's features as given, so the parent's core would bring them back.
        parent.pop("cpu", None)
    if values.get("backend") == "cpu":
        parent.pop("gpu", None)
    merged = parent | values
    if "gpu" in parent and "gpu" in values:
        merged["gpu"] = parent["gpu"] | values["gpu"]
    merged["compiler_flags"] = parent.get("compiler_flags", ()) + values.get("compiler_flags", ())
    return merged
