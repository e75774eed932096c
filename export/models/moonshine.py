"""Moonshine v2 (`moonshine_streaming`): its adapter and decoder."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .. import ops
from ..checkpoint import Checkpoint
from ..language import AttentionSpec, KVCache
from ..shapes import Extent
from ..speech_usage import SAMPLE_RATE, Usage
from ..tensor import Tensor, derive
from .layers import ACTIVATIONS, Linear, Scope
from .moonshine_encoder import Encoder, EncoderSettings
from .settings import Activation, Count, Positive, Rope, Settings, Unsupported
from .speech_layers import (
    Greedy,
    LayerNorm,
    Projections,
    feature_settings,
    generation_settings,
    token_tables,
)
from .speech_model import Listen, StreamingModel

# The bound that Moonshine's model card gives against repetition.
_TOKENS_PER_SECOND = 6.5
_LONGEST_SECONDS = 30


class PartialRope(Settings, frozen=True):
    rope_type: Literal["default"] = "default"
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0


class MoonshineSettings(Settings, frozen=True):
    encoder_config: EncoderSettings = EncoderSettings()
    vocab_size: Count = 32_768
    hidden_size: Count = 320
    intermediate_size: Count = 1280
    num_hidden_layers: Count = 6
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: Count = 4096
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: PartialRope = PartialRope(partial_rotary_factor=0.8)
    rope_scaling: Unsupported = None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_key_value_heads not in (None, self.num_attention_heads):
            raise ValueError("num_key_value_heads must equal num_attention_heads in the decoder.")
        return self

    @property
    def spec(self) -> AttentionSpec:
        heads = self.num_attention_heads
        return AttentionSpec(heads, heads, self.head_dim or self.hidden_size // heads)


class Features(Settings, frozen=True):
    sampling_rate: Literal[16_000] = 16_000
    # Scaling by the whole recording's variance cannot be done while it is still arriving.
    do_normalize: Unsupported = None


class Generation(Greedy, frozen=True):
    bos_token_id: Annotated[int, Field(ge=0)] = 1
    decoder_start_token_id: Annotated[int, Field(ge=0)] | None = None
    suppress_tokens: Unsupported = None
    begin_suppress_tokens: Unsupported = None


class GatedMLP:
    """`fc1` holds two matrices: the values' rows, then the gate's."""

    def __init__(self, scope: Scope, settings: MoonshineSettings) -> None:
        width, inner = settings.hidden_size, settings.intermediate_size
        fc1 = Linear(scope / "fc1", width, 2 * inner, bias=True)
        assert fc1.bias is not None
        self.up = _half(fc1.weight, 0), _half(fc1.bias, 0)
        self.gate = _half(fc1.weight, 1), _half(fc1.bias, 1)
        self.fc2 = Linear(scope / "fc2", inner, width, bias=True)
        self.activation = ACTIVATIONS[settings.hidden_act]

    def __call__(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(ops.linear(x, *self.gate)) * ops.linear(x, *self.up))


def _half(source: Tensor, which: int) -> Tensor:
    rows, *rest = source.shape.static()
    return derive(source, f"half{which}", lambda w: np.split(w, 2)[which], [rows // 2, *rest])


class DecoderLayer:
    def __init__(self, scope: Scope, settings: MoonshineSettings, index: int) -> None:
        width, biased = settings.hidden_size, "qkv" if settings.attention_bias else ""
        self.index = index
        self.self_attn, self.encoder_attn = (
            Projections(scope / name, width, settings.spec, biased=biased, output="o_proj")
            for name in ("self_attn", "encoder_attn")
        )
        self.input_layernorm, self.post_attention_layernorm, self.final_layernorm = (
            LayerNorm(scope / f"{name}_layernorm", width, bias=False)
            for name in ("input", "post_attention", "final")
        )
        self.mlp = GatedMLP(scope / "mlp", settings)

    def __call__(self, x: Tensor, cache: KVCache, rotation: ops.Rotation, listen: Listen) -> Tensor:
        q, k, v = self.self_attn.qkv(self.input_layernorm(x))
        x = x + self.self_attn.out(cache.attend(self.index, q, k, v, rotation=rotation))
        q = self.encoder_attn.q(self.post_attention_layernorm(x))
        x = x + self.encoder_attn.out(listen(self.index, q))
        return x + self.mlp(self.final_layernorm(x))


class Moonshine(StreamingModel):
    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.settings(MoonshineSettings)
        feature_settings(checkpoint, Features)
        scope, width = Scope(checkpoint, "model.decoder"), settings.hidden_size
        heard = settings.encoder_config.hidden_size
        self.vocab_size, self.max_positions = settings.vocab_size, settings.max_position_embeddings
        self.encoder = Encoder(Scope(checkpoint, "model.encoder"), settings.encoder_config)
        self.pos_emb = scope.parameter("pos_emb.weight", self.max_positions, heard)
        self.proj = None if heard == width else Linear(scope / "proj", heard, width, bias=False)
        self.embed_tokens, self.proj_out = token_tables(
            checkpoint, (self.vocab_size, width), tied=settings.tie_word_embeddings
        )
        self.layers = [
            DecoderLayer(scope / "layers" / index, settings, index)
            for index in range(settings.num_hidden_layers)
        ]
        self.norm = LayerNorm(scope / "norm", width, bias=False)
        self.attention = [settings.spec] * len(self.layers)

        rope, spec = settings.rope_parameters, settings.encoder_config.spec
        turned = int(settings.spec.head_dim * rope.partial_rotary_factor)
        self.frequencies = Rope().frequencies(turned, rope.rope_theta, self.max_positions)
        self.recent_widths = [spec.kv_heads * spec.head_dim] * (2 * len(self.encoder.layers))
        generation, reach = generation_settings(checkpoint, Generation), self.encoder.reach
        start = generation.decoder_start_token_id
        self.usage = Usage(
            prompt=(generation.bos_token_id if start is None else start,),
            max_samples=min(
                _LONGEST_SECONDS * SAMPLE_RATE, self.max_positions * reach.frame_samples
            ),
            tokens_per_second=_TOKENS_PER_SECOND,
            reach=reach,
        )

    def extend(
        self, samples: Tensor, skip: Extent, recent: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        return self.encoder(samples, skip, recent)

    def cross_cache(self, encoded: Tensor, start: Extent = 0) -> list[Tensor]:
        x = encoded + ops.take(self.pos_emb, ops.arange(encoded.shape[0]) + start)
        x = self.proj(x) if self.proj else x
        attentions = [layer.encoder_attn for layer in self.layers]
        return [project(x) for each in attentions for project in (each.k, each.v)]

    def hidden(self, tokens: Tensor, cache: KVCache, listen: Listen) -> Tensor:
        rotation = ops.rotation(cache.positions, self.frequencies, interleaved=True)
        x = ops.embed(tokens, self.embed_tokens)
        for layer in self.layers:
            x = layer(x, cache, rotation, listen)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(self.norm(hidden), self.proj_out)
