"""Which shaders compute each fused operation, and on which tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ....export.language import AttentionSpec
from ....export.primitives import Parameter
from ....export.quantize import WeightPlan
from ....export.quantize.shortlist import GROUP
from ....export.recurrent import DeltaSpec, RecurrentSpec
from ....export.shapes import DType, Extent, TensorType
from ....export.tensor import Tensor
from ...profile import Profile
from ..interface import (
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
from ..recurrent import launch_convolution, launch_delta, ring_layout
from .attention import LARGEST_HEAD, Attend
from .cache import Cache, WriteHeads
from .formats import Format
from .greedy import BestOfAll, BestOfRuns
from .project import TILE_TOKENS, Embed, Encode, MatrixProduct, MatrixVector, Output
from .recurrent import Convolve, GatedDelta
from .rows import Input, Normalize, TakeRows
from .shader import MOST_THREADS, MOST_WORKGROUPS, SHARED_BYTES, TEAM, Shader
from .shortlist import ChooseGroups, RankGroups, ScoreGroups
from .tiles import Shard, shards

Operands = Mapping[str, Tensor | None]

_ENCODED_BLOCK_BYTES = 36


def vulkan_kernels(profile: Profile, plan: WeightPlan) -> KernelSet | None:
    """The kernels for a board's GPU, or None if its subgroups do not hold whole teams."""
    gpu = profile.gpu
    if gpu is None or gpu.subgroup_size % TEAM or MOST_THREADS % gpu.subgroup_size:
        return None
    return VulkanKernels(plan, gpu.subgroup_size, gpu.max_binding_bytes)


def _input(x: Tensor, norm: Norm | None) -> tuple[Input, Operands]:
    if norm is None:
        return Input(x.shape.fixed(1)), {"x": x}
    operands = {"x": x, "norm_weight": norm.weight, "norm_bias": norm.bias}
    return Input(x.shape.fixed(1), norm.kind, norm.eps), operands


def _over_shards(
    parts: Sequence[tuple[Shard, Tensor]],
    shader: Callable[[Shard], Shader],
    operands: Operands,
    tokens: Extent,
    width: int,
    y: Tensor | None = None,
) -> Tensor:
    """A dispatch for each shard. They write their parts of one result in turn."""
    for shard, weights in parts:
        result = {"y": TensorType([tokens, width]) if y is None else None}
        [y] = shader(shard).launch({**operands, "weights": weights, "y": y}, result, tokens=tokens)
    assert y is not None
    return y


