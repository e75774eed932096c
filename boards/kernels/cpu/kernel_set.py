"""Which kernels compute each fused operation, and on which tensors."""

import os
from dataclasses import dataclass, replace

from ....export.language import AttentionSpec, HeadNorm
from ....export.primitives import Parameter
from ....export.quantize import WeightPlan
from ....export.shapes import DType, TensorType
from ....export.tensor import Tensor
from ...profile import HOST, Profile
from ..interface import (
    PREFILL_CHUNK,
    Attention,
    CacheLayout,
    KernelSet,
    Norm,
    Projection,
    SelfAttention,
)
from .attention import LARGEST_HEAD, Attend
from .formats import Format, weight_format
from .heads import HEAD_LANES, Heads
from .isa import InstructionSet, instruction_set
from .keyvalues import POSITIONS, Cache, CacheFormat, KeyValues, Rows, WriteCache
from .packing import packed
from .project import MatrixProduct, MatrixVector
from .rows import Embed, Greedy, Normalize, Prepare, Row

_MOST_THREADS = 8
_STACK_BYTES = 28 << 10  # IREE allows a kernel 32 KiB.


def cpu_kernels(profile: Profile, plan: WeightPlan) -> KernelSet | None:
    """The kernels for a board's CPU, or None if it has none of their instruction sets."""
    isa = instruction_set(profile.arch, profile.cpu_features)
    cores = os.cpu_count() if profile.cpu == HOST else None
    threads = profile.threads or min(cores or _MOST_THREADS, _MOST_THREADS)
    return CpuKernels(isa, plan, threads) if isa else None


def _row(x: Tensor, norm: Norm | None) -> tuple[Row, dict[str, Tensor | None]]:
    if norm is None:
        return Row(x.shape.fixed(1)), {"x": x}
    operands = {"x": x, "norm_weight": norm.weight, "norm_bias": norm.bias}
    return Row(x.shape.fixed(1), norm.kind, norm.eps), operands


