"""A model's state on a board: a buffer for each layer, written in place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..export import ops
from ..export.language import (
    AttentionSpec,
    HeadNorm,
    KVCache,
    attend_causally,
    to_heads,
    value_heads,
)
from ..export.ops import Rotation
from ..export.ops.attend import merge_heads
from ..export.primitives import Primitive
from ..export.recurrent import ConvolutionSpec, DeltaSpec, Recurrence, RecurrentSpec
from ..export.shapes import Extent, TensorType
from ..export.tensor import Tensor, apply
from .kernels.interface import CacheLayout, Convolution, DeltaAttention, KernelSet, SelfAttention


@dataclass(frozen=True)
class WriteRows(Primitive):
    """The first operand, with the second written over it from row `start`."""

    start: Extent

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


def cache_layout(spec: AttentionSpec, kernels: KernelSet | None) -> CacheLayout:
    """The kernel's layout, or else one position a row: its keys, then its values."""
    tuned = kernels.cache_layout(spec) if kernels else None
    return tuned or CacheLayout(2 * spec.kv_heads * spec.head_dim, fixed_rows=spec.window or None)


def recurrent_layout(spec: RecurrentSpec, kernels: KernelSet | None) -> CacheLayout:
    """The kernel's layout, or else the portable state, cut into rows."""
    if kernels:
        return kernels.recurrent_layout(spec)
    *rows, width = spec.state_shape()
    return CacheLayout(width, fixed_rows=math.prod(rows))


class InPlaceCache(KVCache):
    def __init__(
        self,
        layers: Sequence[AttentionSpec],
        past: Extent,
        tokens: Extent,
        buffers: Sequence[Tensor],
        kernels: KernelSet | None,
    ) -> None:
        super().__init__(layers, past, tokens)
        self.buffers = list(buffers)
        self._kernels = kernels
        self._seen: dict[int, tuple[Tensor, Tensor | None]] = {}
        """The rows and the mask that each layer without a kernel attends over."""

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        rotation: Rotation | None = None,
        q_norm: HeadNorm | None = None,
        k_norm: HeadNorm | None = None,
    ) -> Tensor:
        spec, buffer = self.layers[layer], self.buffers[layer]
        if self._kernels and self._kernels.cache_layout(spec):
            qkv = ops.concatenate([q, k, v], 1)
            op = SelfAttention(spec, qkv, buffer, self.past, rotation, q_norm, k_norm)
            result, self.buffers[layer] = self._kernels.self_attention(op)
            return result
        heads = to_heads(k, spec.head_dim, k_norm, rotation), value_heads(v, spec)
        append = self._slide if spec.window else self._write
        added = ops.concatenate([merge_heads(part) for part in heads], 1)
        rows, mask, self.buffers[layer] = append(buffer, added)
        self._seen[layer] = rows, mask
        return self.attend_shared(layer, q, rotation=rotation, q_norm=q_norm)

    def attend_shared(
        self,
        layer: int,
        q: Tensor,
        *,
        rotation: Rotation | None = None,
        q_norm: HeadNorm | None = None,
    ) -> Tensor:
        spec = self.layers[layer]
        if self._kernels and self._kernels.cache_layout(spec):
            op = SelfAttention(spec, q, self.buffers[layer], self.past, rotation, q_norm)
            return self._kernels.self_attention(op)[0]
        rows, mask = self._seen[layer]
        halves = rows.reshape(-1, 2, spec.kv_heads, spec.head_dim).transpose(1, 2, 0, 3)
        queries = to_heads(q, spec.head_dim, q_norm, rotation)
        return merge_heads(attend_causally(spec, queries, halves[:1], halves[1:], mask))

    def convolve(self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self._kernels:
            return super().convolve(name, x, weight, bias)
        taps, channels = weight.shape.static()
        op = Convolution(
            ConvolutionSpec(channels, taps), x, weight, bias, self.carried[name], self.past
        )
        result, self.carried[name] = self._kernels.convolve(op)
        return result

    def gated_delta(
        self, name: str, spec: DeltaSpec, qkv: Tensor, decay: Tensor, beta: Tensor, norm: HeadNorm
    ) -> Tensor:
        if not self._kernels:
            return super().gated_delta(name, spec, qkv, decay, beta, norm)
        op = DeltaAttention(spec, qkv, decay, beta, norm, self.carried[name], self.past)
        result, self.carried[name] = self._kernels.gated_delta(op)
        return result

    def recur(self, name: str, spec: RecurrentSpec, layer: Recurrence, *inputs: Tensor) -> Tensor:
        """Without kernels. A new sequence finds garbage in the buffer."""
        buffer = self.carried[name]
        state = ops.where(ops.size(self.past) > 0, buffer, 0).reshape(spec.state_shape())
        result, state = layer(state, *inputs)
        self.carried[name] = state.reshape(buffer.shape)
        return result

    def _write(self, buffer: Tensor, added: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        buffer = apply(WriteRows(self.past), buffer, added)
        return buffer[: self.past + added.shape[0]], None, buffer

    def _slide(self, buffer: Tensor, added: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The buffer holds the latest positions in order; before position 0 it holds garbage."""
        rows = ops.concatenate([buffer, added])
        written = ops.arange(rows.shape[0]) >= buffer.shape[0] - ops.size(self.past)
        mask = ops.where(written, 0, float("-inf"))[None, None, None]
        return ops.where(written[:, None], rows, 0), mask, rows[added.shape[0] :]
