"""llama.cpp as the peer: its driver program, and a checkpoint in its own formats.

It needs a C compiler, `pip install gguf`, and `pip install llama-cpp-python` (which builds
llama.cpp for this machine) in this environment or in the one that SKDEPLOY_PEER names.
"""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import platformdirs
from numpy.typing import NDArray

from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.language import LanguageModel
from skdeploy.export.models import load_model

WORK = platformdirs.user_cache_path("skdeploy") / "benchmarks"

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


def compile_c(name: str, *flags: str) -> Path:
    """Build benchmarks/NAME.c for this machine."""
    WORK.mkdir(parents=True, exist_ok=True)
    source, program = Path(__file__).with_name(f"{name}.c"), WORK / name
    command = ["cc", "-O3", "-march=native", "-ffast-math", source, "-o", program, *flags]
    subprocess.run(command, check=True)
    return program


@cache
def peer_program() -> Path:
    prefix = Path(os.environ.get("SKDEPLOY_PEER", sys.prefix))
    package = next(prefix.glob("lib/python*/site-packages/llama_cpp"), None)
    if package is None:
        sys.exit(f"{prefix} has no llama-cpp-python. Install it, or set SKDEPLOY_PEER to its venv.")
    include, lib = package.parent / "include", package / "lib"
    flags = f"-I{include}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-Wno-deprecated-declarations"
    program = compile_c("llama_peer", *flags, "-lllama")
    features = subprocess.run([program, "info"], capture_output=True, text=True, check=True).stdout
    if platform.machine() == "x86_64" and "AVX2 = 1" not in features:
        sys.exit(f"This llama.cpp is not built for AVX2, so it is no fair peer: {features}")
    return program


def peer_model(checkpoint: Checkpoint, weights: str) -> Path:
    """The GGUF file for "f32", or for "q8" or "q4" as llama.cpp's own Q8_0 or Q4_0."""
    program, path = peer_program(), WORK / f"{checkpoint.fingerprint()[:16]}-{weights}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if weights == "f32":
            _write_gguf(checkpoint, partial)
        else:
            source = peer_model(checkpoint, "f32")
            subprocess.run([program, "quantize", source, partial, weights], check=True)
        partial.replace(path)
    return path


def peer_logits(model: Path, ids: Sequence[int]) -> NDArray[np.float32]:
    """The logits that follow each id: [len(ids), vocabulary]."""
    command, request = [peer_program(), "score", model], np.array(ids, "<i4").tobytes()
    output = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    return np.frombuffer(output, np.float32).reshape(len(ids), -1)


def weight_bytes(model: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(model).tensors)


def _write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    model, config = load_model(checkpoint), checkpoint.config
    spec, architecture = model.attention[0], _ARCHITECTURES[checkpoint.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("no_vocab")  # So that the peer is not charged for loading one.
    writer.add_vocab_size(model.vocab_size)
    writer.add_context_length(model.max_positions)
    writer.add_block_count(len(model.attention))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_dim)
    writer.add_value_length(spec.head_dim)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 1e4))
    if spec.window:
        writer.add_sliding_window(spec.window)
    for name, values in _tensors(checkpoint, model):
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(
    checkpoint: Checkpoint, model: LanguageModel
) -> Iterator[tuple[str, NDArray[np.float32]]]:
    family = checkpoint.model_type
    names = gguf.get_tensor_name_map(_ARCHITECTURES[family], len(model.attention)).mapping
    for stem, (_, name) in names.items():
        for suffix in (".weight", ".bias"):
            key = stem + suffix
            if not key.startswith(("model.", "lm_head.")) or not checkpoint.has(key):
                continue
            if key.startswith("model.model."):
                continue
            values = checkpoint.parameter(key, checkpoint.shape(key)).parameter.read()
            if family == "gemma3_text" and key.endswith("norm.weight"):
                values = values + 1
            if family == "llama" and stem.endswith(("q_proj", "k_proj")):
                # llama.cpp rotates neighbours in this family, and the checkpoint the two halves.
                halves = values.reshape(-1, 2, model.attention[0].head_dim // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            yield name + suffix, values
