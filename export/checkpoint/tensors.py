"""The tensors of a checkpoint folder: listed now, read when asked for."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..errors import SkdeployError
from .files import ADAPTER_CONFIG, CONFIG, WEIGHTS, WEIGHTS_INDEX, read_start, shard_names

Floats = NDArray[np.float32]

FLOAT_TYPES = ("BF16", "F16", "F32")
MERGE_ADAPTER = (
    "Merge it into its base model with PEFT (`model.merge_and_unload().save_pretrained(FOLDER)`), "
    "save the tokenizer there too, and build that folder."
)
USE_ORIGINAL = "Use the original bf16, f16 or f32 checkpoint, and choose the size with --weights."
_CONVERT_PICKLE = (
    "Pickles can run code, so they are never read. Load the model with transformers and call "
    "`save_pretrained(FOLDER)`, which writes safetensors."
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")

# What torch.compile, FSDP and activation checkpointing insert anywhere in a name, then what
# DDP, PEFT and task heads put before it.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"^((module|base_model|pretrained_model|language_model|model)\.)+")

_WEIGHTS_PER_READ = 1 << 22


def unwrapped_name(key: str) -> str:
    """A tensor's name without what training's wrappers insert in it."""
    return _WRAPPERS.sub("", key)


def bare_name(key: str) -> str:
    """A tensor's name without the prefixes that depend on how the model was wrapped."""
    return _PREFIXES.sub("", unwrapped_name(key))


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]

    def read(self, columns: slice | None = None) -> Floats:
        """Returns the values, or only some columns of a matrix."""
        if not self.shape:
            with _open(self.path) as file:
                return np.array(file.get_tensor(self.key), np.float32)
        shape = (self.shape[0], len(range(self.shape[1])[columns])) if columns else self.shape
        values = np.empty(shape, np.float32)
        for span in self.spans():
            values[span] = self.columns(span, columns) if columns else self.rows(span)
        return values

    def spans(self) -> list[slice]:
        """Returns runs of rows. Reopening the file for each keeps a large table out of memory."""
        count, step = self.shape[0], max(1, _WEIGHTS_PER_READ // max(1, math.prod(self.shape[1:])))
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def rows(self, span: slice) -> Floats:
        return self._part(span)

    def columns(self, span: slice, columns: slice) -> Floats:
        return self._part((span, columns))

    def require_floats(self) -> None:
        if self.dtype not in FLOAT_TYPES:
            raise SkdeployError(
                f"{self.key} in {self.path} has the type {self.dtype}, so this checkpoint "
                f"looks already quantised. {USE_ORIGINAL}"
            )

    def equals(self, other: "StoredTensor") -> bool:
        if self == other:
            return True
        return self.shape == other.shape and all(
            np.array_equal(self.rows(span), other.rows(span)) for span in self.spans()
        )

    def _part(self, index: slice | tuple[slice, slice]) -> Floats:
        with _open(self.path) as file:
            return np.asarray(file.get_slice(self.key)[index], np.float32)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would load from this folder."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / WEIGHTS_INDEX).exists():
        return [folder / name for name in shard_names(folder / WEIGHTS_INDEX)]
    for path in sorted(folder.iterdir()):
        if path.name != "training_args.bin":
            refuse_other_formats(path)
    inner = sorted(x.parent for name in (CONFIG, ADAPTER_CONFIG) for x in folder.glob(f"*/{name}"))
    advice = (
        f"Did you mean {inner[-1]}?"
        if inner
        else "Pickles and GGUF files are not read: save the model with `save_pretrained(FOLDER)`."
    )
    raise SkdeployError(f"{folder} has neither {WEIGHTS} nor {WEIGHTS_INDEX}. {advice}")


def refuse_other_formats(path: Path) -> None:
    if path.suffix.lower() == ".gguf":
        raise SkdeployError(f"{path} is a GGUF file, which is for llama.cpp. {USE_ORIGINAL}")
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise SkdeployError(f"{path} is a PyTorch pickle, not safetensors. {_CONVERT_PICKLE}")


def list_tensors(files: list[Path]) -> dict[str, StoredTensor]:
    """Every tensor in the files, by its bare name."""
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        for tensor in tensors_in(path):
            first = tensors.setdefault(bare_name(tensor.key), tensor)
            if first is not tensor:
                raise SkdeployError(
                    f"{first.key} in {first.path} and {tensor.key} in {path} name the same "
                    "weight. Save the model again, into an empty folder."
                )
            if ".lora_" in tensor.key:
                raise SkdeployError(
                    f"{path} holds an unmerged LoRA adapter ({tensor.key}). {MERGE_ADAPTER}"
                )
    return tensors


def tensors_in(path: Path) -> list[StoredTensor]:
    with _open(path) as file:
        views = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return [
            StoredTensor(path, key, view.get_dtype(), tuple(view.get_shape()))
            for key, view in views.items()
        ]


def _open(path: Path) -> Any:
    start = read_start(path, 64)
    try:
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        if start.startswith(b"GGUF"):
            raise SkdeployError(f"{path} is really a GGUF file. {USE_ORIGINAL}") from error
        if start.startswith(b"PK\x03\x04"):
            raise SkdeployError(f"{path} is really a PyTorch pickle. {_CONVERT_PICKLE}") from error
        raise SkdeployError(
            f"{path} is truncated or damaged ({path.stat().st_size:,} bytes; {error}). "
            "Copy or download it again."
        ) from error
