"""Moonshine v2's encoder: a front end over raw samples, then sliding-window attention."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .. import ops
from ..language import AttentionSpec
from ..shapes import Extent
from ..speech_usage import SAMPLE_RATE, Reach
from ..tensor import Tensor, derive
from .layers import Linear, Scope
from .settings import Activation, Count, Positive, Settings
from .speech_layers import MLP, Conv, Projections

_CONV_WIDTH = 5
_STRIDE = 2
_SLICES_PER_FRAME = _STRIDE * _STRIDE

Window = tuple[Count, Annotated[int, Field(ge=0)]]


class EncoderSettings(Settings, frozen=True):
    hidden_size: Count = 320
    intermediate_size: Count = 1280
    hidden_act: Activation = "gelu"
    num_hidden_layers: Count = 6
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 8
    head_dim: Count | None = None
    attention_bias: bool = False
    sample_rate: Literal[16_000] = 16_000
    frame_ms: Positive = 5.0
    sliding_windows: tuple[Window, ...] = ((16, 4), (16, 4), (16, 0), (16, 0), (16, 4), (16, 4))

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if len(self.sliding_windows) < self.num_hidden_layers:
            raise ValueError("sliding_windows needs a window for each of num_hidden_layers.")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads.")
        return self

    @property
    def spec(self) -> AttentionSpec:
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return AttentionSpec(self.num_attention_heads, self.num_key_value_heads, head_dim)


class OffsetNorm:
    """A layer norm whose stored scale is one less than the real one."""

    def __init__(self, scope: Scope, width: int) -> None:
        self.weight = derive(scope.parameter("gamma", width), "plus_one", lambda gamma: gamma + 1)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight)


def _causal_conv(scope: Scope, inputs: int, outputs: int) -> Conv:
    return Conv(scope, inputs, outputs, _CONV_WIDTH, stride=_STRIDE, padding=(_CONV_WIDTH - 1, 0))


class Embedder:
    """Cuts audio into slices of `frame_ms`, and makes a frame of every four."""

    def __init__(self, scope: Scope, settings: EncoderSettings) -> None:
        width = settings.hidden_size
        self.slice_samples = round(SAMPLE_RATE * settings.frame_ms / 1000)
        self.frame_samples = self.slice_samples * _SLICES_PER_FRAME
        log_gain = scope.parameter("comp.log_k")
        self.gain = derive(log_gain, "exp", lambda value: np.exp(value).reshape(1), [1])
        self.linear = Linear(scope / "linear", self.slice_samples, width, bias=False)
        self.conv1 = _causal_conv(scope / "conv1", width, 2 * width)
        self.conv2 = _causal_conv(scope / "conv2", 2 * width, width)

    def __call__(self, samples: Tensor) -> Tensor:
        x = self._slices(samples)
        x = x - ops.reduce_mean(x, -1, keepdims=True)
        x = x * ops.rsqrt(ops.reduce_mean(x * x, -1, keepdims=True) + 1e-6)
        x = ops.silu(self.linear(_asinh(x * self.gain)))
        return self.conv2(ops.silu(self.conv1(x)))

    def _slices(self, samples: Tensor) -> Tensor:
        """An unfinished slice counts as silence, as transformers' attention mask makes it."""
        count, size = samples.shape[0], self.slice_samples
        frames = (count + self.frame_samples - 1) // self.frame_samples
        index = ops.arange(frames * _SLICES_PER_FRAME)[:, None] * size + ops.arange(size)
        return ops.where(index < count // size * size, ops.take(samples, index), 0)


def _asinh(x: Tensor) -> Tensor:
    magnitude = ops.log(abs(x) + ops.sqrt(x * x + 1))
    return ops.where(x < 0, -magnitude, magnitude)


class EncoderLayer:
    def __init__(self, scope: Scope, settings: EncoderSettings, window: Window) -> None:
        width, self.spec = settings.hidden_size, settings.spec
        # Both of the config's numbers count the frame itself, so a 4 admits 3 later frames.
        self.window, self.ahead = window[0], max(window[1] - 1, 0)
        self.input_layernorm = OffsetNorm(scope / "input_layernorm", width)
        biased = "qkvo" if settings.attention_bias else ""
        self.self_attn = Projections(
            scope / "self_attn", width, self.spec, biased=biased, output="o_proj"
        )
        self.post_attention_layernorm = OffsetNorm(scope / "post_attention_layernorm", width)
        self.mlp = MLP(scope / "mlp", width, settings.intermediate_size, settings.hidden_act)

    def __call__(self, x: Tensor, recent: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The output, then the keys and the values, `recent` ones first."""
        q, k, v = self.self_attn.qkv(self.input_layernorm(x))
        if recent:
            k, v = ops.concatenate([recent[0], k]), ops.concatenate([recent[1], v])
        attended = ops.attention(
            q, k, v, head_dim=self.spec.head_dim, window=self.window, right_context=self.ahead
        )
        x = x + self.self_attn.out(attended)
        return x + self.mlp(self.post_attention_layernorm(x)), k, v


class Encoder:
    def __init__(self, scope: Scope, settings: EncoderSettings) -> None:
        self.embedder = Embedder(scope / "embedder", settings)
        self.layers = [
            EncoderLayer(scope / "layers" / index, settings, settings.sliding_windows[index])
            for index in range(settings.num_hidden_layers)
        ]
        self.final_norm = OffsetNorm(scope / "final_norm", settings.hidden_size)
        self.reach = Reach(
            frame_samples=self.embedder.frame_samples,
            front_end=(_CONV_WIDTH - 1) * (1 + _STRIDE) // _SLICES_PER_FRAME,
            back=max(layer.window for layer in self.layers) - 1,
            ahead=sum(layer.ahead for layer in self.layers),
        )

    def __call__(
        self, samples: Tensor, skip: Extent, recent: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        x = self.embedder(samples)[skip:]
        seen: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            x, *keys_and_values = layer(x, recent[2 * index : 2 * index + 2])
            seen += keys_and_values
        return self.final_norm(x), seen
