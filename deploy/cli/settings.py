"""Where a value comes from: flag, skdeploy.toml, last build or push, profile, default."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, StrictBool

from ...boards.profile import HOST, Count, Profile, Text
from ...boards.tomlfile import read_toml, validate
from ...export.errors import SkdeployError
from ..bundles.bundle import DEFAULT_BUNDLE, DEFAULT_MODEL, SHORTLIST, Manifest, Weights
from ..language.preferences import Preferences

SETTINGS_FILE = Path("skdeploy.toml")
STATE_FILE = Path(".skdeploy/state.json")
LOCAL = "local"
STATE_VERSION = 1
_WHICH_CHECKPOINT = ("revision", "subfolder", "base")
"""These keys belong to the model that they were given with."""


File = Annotated[Path, AfterValidator(Path.expanduser)]


class Settings(Preferences):
    """The keys of skdeploy.toml, with their defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Text = DEFAULT_MODEL
    revision: Text | None = None
    subfolder: Text | None = None
    base: Text | None = None
    board: Text = HOST
    weights: Weights = "q8"
    external_weights: StrictBool = False
    kernels: StrictBool = True
    context: Count | None = None
    exact_head: StrictBool = False
    bundle: File = DEFAULT_BUNDLE
    device: Text | None = None
    remote_dir: Text | None = None
    runner: Text | None = None
    threads: Count | None = None
    max_tokens: Annotated[int, Field(strict=True, ge=0)] | None = None
    system: str | None = None
    speculation: StrictBool = True
    tools: File | None = None
    schema_file: File | None = Field(default=None, alias="schema")
    drop_oldest: StrictBool = False
    language: Text | None = None
    listen: Text | None = None
    wyoming: Text | None = None
    api_key_file: File | None = None

    def device_for(self, profile: Profile) -> str:
        return self.device or profile.device or LOCAL


def load_settings(**flags: Any) -> Settings:
    """The working folder's settings. A flag that is None was not given."""
    saved, last = _read_file(), _read_state()
    for key in _WHICH_CHECKPOINT:
        if not _is_same_model(flags.get("model"), saved.get("model")):
            saved.pop(key, None)
        if flags.get("model") or "model" in saved:
            last.pop(key, None)
    chosen = saved | {key: value for key, value in flags.items() if value is not None}
    if chosen.get("device", last.get("device")) != last.get("device"):
        # The folder of the last push is a folder on that board.
        last.pop("remote_dir", None)
    if not _is_same_model(chosen.get("model"), last.get("model")):
        last.pop("weights", None)
    return validate(Settings, last | chosen, "options")


def _is_same_model(chosen: str | None, last: str | None) -> bool:
    return len({Path(x).expanduser().resolve() for x in (chosen, last) if x}) < 2


def build_output(flag: Path | None) -> Path:
    """Where to build. The last `-o` does not count: another board's bundle may be there."""
    return flag or Path(_read_file().get("bundle", DEFAULT_BUNDLE))


def unbuilt_keys(bundle: Path, manifest: Manifest) -> list[str]:
    """The keys of skdeploy.toml that its own bundle was not built with."""
    wanted = _read_file()
    if bundle != wanted.get("bundle", DEFAULT_BUNDLE):
        return []
    for key in ("model", "base"):
        if key in wanted and (folder := Path(wanted[key]).expanduser()).is_dir():
            wanted[key] = str(folder.resolve())
    if "subfolder" in wanted:
        wanted["subfolder"] = "/".join(PurePosixPath(wanted["subfolder"]).parts)
    if wanted.get("revision") in (manifest.commit, manifest.revision or "main"):
        del wanted["revision"]
    if "board" in wanted:
        wanted["board"] = Path(wanted["board"]).stem
    built = {
        "model": manifest.source,
        "revision": manifest.revision,
        "subfolder": manifest.subfolder,
        "base": manifest.base,
        "board": manifest.profile.name,
        "weights": manifest.weights,
        "external_weights": manifest.external_weights,
        "kernels": manifest.kernels,
        "context": manifest.max_positions,
    }
    if SHORTLIST in manifest.details:  # A bundle may lack one whatever it was built with.
        built["exact_head"] = False
    return [key for key, value in built.items() if wanted.get(key, value) != value]


def remember(**values: str | Path | None) -> None:
    """Keep what a build or push used, for later commands. None forgets a value."""
    merged = _read_state() | values
    kept = {key: str(value) for key, value in merged.items() if value is not None}
    STATE_FILE.parent.mkdir(exist_ok=True)
    STATE_FILE.with_name(".gitignore").write_text("*\n")
    partial = STATE_FILE.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps({"version": STATE_VERSION, "settings": kept}, indent=2) + "\n")
    partial.replace(STATE_FILE)


def _read_file() -> dict[str, Any]:
    if not SETTINGS_FILE.exists():
        return {}
    settings = validate(Settings, read_toml(SETTINGS_FILE), SETTINGS_FILE)
    return settings.model_dump(exclude_unset=True, by_alias=True)


def _read_state() -> dict[str, Any]:
    if not STATE_FILE.exists():
        return {}
    try:
        state = json.loads(STATE_FILE.read_bytes())
        if state["version"] > STATE_VERSION:
            raise SkdeployError(f"{STATE_FILE} is from a later skdeploy. Upgrade, or delete it.")
        return Settings.model_validate(state["settings"]).model_dump(exclude_unset=True)
    except (ValueError, KeyError, TypeError) as error:
        raise SkdeployError(
            f"{STATE_FILE} is damaged. Delete it: it only records the last build and push."
        ) from error
