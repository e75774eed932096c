"""Gemma 4's dense text models.

Beside Gemma 3's, their global layers have larger heads, their last layers attend over the caches
of earlier ones, and each layer has an embedding of its own.
"""

import math
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .. import ops
from ..checkpoint import Checkpoint
from ..errors import SkdeployError
from ..language import AttentionSpec, KVCache
from ..ops import Rotation
from ..tensor import Tensor, derive
from .decoder import Decoder
from .gemma2 import GemmaBlock, GemmaSettings
from .layers import ACTIVATIONS, Linear, RMSNorm, Scope
from .settings import Count, LayerType, Positive, Rope, Settings, Unsupported

_CountOrZero = Annotated[int, Field(ge=0, lt=2**31)]
_PER_LAYER_TABLE = "model.embed_tokens_per_layer.weight"
_ROPES: dict[LayerType, Rope] = {
    "sliding_attention": Rope(rope_theta=1e4),
    "full_attention": Rope(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6),
}


class LayerSettings(Settings, frozen=True, extra="forbid"):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Settings(GemmaSettings, frozen=True):
    multimodal_types = ("gemma4",)

    vocab_size: Count = 262_144
    num_hidden_layers: Annotated[int, Field(gt=0, le=1024)] = 30
    max_position_embeddings: Count = 131_072
    sliding_window: Count = 512
    rope_parameters: dict[LayerType, Rope] = Field(_ROPES)  # type: ignore[assignment]
    rope_scaling: Unsupported = None
    final_logit_softcapping: Positive | None = None  # type: ignore[assignment]
    # "vision" concerns only an image's tokens.
    use_bidirectional_attention: Literal["vision"] | None = None  # type: ignore[assignment]
    enable_moe_block: Unsupported = None

    vocab_size_per_layer_input: _CountOrZero = 262_144
    hidden_size_per_layer_input: _CountOrZero = 256
    num_kv_shared_layers: _CountOrZero = 0
    use_double_wide_mlp: bool = False
    attention_k_eq_v: bool = False

    # Google's files give the global layers' heads by the first two, and transformers the third.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, LayerSettings] | None = None  # type: ignore[assignment]

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        for layer in range(self.num_hidden_layers):
            spec = self.attention(layer)
            if spec.head_dim % 2 or spec.heads % spec.kv_heads:
                raise ValueError(
                    f"layer {layer} needs an even head_dim, and key heads that divide its heads."
                )
            if spec != self.attention(self.cache_of(layer)):
                raise ValueError(f"layer {layer} differs from the layer whose cache it shares.")
        return self

    @property
    def attention_scale(self) -> float:
        return 1.0

    def has_cache(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - self.num_kv_shared_layers

    def slides(self, layer: int) -> bool:
        # transformers makes the last layer global, whatever layer_types says.
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def cache_of(self, layer: int) -> int:
        """Returns the layer itself if it has a cache, or else the last of its kind that has."""
        if self.has_cache(layer):
            return layer
        alike = [
            x for x in range(layer) if self.has_cache(x) and self.slides(x) == self.slides(layer)
        ]
        if not alike:
            raise ValueError(f"num_kv_shared_layers leaves no cache that layer {layer} can share.")
        return alike[-1]

    def attention(self, layer: int) -> AttentionSpec:
        own = LayerSettings()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(layer, own)
        elif not self.slides(layer):
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = LayerSettings(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        return replace(
            super().attention(layer),
            head_dim=own.head_dim or self.head_dim,
            kv_heads=own.num_key_value_heads or self.kv_heads,
            value_norm_eps=self.rms_norm_eps,
        )

    def caches(self) -> list[AttentionSpec]:
        sources = [self.cache_of(layer) for layer in range(self.num_hidden_layers)]
        return [
            replace(spec, sharers=sources.count(layer) - 1)
            for layer, spec in enumerate(super().caches())
        ]

    def rope(self, slides: bool) -> Rope:
        kind: LayerType = "sliding_attention" if slides else "full_attention"
        given = self.rope_parameters.get(kind, _ROPES[kind])
        return given.with_defaults(rope_theta=_ROPES[kind].rope_theta)


class SharedAttention:
    """A layer that has only queries, and attends over the keys and values of an earlier one."""

    def __init__(self, scope: Scope, settings: Gemma4Settings, layer: int) -> None:
        spec, width, bias = settings.attention(layer), settings.hidden_size, settings.attention_bias
        self.source = settings.cache_of(layer)
        self.q_proj = Linear(scope / "q_proj", width, spec.heads * spec.head_dim, bias=bias)
        self.q_norm = RMSNorm(scope / "q_norm", spec.head_dim, settings.rms_norm_eps).per_head()
        self.o_proj = Linear(scope / "o_proj", spec.heads * spec.head_dim, width, bias=bias)

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        q = self.q_proj(x)
        return self.o_proj(
            cache.attend_shared(self.source, q, rotation=rotation, q_norm=self.q_norm)
        )


class Attention(SharedAttention):
    """A layer that has keys and values too. The cache norms the values."""

    def __init__(self, scope: Scope, settings: Gemma4Settings, layer: int) -> None:
        super().__init__(scope, settings, layer)
        spec, bias = settings.attention(layer), settings.attention_bias
        sizes = settings.hidden_size, spec.kv_heads * spec.head_dim
        keys_are_values = settings.attention_k_eq_v and not settings.slides(layer)
        self.k_proj = Linear(scope / "k_proj", *sizes, bias=bias)
        self.v_proj = (
            self.k_proj if keys_are_values else Linear(scope / "v_proj", *sizes, bias=bias)
        )
        self.k_norm = RMSNorm(scope / "k_norm", spec.head_dim, settings.rms_norm_eps).per_head()

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        attended = cache.attend(
            self.source, q, k, v, rotation=rotation, q_norm=self.q_norm, k_norm=self.k_norm
        )
        return self.o_proj(attended)


class PerLayerEmbedding:
    """What a layer adds from its own embedding of the token, gated by the hidden state.

    The checkpoint packs every layer's table into one, which is half of the model. Taken apart,
    each fits a GPU's binding, and a build holds only one at a time.
    """

    def __init__(self, model: Scope, settings: Gemma4Settings, layer: int, rows: int) -> None:
        width, size = settings.hidden_size, settings.hidden_size_per_layer_input
        scope, eps = model / "layers" / layer, settings.rms_norm_eps
        packed, own = settings.num_hidden_layers * size, slice(layer * size, (layer + 1) * size)
        self.table = model.checkpoint.columns(_PER_LAYER_TABLE, (rows, packed), own.start, own.stop)
        projections = (model / "per_layer_model_projection").parameter("weight", packed, width)
        self.projection = derive(projections, f"layer_{layer}", lambda x: x[own], (size, width))

        # The input is (norm(projected / √width) + looked up * √size) / √2. Moving the first two
        # factors into the norm lets one kernel do both the norm and the sum.
        self.norm = RMSNorm(model / "per_layer_projection_norm", size, eps * width)
        self.norm.weight = derive(self.norm.weight, "scaled", lambda x: x / math.sqrt(size))
        self.input_scale = math.sqrt(size / 2)

        self.per_layer_input_gate = Linear(scope / "per_layer_input_gate", width, size, bias=False)
        self.activation = ACTIVATIONS[settings.hidden_act]
        self.per_layer_projection = Linear(scope / "per_layer_projection", size, width, bias=False)
        self.post_per_layer_input_norm = RMSNorm(scope / "post_per_layer_input_norm", width, eps)

    def __call__(self, x: Tensor, tokens: Tensor, embedded: Tensor) -> Tensor:
        own = ops.embed(tokens, self.table) + self.norm(ops.linear(embedded, self.projection))
        gated = self.activation(self.per_layer_input_gate(x)) * (own * self.input_scale)
        return self.post_per_layer_input_norm(self.per_layer_projection(gated))


class Gemma4(Decoder):
    def __init__(self, checkpoint: Checkpoint, settings: Gemma4Settings) -> None:
        def block(scope: Scope, layer: int) -> GemmaBlock:
            shares = not settings.has_cache(layer)
            attention = SharedAttention if shares else Attention
            self_attn = attention(scope / "self_attn", settings, layer)
            size = settings.intermediate_size * (
                2 if shares and settings.use_double_wide_mlp else 1
            )
            return GemmaBlock(scope, settings, self_attn, norm=RMSNorm, mlp_size=size)

        model, layers = Scope(checkpoint, "model"), range(settings.num_hidden_layers)
        self.layer_scalars = [(model / "layers" / x).parameter("layer_scalar", 1) for x in layers]
        self.per_layer: list[PerLayerEmbedding] = []
        if settings.hidden_size_per_layer_input:
            rows = max(
                (settings.vocab_size_per_layer_input, *checkpoint.shape(_PER_LAYER_TABLE)[:1])
            )
            self.per_layer = [PerLayerEmbedding(model, settings, x, rows) for x in layers]
        # Google's checkpoints still hold key and value weights for the layers that share.
        sharing = [x for x in layers if not settings.has_cache(x)]
        super().__init__(
            checkpoint,
            settings,
            block,
            embedding_scale=math.sqrt(settings.hidden_size),
            logit_cap=settings.final_logit_softcapping,
            ignored=[f"layers.{x}.self_attn.{part}_" for x in sharing for part in "kv"],
        )
        if self.per_layer and rows < self.vocab_size:
            raise SkdeployError(
                f"{_PER_LAYER_TABLE} in {checkpoint.folder} has {rows:,} rows, but the model has "
                f"{self.vocab_size:,} tokens. After adding tokens, resize that table too. An "
                "adapter must also name it in modules_to_save or trainable_token_indices."
            )

    def hidden(self, tokens: Tensor, cache: KVCache) -> Tensor:
        x = embedded = self.embed(tokens)
        for layer, rotation in enumerate(self.rotations(cache)):
            x = self.layers[layer](x, cache, rotation)
            if self.per_layer:
                x = x + self.per_layer[layer](x, tokens, embedded)
            x = x * self.layer_scalars[layer]
        return x


def load(checkpoint: Checkpoint) -> Decoder:
    return Gemma4(checkpoint, checkpoint.settings(Gemma4Settings))