def _padded(head_dim: int) -> int:
    return -(-head_dim // HEAD_LANES) * HEAD_LANES


def _qkv_heads(op: SelfAttention) -> tuple[Heads, Heads, Heads]:
    spec, size = op.spec, op.spec.head_dim
    values = Heads("qkv", op.qkv.shape.fixed(1), (spec.heads + spec.kv_heads) * size, size)

    def rotated(start: int, operand: str, norm: HeadNorm | None) -> Heads:
        heads = replace(values, start=start, norm=(operand, norm.eps) if norm else None)
        if op.rotation is None:
            return heads
        return replace(
            heads, pairs=op.rotation.cos.shape.fixed(1), interleaved=op.rotation.interleaved
        )

    return rotated(0, "q_norm", op.q_norm), rotated(spec.heads * size, "k_norm", op.k_norm), values


@dataclass(frozen=True)
class CpuKernels:
    isa: InstructionSet
    plan: WeightPlan
    threads: int
    """How many ways to share one token's work. Any number of threads can run the result."""

    def _format(self, matrix: Parameter) -> Format:
        return weight_format(self.isa, self.plan.format_of(matrix))

    def project(self, op: Projection) -> Tensor:
        format, tokens = self._format(op.matrices[0]), op.x.shape[0]
        row, inputs = _row(op.x, op.norm)
        product = self.isa, format, row, op.width, op.activation, op.gated
        weights = packed(op.matrices, op.gated, self.plan, format)
        operands = {"weights": weights, "bias": op.bias, "residual": op.residual}
        result, words = {"y": TensorType([tokens, op.width])}, row.blocks * format.input_words
        if tokens == 1 and 4 * words <= _STACK_BYTES:
            return MatrixVector(*product, self.threads).launch(inputs | operands, result)[0]
        scratch = {"prepared": TensorType([tokens, words], DType.I32)}
        [operands["prepared"]] = Prepare(row, format).launch(inputs, scratch, tokens=tokens)
        return MatrixProduct(*product).launch(operands, result, tokens=tokens)[0]

    def embed(self, ids: Tensor, table: Parameter) -> Tensor:
        format, (rows, width), tokens = self._format(table), table.shape, ids.shape[0]
        operands = {"ids": ids, "weights": packed([table], False, self.plan, format)}
        result = {"y": TensorType([tokens, width])}
        return Embed(format, rows, Row(width)).launch(operands, result, tokens=tokens)[0]

    def take_rows(self, x: Tensor, indices: Tensor) -> None:
        return None

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        row, operands = _row(x, norm)
        operands["residual"] = residual
        return Normalize(row).launch(operands, {"y": x.type}, tokens=x.shape[0])[0]

    def _cache_format(self, spec: AttentionSpec) -> CacheFormat:
        # A ring keeps the window of a chunk's first token while its last is written.
        ring_rows = -(-(spec.window + PREFILL_CHUNK) // POSITIONS) if spec.window else None
        narrow = self.plan.format in ("q8", "q4")
        return CacheFormat(spec.kv_heads, _padded(spec.head_dim), narrow, ring_rows)

    def cache_layout(self, spec: AttentionSpec) -> CacheLayout | None:
        if spec.head_dim > LARGEST_HEAD:
            return None
        format = self._cache_format(spec)
        return CacheLayout(format.heads * format.slab_words, POSITIONS, format.ring_rows)

    def self_attention(self, op: SelfAttention) -> tuple[Tensor, Tensor]:
        spec, tokens = op.spec, op.qkv.shape[0]
        queries, keys, values = _qkv_heads(op)
        cache = Cache(keys, values, self._cache_format(spec))
        attend = Attend(
            self.isa, queries, cache, spec.heads, spec.kv_heads, spec.resolved_scale, spec.window, 0
        )
        shared = {
            "qkv": op.qkv,
            "cache": op.cache,
            "cos": op.rotation.cos if op.rotation else None,
            "sin": op.rotation.sin if op.rotation else None,
        }
        q_norm = {"q_norm": op.q_norm.weight if op.q_norm else None}
        k_norm = {"k_norm": op.k_norm.weight if op.k_norm else None}
        result = {"y": TensorType([tokens, spec.heads * spec.head_dim])}
        extents = {"tokens": tokens, "keys": op.past + tokens}
        if tokens == 1:
            attend = replace(attend, single_token_threads=self.threads)
            y, written = attend.launch(
                shared | q_norm | k_norm, {**result, "cache": None}, **extents
            )
            return y, written
        [written] = WriteCache(cache).launch(
            shared | k_norm, {"cache": None}, tokens=tokens, past=op.past
        )
        return attend.launch(shared | q_norm | {"cache": written}, result, **extents)[0], written

    def attention(self, op: Attention) -> Tensor | None:
        size, tokens, length = op.head_dim, op.q.shape[0], op.k.shape[0]
        if size > LARGEST_HEAD:
            return None
        width, kv_width = op.q.shape.fixed(1), op.k.shape.fixed(1)
        keys, values = Heads("k", kv_width, 0, size), Heads("v", kv_width, 0, size)
        operands = {"k": op.k, "v": op.v}
        source: KeyValues = Rows(keys, values)
        if tokens != 1:
            format = CacheFormat(kv_width // size, _padded(size), narrow=False)
            source = cache = Cache(keys, values, format)
            rows = TensorType(
                [(length + POSITIONS - 1) // POSITIONS, format.heads * format.slab_words]
            )
            [copy] = WriteCache(cache).launch(operands, {"cache": rows}, tokens=length, past=0)
            operands = {"cache": copy}
        attend = Attend(
            self.isa,
            Heads("q", width, 0, size),
            source,
            heads=width // size,
            kv_heads=kv_width // size,
            scale=op.scale,
            window=op.window,
            ahead=0 if op.causal else op.right_context if op.window else None,
            single_token_threads=self.threads if tokens == 1 else None,
        )
        [y] = attend.launch({"q": op.q, **operands}, {"y": op.q.type}, tokens=tokens, keys=length)
        return y

    def greedy(self, logits: Tensor) -> Tensor:
        result = {"token": TensorType([1], DType.I32)}
        return Greedy(logits.shape.fixed(1)).launch({"logits": logits}, result)[0]
