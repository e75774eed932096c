"""Gemma 3's text model and FunctionGemma: mostly sliding layers, and four norms in a block."""

import math

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..checkpoint import Checkpoint
from ..language import KVCache
from ..ops import Rotation
from ..tensor import Tensor, derive
from .decoder import Decoder
from .layers import GatedMLP, RMSNorm, Scope, SelfAttention
from .settings import Activation, Count, LayerType, Positive, Rope, SlidingSettings


class Gemma3Settings(SlidingSettings, frozen=True):
    multimodal_types = ("gemma3",)

    vocab_size: Count = 262_208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    max_position_embeddings: Count = 131_072
    hidden_act: Activation = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6

    # Global and sliding layers each have their own RoPE.
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    rope_parameters: dict[LayerType, Rope | None] = Field({})  # type: ignore[assignment]

    @property
    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def frequencies(self, layer: int) -> NDArray[np.float32]:
        if self.slides(layer):
            rope, theta = self.rope_parameters.get("sliding_attention"), self.rope_local_base_freq
        else:
            rope, theta = self.rope_parameters.get("full_attention"), self.rope_theta
            if self.rope_scaling:
                scaling = self.rope_scaling.model_dump(exclude_unset=True)
                rope = (rope or Rope()).model_copy(update=scaling)
        return (rope or Rope()).frequencies(self.head_size, theta, self.max_position_embeddings)


class GemmaNorm(RMSNorm):
    """Gemma stores each gain as its difference from one."""

    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        super().__init__(scope, width, eps)
        self.weight = derive(self.weight, "plus_one", lambda weight: 1 + weight)


class Gemma3Block:
    def __init__(self, scope: Scope, settings: Gemma3Settings, layer: int) -> None:
        def norm(name: str) -> GemmaNorm:
            return GemmaNorm(scope / name, settings.hidden_size, settings.rms_norm_eps)

        self.input_layernorm = norm("input_layernorm")
        self.self_attn = SelfAttention(scope / "self_attn", settings, layer, qk_norm=GemmaNorm)
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.pre_feedforward_layernorm = norm("pre_feedforward_layernorm")
        self.mlp = GatedMLP(scope / "mlp", settings)
        self.post_feedforward_layernorm = norm("post_feedforward_layernorm")

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation) -> Tensor:  # [tokens, hidden]
        attended = self.self_attn(self.input_layernorm(x), cache, rotation)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(Gemma3Settings)
    return Decoder(
        checkpoint,
        settings,
        lambda scope, layer: Gemma3Block(scope, settings, layer),
        norm=GemmaNorm,
        embedding_scale=math.sqrt(settings.hidden_size),
    )
