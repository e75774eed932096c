"""The small files of a checkpoint folder, and what is wrong with those that cannot be read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..errors import SkdeployError

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

TOKENIZER_CONFIG = "tokenizer_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
VOCAB, MERGES = "vocab.json", "merges.txt"

# Glob patterns of what the host needs at run time to turn text or sound into ids and back.
# Fingerprints depend on their order.
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = ("chat_template.jinja", PROCESSOR_TEMPLATE, "additional_chat_templates/*.jinja")
TEXT_FILES = (
    CONFIG,
    *TOKENIZER_FILES,
    *TEMPLATE_FILES,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
OLD_TOKENIZER_FILES = (VOCAB, MERGES, "tokenizer.model")
"""These count only where there is no tokenizer.json."""

Settings = TypeVar("Settings", bound=BaseModel)

_LFS_POINTER = b"version https://git-lfs"


def read_start(path: Path, size: int = -1) -> bytes:
    """The first `size` bytes of a file that must be the real thing and not a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as error:
        raise SkdeployError(
            f"Cannot read {path}: {error.strerror}. Copy or download the checkpoint again."
        ) from error
    if data.startswith(_LFS_POINTER):
        raise SkdeployError(
            f"{path} is a Git LFS pointer, not the file itself. "
            f"Run `git lfs install && git lfs pull` in {path.parent}."
        )
    return data


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_start(path))
    except (ValueError, RecursionError) as error:
        raise SkdeployError(
            f"{path} is not valid JSON: {error}. JSON allows no comments or trailing commas. "
            "Correct it, or save the checkpoint again."
        ) from error
    if not isinstance(content, dict):
        raise SkdeployError(f"{path} must hold a JSON object. Save the checkpoint again.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def validate_settings(schema: type[Settings], values: Mapping[str, Any], path: Path) -> Settings:
    """Checks a file's values. One that the schema refuses is reported by its key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = "\n".join(_describe(problem) for problem in error.errors())
        raise SkdeployError(f"{path} cannot be used:\n{problems}") from error


def _describe(problem: Mapping[str, Any]) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    key = ".".join(map(str, problem["loc"]))
    if not key:
        return f"  {reason}"
    if problem["type"] == "missing":
        return f"  {key} is missing."
    return f"  {key} = {problem['input']!r}: {reason}"


def shard_names(index: Path) -> list[str]:
    """The files that a sharded checkpoint's index refers to, all in the index's own folder."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise SkdeployError(f"{index} has no weight_map. Save the checkpoint again.")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise SkdeployError(
                f"{index} refers to {name!r}, which is not a file of its own folder. "
                "Save the checkpoint again."
            )
    return sorted(set(shards.values()))
