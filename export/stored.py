"""Linear layers and embeddings over matrices as they are stored: narrow, quantised or sharded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

import numpy as np

from . import ops
from . import primitives as p
from .formats import FORMATS, StoredFormat
from .graph import Graph, Rewritten, is_composite, rewrite
from .ops.layers import EMBED, LINEAR
from .quantize import BLOCK, Blocks, WeightPlan
from .rewrites import as_matrix, with_linear_layers
from .shapes import Array, DType
from .tensor import Node, Tensor, apply, elementwise


def store_matrices(graph: Graph, plan: WeightPlan, *, max_bytes: int | None = None) -> Graph:
    """`graph` reading its matrices in the plan's formats, in pieces of at most `max_bytes`."""
    # A matrix's codes and scales are read one after the other.
    blocks = lru_cache(maxsize=1)(plan.blocks)

    def rule(node: Node, rewritten: Rewritten) -> Sequence[Tensor] | None:
        is_linear, is_embed = (is_composite(node.results[0], name) for name in (LINEAR, EMBED))
        matrix = as_matrix(node.operands[1]) if is_linear or is_embed else None
        if matrix is None:
            return None
        shards = _shard(_Shard(matrix, range(matrix.shape[0]), plan, blocks), max_bytes)
        x, _, *bias = map(rewritten, node.operands)
        if len(shards) == 1 and plan.format_of(matrix) == "f32":
            return None
        if is_embed:
            rows = shards[0].embed(x)
            for shard in shards[1:]:
                rows = ops.where((x >= shard.rows.start)[..., None], shard.embed(x), rows)
            return [rows]
        product = ops.concatenate([shard.linear(x) for shard in shards], -1)
        return [product + bias[0] if bias else product]

    return rewrite(graph if plan.format == "f32" else with_linear_layers(graph), rule)


def with_stored_values(graph: Graph, plan: WeightPlan) -> Graph:
    """Returns `graph` with f32 matrices that hold the values which the plan's formats keep."""
    blocks = cache(plan.blocks)

    def load(matrix: p.Parameter) -> Array:
        if FORMATS[plan.format_of(matrix)].is_quantised:
            return blocks(matrix).dequantize(matrix.shape[1])
        return plan.floats(matrix).astype(np.float32, copy=False)

    def rule(node: Node, rewritten: Rewritten) -> Sequence[Tensor] | None:
        is_user = any(is_composite(node.results[0], name) for name in (LINEAR, EMBED))
        if not (matrix := as_matrix(node.operands[1]) if is_user else None):
            return None
        x, _, *bias = map(rewritten, node.operands)
        stored = apply(replace(matrix, load=partial(load, matrix)))
        return [apply(node.primitive, x, stored, *bias)]

    return rewrite(graph, rule)


@dataclass(frozen=True)
class _Shard:
    matrix: p.Parameter
    rows: range
    plan: WeightPlan
    blocks: Callable[[p.Parameter], Blocks]

    @property
    def format(self) -> StoredFormat:
        return self.plan.format_of(self.matrix)

    @property
    def _has_nibbles(self) -> bool:
        """Wider codes take a byte each."""
        return FORMATS[self.format].bits == 4

    def parts(self) -> list[Tensor]:
        """The stored tensors: the floats, or the codes and their scales."""
        matrix, columns = self.matrix, self.matrix.shape[1]
        if not FORMATS[self.format].is_quantised:
            return [self._part("", DType(self.format), [columns], lambda: self.plan.floats(matrix))]
        count = -(-columns // BLOCK)
        if not self._has_nibbles:
            codes = self._part("", DType.I8, [count, BLOCK], lambda: self.blocks(matrix).codes)
        else:
            codes = self._part("", DType.I8, [count, BLOCK // 2], self._nibbles)
        return [
            codes,
            self._part(".scales", DType.F16, [count], lambda: self.blocks(matrix).scales),
        ]

    def linear(self, x: Tensor) -> Tensor:
        weights = self._widen(self.parts()).reshape(len(self.rows), -1)
        return ops.linear(ops.pad(x, 0, weights.shape.fixed(1) - self.matrix.shape[1], -1), weights)

    def embed(self, ids: Tensor) -> Tensor:
        local = ids - self.rows.start if self.rows.start else ids
        rows = self._widen([ops.take(part, local) for part in self.parts()])
        return rows.reshape(*ids.shape, -1)[..., : self.matrix.shape[1]]

    def _widen(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0].astype(DType.F32)
        codes, scales = parts
        if self._has_nibbles:
            # A block's first half is in the low nibbles and its second half in the high ones.
            shifts = ops.constant([[28], [24]], DType.I32)
            raised = elementwise("shift_left", codes.astype(DType.I32)[..., None, :], shifts)
            codes = elementwise("shift_right_arithmetic", raised, 28).reshape(*scales.shape, BLOCK)
        return codes.astype(DType.F32) * scales.astype(DType.F32)[..., None]

    def _nibbles(self) -> Array:
        low, high = np.split(self.blocks(self.matrix).codes, 2, axis=-1)
        return np.asarray((low & 15) | (high << 4))

    def _part(self, suffix: str, dtype: DType, row: list[int], load: Callable[[], Array]) -> Tensor:
        start, stop = self.rows.start, self.rows.stop
        span = "" if len(self.rows) == self.matrix.shape[0] else f"[{start}:{stop}]"
        name = f"{self.matrix.name}{span}:{self.format}{suffix}"
        shape = (len(self.rows), *row)
        return apply(
            p.Parameter(name, shape, lambda: load()[start:stop], dtype, self.matrix.digest)
        )


def _shard(whole: _Shard, max_bytes: int | None) -> list[_Shard]:
    total = len(whole.rows)
    # A compiler may write a piece out as f32 before it multiplies, so that is the size to limit.
    row_bytes = 4 * BLOCK * -(-whole.matrix.shape[1] // BLOCK)
    step = max(1, max_bytes // row_bytes) if max_bytes else total
    return [
        replace(whole, rows=whole.rows[start : start + step]) for start in range(0, total, step)
    ]