@dataclass(frozen=True)
class VulkanKernels:
    plan: WeightPlan
    subgroup: int
    max_binding_bytes: int

    def project(self, op: Projection) -> Tensor:
        y = None
        for columns, matrices in op.runs(self.plan):
            y = self._project_run(op, columns, matrices, y)
        assert y is not None
        return y

    def _project_run(
        self, op: Projection, columns: Columns, matrices: Sequence[Parameter], y: Tensor | None
    ) -> Tensor:
        parts = shards(matrices, op.gated, self.plan, self.max_binding_bytes)
        format, blocks, tokens = parts[0][0].format, parts[0][0].blocks, op.x.shape[0]
        output, (x, inputs) = Output(columns, op.activation, op.gated), _input(op.x, op.norm)
        fused = tokens == 1 and blocks * _ENCODED_BLOCK_BYTES <= SHARED_BYTES

        def shader(shard: Shard) -> Shader:
            if fused:
                return MatrixVector(self.subgroup, shard, output, x)
            return MatrixProduct(self.subgroup, shard, output, 1 if tokens == 1 else TILE_TOKENS)

        inputs = inputs if fused else self._encode(x, inputs, format, tokens)
        operands = {**inputs, "bias": op.bias, "residual": op.residual}
        return _over_shards(parts, shader, operands, tokens, op.width, y)

    def _encode(self, x: Input, inputs: Operands, format: Format, tokens: Extent) -> Operands:
        if not (format.has_scales or x.norm or x.width % format.columns):
            return {"encoded": inputs["x"]}
        results = {"encoded": TensorType([tokens, format.blocks(x.width), 8])}
        if format.has_scales:
            results["scales"] = TensorType([tokens, format.blocks(x.width)])
        encoded = Encode(self.subgroup, x, format).launch(inputs, results, tokens=tokens)
        return dict(zip(results, encoded, strict=True))

    def embed(self, ids: Tensor, table: Parameter) -> Tensor:
        rows, width = table.shape
        return _over_shards(
            shards([table], False, self.plan, self.max_binding_bytes),
            lambda shard: Embed(self.subgroup, shard, rows, width),
            {"ids": ids},
            ids.shape[0],
            width,
        )

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor | None:
        """IREE's gather takes a thread for each value, which may be more than a dispatch has."""
        if x.shape.dynamic_axes or indices.shape.dynamic_axes:
            return None
        (rows, width), count = x.shape.static(), math.prod(indices.shape.static())
        if count * width <= MOST_WORKGROUPS * self.subgroup:
            return None
        result = {"y": TensorType([*indices.shape, width])}
        take = TakeRows(self.subgroup, rows, width, count)
        return take.launch({"x": x, "indices": indices}, result)[0]

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        rows, inputs = _input(x, norm)
        operands = {**inputs, "residual": residual}
        return Normalize(self.subgroup, rows).launch(operands, {"y": x.type}, tokens=x.shape[0])[0]

    def _cache(self, spec: AttentionSpec) -> Cache:
        return Cache(spec, narrow=self.plan.is_quantised)

    def cache_layout(self, spec: AttentionSpec) -> CacheLayout | None:
        return self._cache(spec).layout if spec.head_dim <= LARGEST_HEAD else None

    def self_attention(self, op: SelfAttention) -> tuple[Tensor, Tensor]:
        spec, tokens = op.spec, op.qkv.shape[0]
        q, written = self._write_heads(op)
        attend = Attend(
            self.subgroup,
            *(spec.heads, spec.kv_heads, spec.head_dim),
            scale=spec.resolved_scale,
            window=spec.window,
            ahead=0,
            cache=self._cache(spec),
            softcap=spec.softcap,
        )
        operands = {"q": q, "cache": written}
        [y] = attend.launch(operands, {"y": q.type}, tokens=tokens, keys=op.past + tokens)
        return y, written

    def _write_heads(self, op: SelfAttention) -> tuple[Tensor, ...]:
        spec, rotation, tokens = op.spec, op.rotation, op.qkv.shape[0]
        write = WriteHeads(
            self.subgroup,
            self._cache(spec),
            q_eps=op.q_norm.eps if op.q_norm else None,
            k_eps=op.k_norm.eps if op.k_norm else None,
            pairs=rotation.cos.shape.fixed(1) if rotation else 0,
            interleaved=rotation.interleaved if rotation else False,
            v_eps=spec.value_norm_eps,
            writes=op.writes,
        )
        operands = {
            "qkv": op.qkv,
            "cache": op.cache,
            "cos": rotation.cos if rotation else None,
            "sin": rotation.sin if rotation else None,
            "q_norm": op.q_norm.weight if op.q_norm else None,
            "k_norm": op.k_norm.weight if op.k_norm else None,
        }
        q = TensorType([tokens, spec.heads * spec.head_dim])
        if not op.writes:
            return *write.launch(operands | {"cache": None}, {"q": q}, tokens=tokens), op.cache
        return write.launch(operands, {"q": q, "cache": None}, tokens=tokens, past=op.past)

    def recurrent_layout(self, spec: RecurrentSpec) -> CacheLayout:
        if isinstance(spec, DeltaSpec):
            return GatedDelta(self.subgroup, spec).layout.cache_layout
        return ring_layout(spec)

    def convolve(self, op: Convolution) -> tuple[Tensor, Tensor]:
        return launch_convolution(Convolve(self.subgroup, op.spec), op)

    def gated_delta(self, op: DeltaAttention) -> tuple[Tensor, Tensor]:
        normalize = Normalize(self.subgroup, Input(op.spec.value_dim, "rms", op.norm.eps))
        return launch_delta(GatedDelta(self.subgroup, op.spec), normalize, op)

    def attention(self, op: Attention) -> Tensor | None:
        if op.head_dim > LARGEST_HEAD:
            return None
        attend = Attend(
            self.subgroup,
            heads=op.q.shape.fixed(1) // op.head_dim,
            kv_heads=op.k.shape.fixed(1) // op.head_dim,
            head_dim=op.head_dim,
            scale=op.scale,
            window=op.window,
            ahead=0 if op.causal else op.right_context if op.window else None,
            cache=None,
        )
        operands, result = {"q": op.q, "k": op.k, "v": op.v}, {"y": op.q.type}
        return attend.launch(operands, result, tokens=op.q.shape[0], keys=op.k.shape[0])[0]

    def greedy(self, logits: Tensor, groups: Tensor | None = None) -> Tensor:
        scan, tokens = BestOfRuns(self.subgroup, logits.shape.fixed(1)), logits.shape[0]
        pairs = {"candidates": TensorType([tokens, scan.runs, 2], DType.I32)}
        [candidates] = scan.launch({"logits": logits}, pairs, tokens=tokens)
        best = BestOfAll(self.subgroup, scan.runs, 0 if groups is None else groups.shape.fixed(1))
        operands = {"candidates": candidates, "groups": groups}
        return best.launch(operands, {"token": TensorType([tokens], DType.I32)}, tokens=tokens)[0]

    def greedy_among(self, x: Tensor, table: Parameter, estimates: Tensor, groups: int) -> Tensor:
        (rows, width), tokens = table.shape, x.shape[0]
        rank = RankGroups(self.subgroup, rows)
        result = {"ranks": TensorType([tokens, rank.groups], DType.I32)}
        [ranks] = rank.launch({"estimates": estimates}, result, tokens=tokens)
        result = {"groups": TensorType([tokens, groups], DType.I32)}
        [listed] = ChooseGroups(self.subgroup, rank.groups, groups).launch(
            {"ranks": ranks}, result, tokens=tokens
        )
        output = Output(Columns(0, rows, rows), None, False)
        logits = _over_shards(
            shards([table], False, self.plan, self.max_binding_bytes),
            lambda shard: ScoreGroups(self.subgroup, shard, output, Input(width), groups),
            {"x": x, "groups": listed},
            tokens,
            groups * GROUP,
        )
        return self.greedy(logits, listed)
