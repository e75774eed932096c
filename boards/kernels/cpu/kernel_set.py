"""Which kernels compute each fused operation, and on which tensors."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ....export.formats import BLOCK
from ....export.language import AttentionSpec, HeadNorm
from ....export.primitives import Parameter
from ....export.quantize import WeightPlan
from ....export.recurrent import DeltaSpec, RecurrentSpec
from ....export.shapes import DType, Extent, TensorType
from ....export.tensor import Tensor
from ...features import host_is_zen5
from ...profile import HOST, Profile
from ..interface import (
    PREFILL_CHUNK,
    Attention,
    CacheLayout,
    Columns,
    Convolution,
    DeltaAttention,
    KernelSet,
    Norm,
    Projection,
    SelfAttention,
)
from ..launch import Program
from ..recurrent import launch_convolution, launch_delta, ring_layout
from .attention import LARGEST_HEAD, Attend, MergeSummaries, Summarise
from .formats import TILE, Format, Quantized, weight_format
from .heads import HEAD_LANES, Heads
from .isa import ZEN5, InstructionSet, instruction_set
from .keyvalues import (
    POSITIONS,
    SEGMENT,
    Cache,
    CacheFormat,
    KeyValues,
    Rows,
    WideCache,
    WriteCache,
)
from .narrow_cache import NarrowCache, NarrowFormat
from .packing import packed
from .panels import PanelProduct, PrepareGroups
from .project import MatrixProduct, MatrixVector
from .recurrent import Convolve, GatedDelta
from .rows import Embed, Greedy, Normalize, Prepare, Row
from .shortlist import ChooseTiles, ScoreTiles

_MOST_THREADS = 8
_STACK_BYTES = 28 << 10  # IREE allows a kernel 32 KiB.


def cpu_kernels(profile: Profile, plan: WeightPlan) -> KernelSet | None:
    """The kernels for a board's CPU, or None if it has none of their instruction sets."""
    cpu = ZEN5 if profile.cpu == HOST and host_is_zen5() else profile.cpu
    isa = instruction_set(profile.arch, profile.cpu_features, cpu)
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

    queries, keys = rotated(0, "q_norm", op.q_norm), rotated(spec.heads * size, "k_norm", op.k_norm)
    if spec.value_norm_eps is not None:
        values = replace(values, norm=(None, spec.value_norm_eps))
    return queries, keys, values


