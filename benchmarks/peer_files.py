"""A checkpoint in each peer's own formats. Later runs reuse the files."""

import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.peers import IK_LLAMA, ONNX, peer_environment
from benchmarks.timing import WORK
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.evaluation import evaluate
from skdeploy.export.graph import is_composite, trace
from skdeploy.export.language import LanguageModel
from skdeploy.export.models import load_model
from skdeploy.export.ops.layers import LINEAR
from skdeploy.export.quantize.passages import PassageCache, read_passages, read_tokenizer
from skdeploy.export.shapes import DType, TensorType

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_IMPORTANCE_PASSAGES = 10
_SUPER_BLOCK = 256


def peer_model(checkpoint: Checkpoint, peer: str, weights: str) -> Path:
    """Returns the peer's counterpart of "q8" or "q4"."""
    family = "onnx" if peer == ONNX else "ik" if (peer, weights) == (IK_LLAMA, "q4") else "gguf"
    path = WORK / f"{checkpoint.fingerprint()[:16]}-{family}-{weights}"
    if not path.exists():
        partial = path.with_suffix(".partial")
        write = _onnx_command if peer == ONNX else _gguf_command
        done = subprocess.run(
            write(checkpoint, peer, weights, partial), capture_output=True, cwd=WORK
        )
        if done.returncode:
            raise SystemExit(f"{peer} cannot convert the model:\n{done.stderr.decode()[-2000:]}")
        partial.replace(path)
    return path


def files_of(model: Path) -> list[Path]:
    return [model] if model.is_file() else list(model.glob("*.onnx*"))


def _onnx_command(checkpoint: Checkpoint, peer: str, weights: str, path: Path) -> list[str | Path]:
    builder = [peer_environment() / "bin/python", "-m", "onnxruntime_genai.models.builder"]
    places = ["-i", checkpoint.folder, "-o", path, "-c", WORK / "onnx-cache"]
    options = ["--extra_options", "accuracy_level=4", "prune_lm_head=true"]
    return [*builder, *places, "-p", f"int{weights[1]}", "-e", "cpu", *options]


def _gguf_command(checkpoint: Checkpoint, peer: str, weights: str, path: Path) -> list[str | Path]:
    """ik_llama.cpp's wheel has the only `llama-quantize` that pip installs."""
    stem = WORK / checkpoint.fingerprint()[:16]
    source, importance = stem.with_suffix(".gguf"), stem.with_suffix(".imatrix")
    if not source.exists():
        _write_gguf(checkpoint, path)
        path.replace(source)
    program = next(peer_environment().glob("lib/*/site-packages/ik_llama_cpp/bin/llama-quantize"))
    if weights == "q8":
        return [program, "--pure", source, path, "Q8_0"]
    if not importance.exists():
        importance.write_bytes(_importance_matrix(checkpoint))
    options = ["--imatrix", importance, "--ignore-imatrix-rules"]
    if peer != IK_LLAMA:  # The type that llama.cpp itself gives the head.
        head = "q8_0" if checkpoint.config["hidden_size"] % _SUPER_BLOCK else "q6_K"
        options += ["--pure", "--output-tensor-type", head, "--token-embedding-type", head]
    return [program, *options, source, path, "Q4_0"]


def _importance_matrix(checkpoint: Checkpoint) -> bytes:
    """The mean square of each matrix's inputs, on the text that calibrates our own q4."""
    model, entries = load_model(checkpoint), []
    names = gguf.get_tensor_name_map(_ARCHITECTURES[checkpoint.model_type], len(model.attention))
    passages = read_passages(
        "calibration.txt", _IMPORTANCE_PASSAGES, read_tokenizer(checkpoint), model
    )

    def observe(node, operands):
        if is_composite(node.results[0], LINEAR):
            name = names.get_name(node.operands[1].parameter.name, [".weight"]).encode()
            squares = np.square(operands[0]).mean(0).astype("<f4")
            header = struct.pack(f"<i{len(name)}s2i", len(name), name, 1, len(squares))
            entries.append(header + squares.tobytes())

    def forward(ids):
        return model.hidden(ids, PassageCache(model.attention, *passages.shape))

    evaluate(
        trace(forward, TensorType([passages.size], DType.I32)), passages.ravel(), observer=observe
    )
    return struct.pack("<i", len(entries)) + b"".join(entries)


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
        writer.add_tensor(name, values.astype(np.float16) if values.ndim > 1 else values)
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
