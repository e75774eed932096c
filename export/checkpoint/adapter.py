"""A LoRA adapter as PEFT saves it: its files, and where its base is."""

import re
from pathlib import Path

from ..errors import SkdeployError
from ..progress import Progress
from .adapter_settings import read_adapter_settings
from .files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, WEIGHTS_INDEX
from .source import Source, locate
from .tensors import refuse_other_formats

NAME_THE_BASE = (
    "Name the base with --base: a folder or a Hugging Face id of the bf16, f16 or f32 model that "
    "the adapter was trained on."
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_IN_A_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/?")
# Unsloth trains on its 4-bit copy of a model, and itself merges into the one without this ending.
_QUANTISED_COPY = re.compile(r"(unsloth/[^/]+?)(-unsloth)?-bnb-4bit", re.IGNORECASE)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def _is_folder(start: Path, name: str) -> bool:
    try:
        return (start / Path(name).expanduser()).is_dir()
    except (OSError, RuntimeError):  # Another computer's path may be another user's here.
        return False


def _is_named_after(adapter: Path, start: Path, name: str) -> bool:
    """Returns whether the training wrote to a folder with its base's id, as in out/owner/model."""
    if start == Path() and (start / name / CONFIG).exists():
        return False  # PEFT, run from here, would load this one.
    return bool(_HUB_ID.fullmatch(name)) and adapter.is_relative_to((start / name).resolve())


class Adapter:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.config_path = source.folder / ADAPTER_CONFIG
        self.weights_path = source.folder / ADAPTER_WEIGHTS
        self.settings = read_adapter_settings(self.config_path)

    def locate_base(
        self, base: str | Path | None, revision: str | None, progress: Progress
    ) -> Source:
        """Finds `base`, or else the model that the adapter's settings name."""
        if base is None:
            source = self._locate_own_base(progress)
        else:
            if base == self.settings.base_model_name_or_path and not _is_folder(Path(), str(base)):
                revision = revision or self._base_revision
            source = locate(base, revision, None, progress)
        if is_adapter(source.folder) and source.folder != self.source.folder:
            raise SkdeployError(
                f"The base of {self.source.name}, {source.name}, is an adapter too. "
                "Merge that one into its own base with PEFT, and name the result with --base."
            )
        return source

    def fetch_weights(self, progress: Progress) -> None:
        self.source.fetch_adapter(progress)
        if not self.weights_path.exists():
            for path in self.source.folder.glob("adapter_model.*"):
                refuse_other_formats(path)
            raise SkdeployError(
                f"{self.source.folder} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}. Pickles are "
                "not read: save the adapter again with PEFT's `save_pretrained(FOLDER)`. "
                f"If the model there is merged already, remove {ADAPTER_CONFIG}."
            )

    @property
    def _base_revision(self) -> str | None:
        # Unsloth used to sign its adapters in this field.
        return None if self.settings.revision in ("", "unsloth") else self.settings.revision

    def _locate_own_base(self, progress: Progress) -> Source:
        name, folder = self.settings.base_model_name_or_path, self.source.folder
        has_model = (folder / WEIGHTS).exists() or (folder / WEIGHTS_INDEX).exists()
        # On the Hub a merged copy often lies beside its adapter, and only its owner can remove it.
        if name == self.source.name if self.source.commit else has_model:
            raise SkdeployError(
                f"{folder} holds both an adapter and a whole model, which may be merged already. "
                f"If it is, remove {ADAPTER_CONFIG}. If it is the base, name it with --base."
            )
        if not name:
            raise SkdeployError(f"{self.config_path} names no base model. {NAME_THE_BASE}")
        # A relative path starts where the training ran, which is usually above its output.
        for start in (Path(), *(() if self.source.commit else (folder, *folder.parents))):
            if _is_folder(start, name) and not _is_named_after(folder, start, name):
                return locate(start / Path(name).expanduser(), None, None, progress)
        model, revision = name, self._base_revision
        if cached := _IN_A_CACHE.fullmatch(name.replace("\\", "/")):
            model, revision = f"{cached[1]}/{cached[2]}", cached[3]
        if copy := _QUANTISED_COPY.fullmatch(model):
            model, revision = copy[1], None
        try:
            return locate(model, revision, None, progress)
        except SkdeployError as error:
            raise SkdeployError(
                f"{self.config_path} names the base {name!r}. {error}\n{NAME_THE_BASE}"
            ) from error