@dataclass(frozen=True)
class CpuKernels:
    isa: InstructionSet
    plan: WeightPlan
    threads: int
    """How many ways to share one token's work. Any number of threads can run the result."""

    def _format(self, matrix: Parameter) -> Format:
        return weight_format(self.isa, self.plan.format_of(matrix))

    def project(self, op: Projection) -> Tensor:
        tokens, y = op.x.shape[0], None
        row, inputs = _row(op.x, op.norm)
        for columns, matrices in op.runs(self.plan):
            format = self._format(matrices[0])
            product = self.isa, format, row, columns, op.activation, op.gated
            weights, words = (
                packed(matrices, op.gated, self.plan, format),
                row.blocks * format.input_words,
            )
            operands = {"weights": weights, "bias": op.bias, "residual": op.residual, "y": y}
            result = {"y": TensorType([tokens, op.width]) if y is None else None}
            if tokens == 1 and 4 * words <= _STACK_BYTES:
                [y] = MatrixVector(*product, self.threads).launch(inputs | operands, result)
                continue
            prepare: Program = Prepare(row, format)
            multiply: Program = MatrixProduct(*product)
            rows = tokens
            if self.isa.panel and isinstance(format, Quantized):
                group = self.isa.panel.tokens
                prepare, multiply = PrepareGroups(row, format, group), PanelProduct(*product)
                rows = (tokens + group - 1) // group * group
            scratch = {"prepared": TensorType([rows, words], DType.I32)}
            [operands["prepared"]] = prepare.launch(inputs, scratch, tokens=tokens)
            [y] = multiply.launch(operands, result, tokens=tokens)
        assert y is not None
        return y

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

    def _cache_format(self, spec: AttentionSpec) -> CacheFormat | NarrowFormat:
        # A ring keeps the window of a chunk's first token while its last is written.
        ring_rows = -(-(spec.window + PREFILL_CHUNK) // POSITIONS) if spec.window else None
        if self.plan.has_narrow_cache and spec.head_dim % BLOCK == 0:
            return NarrowFormat(self.isa, spec.kv_heads, spec.head_dim, ring_rows)
        return CacheFormat(spec.kv_heads, _padded(spec.head_dim), self.plan.is_quantised, ring_rows)

    def cache_layout(self, spec: AttentionSpec) -> CacheLayout | None:
        if spec.head_dim > LARGEST_HEAD:
            return None
        format = self._cache_format(spec)
        return CacheLayout(
            format.heads * format.slab_words, POSITIONS, format.ring_rows, is_exact=True
        )

    def self_attention(self, op: SelfAttention) -> tuple[Tensor, Tensor]:
        spec, tokens = op.spec, op.qkv.shape[0]
        queries, keys, values = _qkv_heads(op)
        format = self._cache_format(spec)
        cache: Cache = (
            NarrowCache(keys, values, format)
            if isinstance(format, NarrowFormat)
            else WideCache(keys, values, format)
        )
        attend = Attend(
            *(self.isa, queries, cache, spec.heads, spec.kv_heads),
            scale=spec.resolved_scale,
            window=spec.window,
            ahead=0,
            softcap=spec.softcap,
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
            y, *after = self._attend_one(attend, shared | q_norm | k_norm, op.past + 1, op.writes)
            return y, after[0] if op.writes else op.cache
        if not op.writes:
            return attend.launch(shared | q_norm, result, **extents)[0], op.cache
        [written] = WriteCache(cache, spec.kv_heads).launch(
            shared | k_norm, {"cache": None}, tokens=tokens, past=op.past
        )
        return attend.launch(shared | q_norm | {"cache": written}, result, **extents)[0], written

    def _attend_one(
        self, attend: Attend, operands: Mapping[str, Tensor | None], keys: Extent, writes: bool
    ) -> list[Tensor]:
        """Returns one token's result, and then the cache that it wrote to, if it `writes`."""
        window, heads, summaries = attend.window, attend.heads, attend.summaries
        segments = (
            (window + 2 * SEGMENT - 2) // SEGMENT if window else (keys + SEGMENT - 1) // SEGMENT
        )
        results: dict[str, TensorType | None] = {
            "summaries": TensorType([segments, heads * summaries.words])
        }
        results |= {"cache": None} if writes else {}
        summarise = Summarise(**vars(attend), threads=self.threads, writes=writes)
        made, *written = summarise.launch(operands, results, tokens=1, keys=keys)
        y = {"y": TensorType([1, heads * attend.queries.size])}
        merge = MergeSummaries(summaries, heads, window)
        return [*merge.launch({"summaries": made}, y, keys=keys), *written]

    def recurrent_layout(self, spec: RecurrentSpec) -> CacheLayout:
        if isinstance(spec, DeltaSpec):
            return GatedDelta(spec).layout.cache_layout
        return ring_layout(spec)

    def convolve(self, op: Convolution) -> tuple[Tensor, Tensor]:
        return launch_convolution(Convolve(op.spec), op)

    def gated_delta(self, op: DeltaAttention) -> tuple[Tensor, Tensor]:
        normalize = Normalize(Row(op.spec.value_dim, "rms", op.norm.eps))
        return launch_delta(GatedDelta(op.spec), normalize, op)

    def attention(self, op: Attention) -> Tensor | None:
        size, tokens, length = op.head_dim, op.q.shape[0], op.k.shape[0]
        if size > LARGEST_HEAD:
            return None
        width, kv_width = op.q.shape.fixed(1), op.k.shape.fixed(1)
        keys, values = Heads("k", kv_width, 0, size), Heads("v", kv_width, 0, size)
        operands = {"k": op.k, "v": op.v}
        source: KeyValues = Rows(keys, values)
        if tokens != 1:
            format = CacheFormat(kv_width // size, _padded(size), is_integer=False)
            source = cache = WideCache(keys, values, format)
            rows = TensorType(
                [(length + POSITIONS - 1) // POSITIONS, format.heads * format.slab_words]
            )
            [copy] = WriteCache(cache, format.heads).launch(
                operands, {"cache": rows}, tokens=length, past=0
            )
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
        )
        if tokens == 1:
            return self._attend_one(attend, {"q": op.q, **operands}, length, writes=False)[0]
        [y] = attend.launch({"q": op.q, **operands}, {"y": op.q.type}, tokens=tokens, keys=length)
        return y

    def greedy(self, logits: Tensor, tiles: Tensor | None = None) -> Tensor:
        operands, tokens = {"logits": logits, "tiles": tiles}, logits.shape[0]
        result = {"token": TensorType([tokens], DType.I32)}
        return Greedy(logits.shape.fixed(1)).launch(operands, result, tokens=tokens)[0]

    def greedy_among(self, x: Tensor, table: Parameter, estimates: Tensor, groups: int) -> Tensor:
        format, (rows, columns), tokens = self._format(table), table.shape, x.shape[0]
        choose = ChooseTiles(rows, groups)
        lists = {"tiles": groups, "ranks": choose.padded_tiles}
        types = {name: TensorType([tokens, size], DType.I32) for name, size in lists.items()}
        tiles, _ = choose.launch({"estimates": estimates}, types, tokens=tokens)
        score = ScoreTiles(
            self.isa,
            format,
            Row(columns),
            Columns(0, rows, rows),
            None,
            False,
            self.threads,
            groups,
        )
        operands = {"x": x, "weights": packed([table], False, self.plan, format), "tiles": tiles}
        [logits] = score.launch(operands, {"y": TensorType([tokens, groups * TILE])}, tokens=tokens)
        return self.greedy(logits, tiles)
