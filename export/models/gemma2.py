"""Gemma 2: every other layer slides, a block has four norms, and scores and logits are capped."""

import math
from collections.abc import Callable
from dataclasses import replace

from pydantic import Field

from ..checkpoint import Checkpoint
from ..language import AttentionSpec, KVCache
from ..ops import Rotation
from ..tensor import Tensor, derive
from .decoder import Decoder
from .layers import GatedMLP, RMSNorm, Scope, SelfAttention
from .settings import Activation, Count, Positive, SlidingSettings


class GemmaSettings(SlidingSettings, frozen=True):
    """What every generation has in common."""

    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    hidden_act: Activation = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    query_pre_attn_scalar: Positive = 256

    @property
    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)


class Gemma2Settings(GemmaSettings, frozen=True):
    vocab_size: Count = 256_000
    max_position_embeddings: Count = 8192
    attn_logit_softcapping: Positive | None = 50.0  # type: ignore[assignment]
    final_logit_softcapping: Positive | None = 30.0  # type: ignore[assignment]

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), softcap=self.attn_logit_softcapping or 0)


class GemmaNorm(RMSNorm):
    """Gemma 2 and 3 store each gain as its difference from one."""

    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        super().__init__(scope, width, eps)
        self.weight = derive(self.weight, "plus_one", lambda weight: 1 + weight)


class GemmaBlock:
    def __init__(
        self,
        scope: Scope,
        settings: GemmaSettings,
        self_attn: Callable[[Tensor, KVCache, Rotation | None], Tensor],
        *,
        norm: type[RMSNorm] = GemmaNorm,
        mlp_size: int | None = None,
    ) -> None:
        sizes = settings.hidden_size, settings.rms_norm_eps
        self.input_layernorm = norm(scope / "input_layernorm", *sizes)
        self.self_attn = self_attn
        self.post_attention_layernorm = norm(scope / "post_attention_layernorm", *sizes)
        self.pre_feedforward_layernorm = norm(scope / "pre_feedforward_layernorm", *sizes)
        self.mlp = GatedMLP(scope / "mlp", settings, mlp_size)
        self.post_feedforward_layernorm = norm(scope / "post_feedforward_layernorm", *sizes)

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), cache, rotation)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(Gemma2Settings)

    def block(scope: Scope, layer: int) -> GemmaBlock:
        return GemmaBlock(scope, settings, SelfAttention(scope / "self_attn", settings, layer))

    return Decoder(
        checkpoint,
        settings,
        block,
        norm=GemmaNorm,
        embedding_scale=math.sqrt(settings.hidden_size),
        logit_cap=settings.final_logit_softcapping,
    )
