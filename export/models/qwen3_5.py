"""Qwen3.5's dense models: three layers of gated delta attention to each of gated attention."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .. import ops
from ..checkpoint import Checkpoint
from ..language import KVCache
from ..ops import Rotation
from ..recurrent import DeltaSpec
from ..shapes import Array
from ..tensor import Tensor, derive
from .decoder import Decoder
from .gemma2 import GemmaNorm
from .hybrid import CausalConvolution, HybridSettings, Taps
from .layers import ACTIVATIONS, GatedMLP, Linear, RMSNorm, Scope
from .settings import Count, Fraction


class Qwen35Settings(HybridSettings, frozen=True):
    has_partial_rope: ClassVar[bool] = True
    multimodal_types: ClassVar[tuple[str, ...]] = ("qwen3_5",)

    vocab_size: Count = 248_320
    hidden_size: Count = 4096
    intermediate_size: Count = 12_288
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 16
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    max_position_embeddings: Count = 32_768
    partial_rotary_factor: Fraction = 0.25
    full_attention_interval: Count = 4
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = None
    linear_conv_kernel_dim: Taps = 4
    # A CPU kernel keeps 16 columns of a head's matrix on its stack.
    linear_key_head_dim: Annotated[Count, Field(le=384)] = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "swish"

    @model_validator(mode="after")
    def _check_linear_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
        return self

    def attends_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.full_attention_interval == 0


def _softplus(x: Tensor) -> Tensor:
    # A head that forgets slowly has a tiny `small`, which the sum 1 + small would round away.
    small = ops.exp(-abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3)))
    return ops.relu(x) + ops.where(small < 0.01, series, ops.log(1 + small))


class GatedDeltaNet:
    def __init__(self, scope: Scope, settings: Qwen35Settings) -> None:
        self.name = scope.prefix.removeprefix("model.")
        self.spec = spec = DeltaSpec(
            heads=settings.linear_num_value_heads,
            key_heads=settings.linear_num_key_heads,
            key_dim=settings.linear_key_head_dim,
            value_dim=settings.linear_value_head_dim,
        )
        width, qkv = settings.hidden_size, 2 * spec.keys_width + spec.values_width
        self.in_proj_qkv = Linear(scope / "in_proj_qkv", width, qkv, bias=False)
        self.in_proj_z = Linear(scope / "in_proj_z", width, spec.values_width, bias=False)
        self.in_proj_a = Linear(scope / "in_proj_a", width, spec.heads, bias=False)
        self.in_proj_b = Linear(scope / "in_proj_b", width, spec.heads, bias=False)
        self.conv1d = CausalConvolution(
            scope / "conv1d", qkv, settings.linear_conv_kernel_dim, bias=False
        )
        self.activation = ACTIVATIONS[settings.hidden_act]
        self.A = derive(scope.parameter("A_log", spec.heads), "exp", np.exp)
        self.dt_bias = scope.parameter("dt_bias", spec.heads)
        self.norm = RMSNorm(scope / "norm", spec.value_dim, settings.rms_norm_eps).per_head()
        self.out_proj = Linear(scope / "out_proj", spec.values_width, width, bias=False)

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        qkv = self.activation(self.conv1d(self.in_proj_qkv(x), cache))
        decay = ops.exp(-self.A * _softplus(self.in_proj_a(x) + self.dt_bias))
        beta = ops.sigmoid(self.in_proj_b(x))
        recalled = cache.gated_delta(self.name, self.spec, qkv, decay, beta, self.norm)
        return self.out_proj(recalled * ops.silu(self.in_proj_z(x)))


class GatedAttention:
    def __init__(self, scope: Scope, settings: Qwen35Settings, layer: int) -> None:
        width, head, bias = settings.hidden_size, settings.head_size, settings.attention_bias
        queries, keys = settings.num_attention_heads * head, settings.kv_heads * head
        self.cache_index = settings.cache_index(layer)
        # The checkpoint's q_proj has each head's query and then its gate.
        both = Linear(scope / "q_proj", width, 2 * queries, bias=bias)
        self.q_proj, self.gate_proj = (_half_of(both, head, half) for half in (0, 1))
        self.k_proj = Linear(scope / "k_proj", width, keys, bias=bias)
        self.v_proj = Linear(scope / "v_proj", width, keys, bias=bias)
        self.o_proj = Linear(scope / "o_proj", queries, width, bias=bias)
        self.q_norm = GemmaNorm(scope / "q_norm", head, settings.rms_norm_eps).per_head()
        self.k_norm = GemmaNorm(scope / "k_norm", head, settings.rms_norm_eps).per_head()

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        attended = cache.attend(
            self.cache_index, q, k, v, rotation=rotation, q_norm=self.q_norm, k_norm=self.k_norm
        )
        return self.o_proj(attended * ops.sigmoid(self.gate_proj(x)))


def _half_of(linear: Linear, head: int, half: int) -> Callable[[Tensor], Tensor]:
    """Returns the layer that gives every second run of `head` outputs, from run `half`."""

    def rows(stored: Tensor) -> Tensor:
        count, *rest = stored.shape.static()

        def pick(values: Array) -> Array:
            return values.reshape(-1, 2, head, *rest)[:, half].reshape(count // 2, *rest)

        return derive(stored, ("query", "gate")[half], pick, (count // 2, *rest))

    weight, bias = rows(linear.weight), None if linear.bias is None else rows(linear.bias)
    return lambda x: ops.linear(x, weight, bias)


class Qwen35Block:
    def __init__(self, scope: Scope, settings: Qwen35Settings, layer: int) -> None:
        width, eps = settings.hidden_size, settings.rms_norm_eps
        self.input_layernorm = GemmaNorm(scope / "input_layernorm", width, eps)
        self.mixer = (
            GatedAttention(scope / "self_attn", settings, layer)
            if settings.has_cache(layer)
            else GatedDeltaNet(scope / "linear_attn", settings)
        )
        self.post_attention_layernorm = GemmaNorm(scope / "post_attention_layernorm", width, eps)
        self.mlp = GatedMLP(scope / "mlp", settings)

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        x = x + self.mixer(self.input_layernorm(x), cache, rotation)
        return x + self.mlp(self.post_attention_layernorm(x))


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(Qwen35Settings)
    return Decoder(
        checkpoint,
        settings,
        lambda scope, layer: Qwen35Block(scope, settings, layer),
        norm=GemmaNorm,
    )
