"""A checkpoint folder: its settings, its tensors and its tokenizer's files."""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError

from ..errors import SkdeployError
from ..primitives import Parameter
from ..progress import Progress, silent
from ..tensor import Tensor, apply
from . import hub
from .files import CONFIG, TEXT_FILES, TOKENIZER, read_json, read_start
from .licence import LICENCE, read_licence
from .stop_tokens import read_stop_ids
from .tensors import (
    FLOAT_TYPES,
    USE_ORIGINAL,
    StoredTensor,
    bare_name,
    list_tensors,
    refuse_other_formats,
    weight_files,
)

Settings = TypeVar("Settings", bound=BaseModel)

# Where bitsandbytes, GPTQ and AWQ; MLX; and compressed-tensors describe their formats.
_QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")


class Checkpoint:
    """A model as transformers saves it. Opening one checks its files and reads no weights."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.folder = folder
        self.config_path = folder / CONFIG
        self._weight_files = weight_files(folder)
        self.config: Mapping[str, Any] = _read_config(self.config_path)
        self.model_type: str = self.config["model_type"]
        self._tensors = list_tensors(self._weight_files)
        self._parameters: dict[str, Parameter] = {}

    @classmethod
    def open(cls, model: str | Path, *, progress: Progress = silent) -> Self:
        """Open a folder or, where there is none of that name, a Hugging Face id."""
        path = Path(model).expanduser()
        if path.is_dir():
            return cls(path.resolve(), path.resolve().name)
        if path.exists():
            refuse_other_formats(path)
            raise SkdeployError(f"{path} is a file. Name the model's folder: {path.parent}")
        if isinstance(model, Path) or model.startswith(("/", ".", "~")):
            raise SkdeployError(f"There is no folder {model}. Check the path.")
        return cls(hub.fetch(model, progress), model)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every token that a file declares to end a reply, or that ends the template's turns."""
        return read_stop_ids(self.folder)

    @cached_property
    def licence(self) -> bytes:
        """What the model card and any licence files say. It is empty if there are neither."""
        return read_licence(self.folder)

    def text_files(self) -> list[Path]:
        """The tokenizer, template and settings files that the host needs at run time."""
        return [path for pattern in TEXT_FILES for path in sorted(self.folder.glob(pattern))]

    def copy_text_files(self, destination: Path) -> None:
        """Copy `text_files`, and the licence if there is one.

        The tokenizer loses its indentation, which is half of a large one.
        """
        if self.licence:
            (destination / LICENCE).write_bytes(self.licence)
        for path in self.text_files():
            copy = destination / path.relative_to(self.folder)
            copy.parent.mkdir(exist_ok=True)
            if path.name == TOKENIZER:
                compact = json.dumps(read_json(path), ensure_ascii=False, separators=(",", ":"))
                copy.write_text(compact, encoding="utf-8", errors="backslashreplace")
            else:
                copy.write_bytes(read_start(path))

    def fingerprint(self, *, without: str = "") -> str:
        """A hash of the contents of every file that a build reads, but for one of that name."""
        digest = hashlib.sha256()
        for path in self.text_files() + self._weight_files:
            if path.name == without:
                continue
            digest.update(path.relative_to(self.folder).as_posix().encode())
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def settings(self, schema: type[Settings]) -> Settings:
        """config.json, validated. A value that the schema refuses is reported by its key."""
        try:
            return schema.model_validate(self.config)
        except ValidationError as error:
            problems = "\n".join(_describe(problem) for problem in error.errors())
            raise SkdeployError(f"{self.config_path} cannot be used:\n{problems}") from error

    def has(self, key: str) -> bool:
        return bare_name(key) in self._tensors

    def shape(self, key: str) -> tuple[int, ...]:
        return self._stored(key).shape

    def same_values(self, first: str, second: str) -> bool:
        return self._stored(first).equals(self._stored(second))

    def parameter(self, key: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor `key`, whatever prefixes its name was saved with, read lazily as f32."""
        stored = self._stored(key)
        if stored.dtype not in FLOAT_TYPES:
            raise SkdeployError(
                f"{stored.key} in {stored.path} has the type {stored.dtype}, so this checkpoint "
                f"looks already quantised. {USE_ORIGINAL}"
            )
        if stored.shape != shape:
            raise SkdeployError(
                f"{stored.key} in {stored.path} has the shape {list(stored.shape)}, but {CONFIG} "
                f"implies {list(shape)}. Check that both files come from the same model."
            )
        name = bare_name(key)
        if name not in self._parameters:
            self._parameters[name] = Parameter(key, shape, stored.read, digest=str(self.folder))
        return apply(self._parameters[name])

    def unused_tensors(self) -> list[str]:
        """The bare names of the tensors that `parameter` has not been asked for."""
        return sorted(self._tensors.keys() - self._parameters.keys())

    def _stored(self, key: str) -> StoredTensor:
        if not self.has(key):
            raise SkdeployError(
                f"{self.folder} lacks the tensor {key}, which its {CONFIG} calls for. "
                "Check that the weights are complete and come from the same model."
            )
        return self._tensors[bare_name(key)]


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    for key in _QUANTISATION_KEYS:
        if config.get(key):
            raise SkdeployError(f"{path} has {key}: the model is already quantised. {USE_ORIGINAL}")
    if not isinstance(config.get("model_type"), str):
        raise SkdeployError(f'{path} has no model_type. Add the model\'s family, such as "llama".')
    return config


def _describe(problem: Mapping[str, Any]) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    key = ".".join(map(str, problem["loc"]))
    if not key:
        return f"  {reason}"
    if problem["type"] == "missing":
        return f"  {key} is missing."
    return f"  {key} = {problem['input']!r}: {reason}"
