"""The tensors of a checkpoint folder: listed now, read when asked for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..errors import SkdeployError
from .files import ADAPTER_CONFIG, WEIGHTS, WEIGHTS_INDEX, read_start, shard_names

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


def bare_name(key: str) -> str:
    """A tensor's name without the prefixes that depend on how the model was wrapped."""
    return _PREFIXES.sub("", _WRAPPERS.sub("", key))


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> NDArray[np.float32]:
        values = np.empty(self.shape, np.float32)
        for rows, part in self._parts():
            values[rows] = part
        return values

    def equals(self, other: "StoredTensor") -> bool:
        return self.shape == other.shape and all(
            np.array_equal(mine.astype(np.float32), theirs.astype(np.float32))
            for (_, mine), (_, theirs) in zip(self._parts(), other._parts(), strict=True)
        )

    def _parts(self) -> Iterator[tuple[Any, NDArray[Any]]]:
        """Runs of rows. Reopening the file for each keeps a large table's pages out of memory."""
        if len(self.shape) < 2:
            with _open(self.path) as file:
                yield ..., file.get_tensor(self.key)
            return
        step = max(1, _WEIGHTS_PER_READ // max(1, int(np.prod(self.shape[1:]))))
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            with _open(self.path) as file:
                yield rows, file.get_slice(self.key)[rows]


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would load from this folder."""
    if (folder / ADAPTER_CONFIG).exists():
        raise SkdeployError(
            f"{folder} holds a LoRA adapter ({ADAPTER_CONFIG}), not a whole model. {MERGE_ADAPTER} "
            f"If these weights are merged already, remove {ADAPTER_CONFIG}."
        )
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / WEIGHTS_INDEX).exists():
        return [folder / name for name in shard_names(folder / WEIGHTS_INDEX)]
    for path in sorted(folder.iterdir()):
        if path.name != "training_args.bin":
            refuse_other_formats(path)
    inner = sorted(path.parent for path in folder.glob("*/config.json"))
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
        for tensor in _tensors_in(path):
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


def _tensors_in(path: Path) -> list[StoredTensor]:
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
