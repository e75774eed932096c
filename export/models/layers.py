"""The layers that decoder families share. Attribute names are the checkpoint's keys."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from .. import ops
from ..checkpoint import Checkpoint
from ..language import HeadNorm, KVCache
from ..ops import Rotation
from ..tensor import Tensor
from .settings import Activation, DecoderSettings

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": ops.silu,
    "swish": ops.silu,
    "gelu": ops.gelu,
    "gelu_new": partial(ops.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(ops.gelu, approximate=True),
}


@dataclass(frozen=True)
class Scope:
    """The tensors under one prefix of a checkpoint: `scope / "mlp" / "up_proj"`."""

    checkpoint: Checkpoint
    prefix: str

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}.{name}")

    def parameter(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.parameter(f"{self.prefix}.{name}", shape)


class Linear:
    def __init__(self, scope: Scope, inputs: int, outputs: int, *, bias: bool) -> None:
        self.weight = scope.parameter("weight", outputs, inputs)
        self.bias = scope.parameter("bias", outputs) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class RMSNorm:
    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.weight = scope.parameter("weight", width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)

    def per_head(self) -> HeadNorm:
        return HeadNorm(self.weight, self.eps)


class GatedMLP:
    def __init__(self, scope: Scope, settings: DecoderSettings, inner: int | None = None) -> None:
        width, bias = settings.hidden_size, settings.mlp_bias
        inner = inner or settings.intermediate_size
        self.gate_proj = Linear(scope / "gate_proj", width, inner, bias=bias)
        self.up_proj = Linear(scope / "up_proj", width, inner, bias=bias)
        self.down_proj = Linear(scope / "down_proj", inner, width, bias=bias)
        self.activation = ACTIVATIONS[settings.hidden_act]

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class SelfAttention:
    """Grouped-query attention with RoPE, and optionally a norm over each query and key head."""

    def __init__(
        self,
        scope: Scope,
        settings: DecoderSettings,
        layer: int,
        *,
        qkv_bias: bool = False,
        qk_norm: type[RMSNorm] | None = None,
    ) -> None:
        width, head, bias = settings.hidden_size, settings.head_size, settings.attention_bias
        queries, keys = settings.num_attention_heads * head, settings.kv_heads * head
        self.layer = settings.cache_index(layer)
        self.q_proj = Linear(scope / "q_proj", width, queries, bias=bias or qkv_bias)
        self.k_proj = Linear(scope / "k_proj", width, keys, bias=bias or qkv_bias)
        self.v_proj = Linear(scope / "v_proj", width, keys, bias=bias or qkv_bias)
        self.o_proj = Linear(scope / "o_proj", queries, width, bias=bias)
        self.q_norm, self.k_norm = (
            qk_norm(scope / name, head, settings.rms_norm_eps).per_head() if qk_norm else None
            for name in ("q_norm", "k_norm")
        )

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        attended = cache.attend(
            self.layer, q, k, v, rotation=rotation, q_norm=self.q_norm, k_norm=self.k_norm
        )
        return self.o_proj(attended)
