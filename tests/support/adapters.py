"""LoRA adapters as PEFT wrote them, and what it computes with them.

Their values are seeded, so the reference holds a recipe for each tensor in place of its bytes.
tests/reference/regenerate_adapters.py checks that the recipes give exactly what PEFT saved.
"""

import functools
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import checkpoints, speech_checkpoints

REFERENCE_FILE = checkpoints.REFERENCE_FOLDER / "adapters.jsonl"


@functools.cache
def reference():
    cases = map(json.loads, REFERENCE_FILE.read_text(encoding="utf-8").splitlines())
    return {case["name"]: case for case in cases}


def base_of(family):
    if family == "smollm2":
        return checkpoints.SMOLLM2
    return str((speech_checkpoints if family == "whisper" else checkpoints).tiny(family))


def values(recipe, family):
    """A recipe is [seed, shape, mean, spread], or [a key of the base, its number of rows]."""
    if isinstance(recipe[0], str):
        key, rows = recipe
        table = load_file(Path(base_of(family), "model.safetensors"))[key].astype(np.float32)
        return np.concatenate([table, -table[::-1]])[:rows]
    seed, shape, mean, spread, *transposed = recipe
    noise = np.random.RandomState(seed).normal(mean, spread, shape).astype(np.float32)
    return noise.T.copy() if transposed else noise


def write(folder, name="plain", **changes):
    """Write the adapter, with `changes` to its adapter_config.json, and return the folder."""
    folder, case = Path(folder), reference()[name]
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {key: values(recipe, case["family"]) for key, recipe in case["tensors"].items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = case["config"] | {"base_model_name_or_path": base_of(case["family"])} | changes
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    return folder
