"""LFM2: most layers mix tokens with a gated short convolution, and a few with attention."""

from typing import Any, Literal

from pydantic import Field

from .. import ops
from ..checkpoint import Checkpoint
from ..language import KVCache
from ..ops import Rotation
from ..tensor import Tensor
from .decoder import Decoder
from .hybrid import CausalConvolution, HybridSettings, Taps
from .layers import Linear, RMSNorm, Scope
from .settings import Count, NotNegative, Positive


class Lfm2Settings(HybridSettings, frozen=True):
    vocab_size: Count = 65_536
    hidden_size: Count = 2560
    intermediate_size: Count = 12_288
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count = 8
    max_position_embeddings: Count = 128_000
    rms_norm_eps: NotNegative = Field(1e-5, validation_alias="norm_eps")
    rope_theta: Positive = 1_000_000.0
    conv_bias: bool = False
    conv_L_cache: Taps = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256
    full_attn_idxs: tuple[int, ...] | None = None
    layer_types: tuple[Literal["full_attention", "conv"], ...] | None = None

    @classmethod
    def respell(cls, config: dict[str, Any]) -> dict[str, Any]:
        older = {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}
        return super().respell(
            config | {new: config[old] for old, new in older.items() if old in config}
        )

    @property
    def feed_forward_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size, step = int(2 * self.intermediate_size / 3), self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return size
        return -(-int(self.block_ffn_dim_multiplier * size) // step) * step

    def attends_by_default(self, layer: int) -> bool:
        return self.full_attn_idxs is None or layer in self.full_attn_idxs


class ShortConv:
    def __init__(self, scope: Scope, settings: Lfm2Settings) -> None:
        width, bias = settings.hidden_size, settings.conv_bias
        self.in_proj = Linear(scope / "in_proj", width, 3 * width, bias=bias)
        self.conv = CausalConvolution(scope / "conv", width, settings.conv_L_cache, bias=bias)
        self.out_proj = Linear(scope / "out_proj", width, width, bias=bias)

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        width, projected = x.shape.fixed(1), self.in_proj(x)
        b, c, h = (projected[:, part * width : (part + 1) * width] for part in range(3))
        return self.out_proj(c * self.conv(b * h, cache))


class Attention:
    def __init__(self, scope: Scope, settings: Lfm2Settings, layer: int) -> None:
        width, head = settings.hidden_size, settings.head_size
        queries, keys = settings.num_attention_heads * head, settings.kv_heads * head
        self.cache_index = settings.cache_index(layer)
        self.q_proj = Linear(scope / "q_proj", width, queries, bias=False)
        self.k_proj = Linear(scope / "k_proj", width, keys, bias=False)
        self.v_proj = Linear(scope / "v_proj", width, keys, bias=False)
        self.out_proj = Linear(scope / "out_proj", queries, width, bias=False)
        self.q_layernorm = RMSNorm(scope / "q_layernorm", head, settings.rms_norm_eps).per_head()
        self.k_layernorm = RMSNorm(scope / "k_layernorm", head, settings.rms_norm_eps).per_head()

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        attended = cache.attend(
            self.cache_index,
            *(self.q_proj(x), self.k_proj(x), self.v_proj(x)),
            rotation=rotation,
            q_norm=self.q_layernorm,
            k_norm=self.k_layernorm,
        )
        return self.out_proj(attended)


class FeedForward:
    def __init__(self, scope: Scope, width: int, inner: int) -> None:
        self.w1 = Linear(scope / "w1", width, inner, bias=False)
        self.w3 = Linear(scope / "w3", width, inner, bias=False)
        self.w2 = Linear(scope / "w2", inner, width, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        return self.w2(ops.silu(self.w1(x)) * self.w3(x))


class Lfm2Block:
    def __init__(self, scope: Scope, settings: Lfm2Settings, layer: int) -> None:
        width, eps = settings.hidden_size, settings.rms_norm_eps
        self.operator_norm = RMSNorm(scope / "operator_norm", width, eps)
        self.operator = (
            Attention(scope / "self_attn", settings, layer)
            if settings.has_cache(layer)
            else ShortConv(scope / "conv", settings)
        )
        self.ffn_norm = RMSNorm(scope / "ffn_norm", width, eps)
        self.feed_forward = FeedForward(scope / "feed_forward", width, settings.feed_forward_size)

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        x = x + self.operator(self.operator_norm(x), cache, rotation)
        return x + self.feed_forward(self.ffn_norm(x))


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(Lfm2Settings)
    return Decoder(
        checkpoint,
        settings,
        lambda scope, layer: Lfm2Block(scope, settings, layer),
        norm_name="embedding_norm",
    )
