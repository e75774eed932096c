"""What a language model looks like to the rest of skdeploy, and the cache that it attends over."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from . import ops
from .evaluation import evaluate
from .graph import trace
from .ops import Rotation
from .ops.attend import merge_heads, split_heads
from .shapes import Array, DType, Extent, TensorType
from .tensor import Tensor


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's causal self-attention."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    """How many positions a token sees, its own included; 0 means all."""
    scale: float | None = None
    """None means 1/√head_dim."""

    @property
    def resolved_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm over each head, before the rotation."""

    weight: Tensor
    eps: float


class KVCache(ABC):
    """The keys and values of the `past` positions, as `tokens` new ones are added."""

    def __init__(self, layers: Sequence[AttentionSpec], past: Extent, tokens: Extent) -> None:
        self.layers = layers
        self.past = past
        self.positions = ops.arange(tokens) + past

    @abstractmethod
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
        """Adds k and v to the layer's cache and attends. All are [tokens, heads * head_dim]."""


class LanguageModel(Protocol):
    """A decoder, written over traced tensors."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def attention(self) -> Sequence[AttentionSpec]:
        """One for each layer that calls `cache.attend`."""

    def hidden(self, tokens: Tensor, cache: KVCache) -> Tensor:
        """i32[tokens] to f32[tokens, width]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """f32[tokens, width] to f32[tokens, vocab_size]."""


def to_heads(x: Tensor, head_dim: int, norm: HeadNorm | None, rotation: Rotation | None) -> Tensor:
    """[tokens, heads * head_dim] to [1, heads, tokens, head_dim], normed and rotated."""
    heads = split_heads(x, head_dim)
    if norm:
        heads = ops.rms_norm(heads, norm.weight, norm.eps)
    return ops.rope(heads, rotation) if rotation else heads


class GrowingCache(KVCache):
    """The portable cache: [1, kv_heads, positions, head_dim] tensors that grow by concatenation.

    `tensors` holds keys, then values, for each layer in turn; none at the start of a sequence.
    """

    def __init__(
        self, layers: Sequence[AttentionSpec], tokens: Extent, tensors: Sequence[Tensor] = ()
    ) -> None:
        super().__init__(layers, tensors[0].shape[2] if tensors else 0, tokens)
        self.tensors = list(tensors) or [
            ops.constant(0).broadcast_to(type_.shape) for type_ in self.types(layers, 0)
        ]

    @staticmethod
    def types(layers: Sequence[AttentionSpec], positions: Extent) -> list[TensorType]:
        return [TensorType([1, s.kv_heads, positions, s.head_dim]) for s in layers for _ in "kv"]

    @staticmethod
    def names(layers: Sequence[AttentionSpec], prefix: str, meaning: str) -> dict[str, str]:
        """A name and a meaning for each of `tensors`."""
        return {
            f"{prefix}.{layer}.{part}": f"Layer {layer}'s {part}s, {meaning}."
            for layer in range(len(layers))
            for part in ("key", "value")
        }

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
        spec = self.layers[layer]
        added = to_heads(k, spec.head_dim, k_norm, rotation), split_heads(v, spec.head_dim)
        for slot, rows in enumerate(added, 2 * layer):
            self.tensors[slot] = ops.concatenate([self.tensors[slot], rows], 2)
        keys, values = self.tensors[2 * layer : 2 * layer + 2]
        queries = to_heads(q, spec.head_dim, q_norm, rotation)
        return merge_heads(
            ops.sdpa(queries, keys, values, scale=spec.scale, causal=True, window=spec.window)
        )


def reference_logits(model: LanguageModel, ids: Sequence[int], *, start: int = 0) -> Array:
    """The f32 logits that follow each of `ids[start:]`, computed with NumPy."""

    def forward(tokens: Tensor) -> Tensor:
        return model.logits(model.hidden(tokens, GrowingCache(model.attention, len(ids)))[start:])

    graph = trace(forward, TensorType([len(ids)], DType.I32))
    return evaluate(graph, np.array(ids, np.int32))[0]
