"""A checkpoint in each peer's own formats. Later runs reuse the files."""

import struct
import subprocess
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from benchmarks.peer_gguf import tensor_names, write_gguf
from benchmarks.peers import IK_LLAMA, ONNX, peer_environment
from benchmarks.timing import WORK
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.evaluation import evaluate
from skdeploy.export.graph import is_composite, trace
from skdeploy.export.models import load_model
from skdeploy.export.ops.layers import LINEAR
from skdeploy.export.quantize.passages import PassageCache, read_passages, read_tokenizer
from skdeploy.export.shapes import DType, TensorType

_IMPORTANCE_PASSAGES = 10
_SUPER_BLOCK = 256


def peer_model(checkpoint: Checkpoint, peer: str, weights: str) -> Path:
    """Returns the peer's counterpart of "q8" or "q4"."""
    family = "onnx" if peer == ONNX else "ik" if (peer, weights) == (IK_LLAMA, "q4") else "gguf"
    path = WORK / f"{checkpoint.fingerprint()[:16]}-{family}-{weights}"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if peer == ONNX:
            _convert(peer, _onnx_command(checkpoint, weights, partial))
        elif weights == "q8":
            write_gguf(checkpoint, partial, GGMLQuantizationType.Q8_0)
        else:
            _convert(peer, _q4_command(checkpoint, peer, partial))
        partial.replace(path)
    return path


def files_of(model: Path) -> list[Path]:
    return [model] if model.is_file() else list(model.glob("*.onnx*"))


def _convert(peer: str, command: list[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, cwd=WORK)
    if done.returncode:
        raise SystemExit(f"{peer} cannot convert the model:\n{done.stderr.decode()[-2000:]}")


def _onnx_command(checkpoint: Checkpoint, weights: str, path: Path) -> list[str | Path]:
    builder = [peer_environment() / "bin/python", "-m", "onnxruntime_genai.models.builder"]
    places = ["-i", checkpoint.folder, "-o", path, "-c", WORK / "onnx-cache"]
    options = ["--extra_options", "accuracy_level=4", "prune_lm_head=true"]
    return [*builder, *places, "-p", f"int{weights[1]}", "-e", "cpu", *options]


def _q4_command(checkpoint: Checkpoint, peer: str, path: Path) -> list[str | Path]:
    """ik_llama.cpp's wheel has the only `llama-quantize` that pip installs."""
    stem = WORK / checkpoint.fingerprint()[:16]
    source, importance = stem.with_suffix(".gguf"), stem.with_suffix(".imatrix")
    if not source.exists():
        write_gguf(checkpoint, path, GGMLQuantizationType.F16)
        path.replace(source)
    program = next(peer_environment().glob("lib/*/site-packages/ik_llama_cpp/bin/llama-quantize"))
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
    names = tensor_names(checkpoint)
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
