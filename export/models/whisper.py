"""Whisper, and the models that share its architecture, such as Distil-Whisper."""

from typing import Literal, Self

from pydantic import model_validator

from .. import ops
from ..checkpoint import Checkpoint
from ..language import AttentionSpec, KVCache
from ..shapes import Extent
from ..speech_usage import Usage
from ..tensor import Tensor, weight
from .layers import Scope
from .settings import Activation, Count, Settings, Unsupported
from .speech_layers import MLP, Conv, LayerNorm, Projections, feature_settings, token_tables
from .speech_model import Listen, SpeechModel
from .whisper_mel import HOP, LogMel
from .whisper_prompt import Prompt

# English takes about 4; scripts that the vocabulary spells byte by byte take up to this.
_TOKENS_PER_SECOND = 20


class WhisperSettings(Settings, frozen=True):
    vocab_size: Count = 51_865
    num_mel_bins: Count = 80
    d_model: Count = 384
    encoder_layers: Count = 4
    encoder_attention_heads: Count = 6
    encoder_ffn_dim: Count = 1536
    decoder_layers: Count = 4
    decoder_attention_heads: Count = 6
    decoder_ffn_dim: Count = 1536
    max_source_positions: Count = 1500
    max_target_positions: Count = 448
    activation_function: Activation = "gelu"
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        heads = self.encoder_attention_heads, self.decoder_attention_heads
        if any(self.d_model % count for count in heads):
            raise ValueError("d_model must be a multiple of the numbers of attention heads.")
        return self

    def spec(self, heads: int) -> AttentionSpec:
        return AttentionSpec(heads, heads, self.d_model // heads)


class Features(Settings, frozen=True):
    sampling_rate: Literal[16_000] = 16_000
    n_fft: Literal[400] = 400
    hop_length: Literal[160] = 160
    padding_value: Unsupported = None
    do_normalize: Unsupported = None


class Layer:
    """What encoder and decoder layers both have."""

    def __init__(self, scope: Scope, settings: WhisperSettings, heads: int, inner: int) -> None:
        self.spec, self.width = settings.spec(heads), settings.d_model
        self.self_attn_layer_norm, self.self_attn = self._attention(scope, "self_attn")
        self.final_layer_norm = LayerNorm(scope / "final_layer_norm", self.width, bias=True)
        self.mlp = MLP(scope, self.width, inner, settings.activation_function)

    def _attention(self, scope: Scope, name: str) -> tuple[LayerNorm, Projections]:
        return (
            LayerNorm(scope / f"{name}_layer_norm", self.width, bias=True),
            Projections(scope / name, self.width, self.spec, biased="qvo", output="out_proj"),
        )


class EncoderLayer(Layer):
    def __init__(self, scope: Scope, settings: WhisperSettings) -> None:
        super().__init__(
            scope, settings, settings.encoder_attention_heads, settings.encoder_ffn_dim
        )

    def __call__(self, x: Tensor) -> Tensor:  # [frames, width]
        q, k, v = self.self_attn.qkv(self.self_attn_layer_norm(x))
        x = x + self.self_attn.out(ops.attention(q, k, v, head_dim=self.spec.head_dim))
        return x + self.mlp(self.final_layer_norm(x))


class DecoderLayer(Layer):
    def __init__(self, scope: Scope, settings: WhisperSettings, index: int) -> None:
        super().__init__(
            scope, settings, settings.decoder_attention_heads, settings.decoder_ffn_dim
        )
        self.index = index
        self.encoder_attn_layer_norm, self.encoder_attn = self._attention(scope, "encoder_attn")

    def __call__(self, x: Tensor, cache: KVCache, listen: Listen) -> Tensor:  # [tokens, width]
        q, k, v = self.self_attn.qkv(self.self_attn_layer_norm(x))
        x = x + self.self_attn.out(cache.attend(self.index, q, k, v))
        q = self.encoder_attn.q(self.encoder_attn_layer_norm(x))
        x = x + self.encoder_attn.out(listen(self.index, q))
        return x + self.mlp(self.final_layer_norm(x))


class Encoder:
    def __init__(self, scope: Scope, settings: WhisperSettings) -> None:
        width, frames = settings.d_model, settings.max_source_positions
        self.log_mel = LogMel(settings.num_mel_bins, 2 * frames)
        self.conv1 = Conv(scope / "conv1", settings.num_mel_bins, width, 3, stride=1, padding=1)
        self.conv2 = Conv(scope / "conv2", width, width, 3, stride=2, padding=1)
        self.embed_positions = scope.parameter("embed_positions.weight", frames, width)
        self.layers = [
            EncoderLayer(scope / "layers" / index, settings)
            for index in range(settings.encoder_layers)
        ]
        self.layer_norm = LayerNorm(scope / "layer_norm", width, bias=True)

    def __call__(self, samples: Tensor) -> Tensor:
        x = ops.gelu(self.conv1(self.log_mel(samples)))
        x = ops.gelu(self.conv2(x)) + self.embed_positions
        for layer in self.layers:
            x = layer(x)
        return self.layer_norm(x)


class Whisper(SpeechModel):
    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.settings(WhisperSettings)
        feature_settings(checkpoint, Features)
        scope, width = Scope(checkpoint, "model.decoder"), settings.d_model
        self.vocab_size, self.max_positions = settings.vocab_size, settings.max_target_positions
        self.encoder = Encoder(Scope(checkpoint, "model.encoder"), settings)
        self.embed_tokens, self.proj_out = token_tables(
            checkpoint, (self.vocab_size, width), tied=settings.tie_word_embeddings
        )
        self.embed_positions = scope.parameter("embed_positions.weight", self.max_positions, width)
        self.layers = [
            DecoderLayer(scope / "layers" / index, settings, index)
            for index in range(settings.decoder_layers)
        ]
        self.layer_norm = LayerNorm(scope / "layer_norm", width, bias=True)
        self.attention = [layer.spec for layer in self.layers]
        self.exact = self.encoder.log_mel.fourier, self.encoder.log_mel.filters

        prompt = Prompt(checkpoint, self.vocab_size)
        self.penalties = weight("token_penalties", prompt.penalties())
        self.usage = Usage(
            prompt=prompt.ids,
            languages=prompt.languages,
            first_timestamp=prompt.first_timestamp,
            max_samples=self.encoder.log_mel.frames * HOP,
            tokens_per_second=_TOKENS_PER_SECOND,
            steering=prompt.steering(),
        )

    def encode(self, samples: Tensor) -> Tensor:
        return self.encoder(samples)

    def cross_cache(self, encoded: Tensor, start: Extent = 0) -> list[Tensor]:
        attentions = [layer.encoder_attn for layer in self.layers]
        return [project(encoded) for each in attentions for project in (each.k, each.v)]

    def hidden(self, tokens: Tensor, cache: KVCache, listen: Listen) -> Tensor:
        x = ops.embed(tokens, self.embed_tokens) + ops.take(self.embed_positions, cache.positions)
        for layer in self.layers:
            x = layer(x, cache, listen)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(self.layer_norm(hidden), self.proj_out)

    def restrict(self, logits: Tensor, positions: Tensor) -> Tensor:
        return logits + ops.take(self.penalties, positions)
