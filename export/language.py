"""What a language model looks like to the rest of skdeploy, and the cache that it attends over."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from . import ops, recurrent
from .evaluation import evaluate
from .graph import trace
from .ops import Rotation
from .ops.attend import merge_heads, split_heads
from .recurrent import ConvolutionSpec, DeltaSpec, Recurrence, RecurrentSpec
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
    softcap: float = 0
    """A score s becomes softcap * tanh(s / softcap); 0 leaves it alone."""
    value_norm_eps: float | None = None
    """The epsilon of an RMS norm without weights over each value head; None for no norm."""
    sharers: int = 0
    """How many later layers attend over this one's cache, with `KVCache.attend_shared`."""

    @property
    def resolved_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm over each head. In attention it comes before the rotation."""

    weight: Tensor
    eps: float


class KVCache(ABC):
    """The keys and values of the `past` positions, as `tokens` new ones are added.

    It also carries the state of recurrent layers, each under a name that the layer chooses.
    """

    def __init__(self, layers: Sequence[AttentionSpec], past: Extent, tokens: Extent) -> None:
        self.layers = layers
        self.past = past
        self.positions = ops.arange(tokens) + past
        self.carried: dict[str, Tensor] = {}
        self.recurrent: dict[str, RecurrentSpec] = {}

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

    def attend_shared(
        self,
        layer: int,
        q: Tensor,
        *,
        rotation: Rotation | None = None,
        q_norm: HeadNorm | None = None,
    ) -> Tensor:
        """Attends over the cache of an earlier layer, to which this step has already added."""
        raise NotImplementedError

    def convolve(self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolves each channel of [tokens, channels] with its column of [taps, channels]."""
        taps, channels = weight.shape.static()
        spec = ConvolutionSpec(channels, taps)
        return self.recur(name, spec, lambda tail, x: recurrent.convolve(tail, x, weight, bias), x)

    def gated_delta(
        self, name: str, spec: DeltaSpec, qkv: Tensor, decay: Tensor, beta: Tensor, norm: HeadNorm
    ) -> Tensor:
        """Applies the gated delta rule, then `norm`. `decay` and `beta` are [tokens, heads]."""

        def rule(memory: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
            return recurrent.gated_delta(memory, spec, *inputs)

        heads = self.recur(name, spec, rule, qkv, decay, beta)
        return ops.rms_norm(heads, norm.weight, norm.eps).reshape(-1, spec.values_width)

    def recur(self, name: str, spec: RecurrentSpec, layer: Recurrence, *inputs: Tensor) -> Tensor:
        """Runs `layer` from the state of that name, which starts as zeros, and keeps the next."""
        self.recurrent[name] = spec
        state = self.carried.get(name, ops.constant(0).broadcast_to(spec.state_shape()))
        result, self.carried[name] = layer(state, *inputs)
        return result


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


def value_heads(v: Tensor, spec: AttentionSpec) -> Tensor:
    """Returns the values as a cache holds them: [1, kv_heads, tokens, head_dim]."""
    heads = split_heads(v, spec.head_dim)
    if spec.value_norm_eps is None:
        return heads
    return ops.rms_norm(heads, ops.constant(1).broadcast_to([spec.head_dim]), spec.value_norm_eps)


def attend_causally(
    spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Returns `ops.sdpa` by the layer's rules."""
    return ops.sdpa(
        q, k, v, mask=mask, scale=spec.scale, causal=True, window=spec.window, softcap=spec.softcap
    )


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
        added = to_heads(k, spec.head_dim, k_norm, rotation), value_heads(v, spec)
        for slot, rows in enumerate(added, 2 * layer):
            self.tensors[slot] = ops.concatenate([self.tensors[slot], rows], 2)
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
        keys, values = self.tensors[2 * layer : 2 * layer + 2]
        queries = to_heads(q, spec.head_dim, q_norm, rotation)
        return merge_heads(attend_causally(spec, queries, keys, values))


def recurrent_layers(
    attention: Sequence[AttentionSpec], hidden: Callable[..., Tensor], *context: TensorType
) -> Mapping[str, RecurrentSpec]:
    """Finds the recurrent state that `hidden(tokens, cache, *context)` asks its cache for."""
    cache = GrowingCache(attention, 1)
    trace(lambda ids, *rest: hidden(ids, cache, *rest), TensorType([1], DType.I32), *context)
    return cache.recurrent


def reference_logits(model: LanguageModel, ids: Sequence[int], *, start: int = 0) -> Array:
    """The f32 logits that follow each of `ids[start:]`, computed with NumPy."""

    def forward(tokens: Tensor) -> Tensor:
        return model.logits(model.hidden(tokens, GrowingCache(model.attention, len(ids)))[start:])

    graph = trace(forward, TensorType([len(ids)], DType.I32))
    return evaluate(graph, np.array(ids, np.int32))[0]
