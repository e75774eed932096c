"""Linear layers, norms and activations. Each composite's function is its only definition."""

import math
from collections.abc import Sequence

import numpy as np

from .. import primitives as p
from ..errors import TraceError
from ..graph import composite
from ..shapes import DType
from ..tensor import Tensor, apply, check_traced, derive, in_f32
from . import basic
from .basic import exp, reduce_max, reduce_mean, reduce_sum, rsqrt, where

LINEAR = "skdeploy.linear"
EMBED = "skdeploy.embed"
RMS_NORM = "skdeploy.rms_norm"
LAYER_NORM = "skdeploy.layer_norm"
SILU = "skdeploy.silu"
GREEDY = "skdeploy.greedy"
GELU = "skainet.gelu"
ERF = "skainet.erf"


def _present(*operands: Tensor | None) -> list[Tensor]:
    return [operand for operand in operands if operand is not None]


def _check_vectors(width: object, *vectors: Tensor | None) -> None:
    for vector in _present(*vectors):
        if vector.shape != (width,):
            raise TraceError(f"A scale or bias of shape [{width}] is needed, not {vector.shape}.")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of [outputs, inputs]."""
    if weight.ndim != 2 or not x.ndim:
        raise TraceError(f"linear needs [..., K] and [N, K], not {x.shape} and {weight.shape}.")
    _check_vectors(weight.shape[0], bias)

    def definition(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = apply(p.Dot(0, (x.ndim - 1,), (1,)), x, weight)
        return product if bias is None else product + bias

    return composite(LINEAR, in_f32(definition), *_present(x, weight, bias))


def embed(ids: Tensor, table: Tensor) -> Tensor:
    """The rows of `table` that `ids` name."""
    return composite(EMBED, lambda ids, table: basic.take(table, ids), ids, table)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    _check_vectors(x.shape[-1], weight)

    def definition(x: Tensor, weight: Tensor) -> Tensor:
        return x * rsqrt(reduce_mean(x * x, -1, keepdims=True) + eps) * weight

    return composite(RMS_NORM, in_f32(definition), x, weight, epsilon=float(eps))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    _check_vectors(x.shape[-1], weight, bias)

    def definition(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        centred = x - reduce_mean(x, -1, keepdims=True)
        scaled = centred * rsqrt(reduce_mean(centred * centred, -1, keepdims=True) + eps) * weight
        return scaled if bias is None else scaled + bias

    return composite(LAYER_NORM, in_f32(definition), *_present(x, weight, bias), epsilon=float(eps))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    def definition(x: Tensor) -> Tensor:
        # IREE swaps the usual `x - max` for its own softmax, whose fmaxf does not link on ARMv7.
        weights = exp(-(reduce_max(x, axis, keepdims=True) - x))
        return weights / reduce_sum(weights, axis, keepdims=True)

    return in_f32(definition)(x)


def relu(x: Tensor) -> Tensor:
    return where(x < 0, 0, x)


def sigmoid(x: Tensor) -> Tensor:
    return in_f32(lambda x: 1 / (1 + exp(-x)))(x)


def silu(x: Tensor) -> Tensor:
    return composite(SILU, in_f32(lambda x: x / (1 + exp(-x))), x)


def _erf(x: Tensor) -> Tensor:
    # Abramowitz and Stegun 7.1.26, within 1.5e-7. StableHLO has no erf of its own.
    t = 1 / (1 + 0.3275911 * abs(x))
    series = 1.061405429 * t
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    magnitude = 1 - series * exp(-x * x)
    return where(x < 0, -magnitude, magnitude)


def erf(x: Tensor) -> Tensor:
    return composite(ERF, in_f32(_erf), x)


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """Exact, or with `approximate` the tanh form."""

    def definition(x: Tensor) -> Tensor:
        if approximate:
            return 0.5 * x * (1 + basic.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))

    return composite(GELU, in_f32(definition), x, approximate=bool(approximate))


def greedy(logits: Tensor) -> Tensor:
    """The argmax of the last axis, or -1 for a row that holds a NaN or an infinity."""

    def definition(logits: Tensor) -> Tensor:
        finite = abs(logits) <= float(np.finfo(np.float32).max)
        return where(basic.reduce_min(finite.astype(DType.I32), -1) > 0, basic.argmax(logits), -1)

    return composite(GREEDY, in_f32(definition), logits)


def windows(x: Tensor, width: int, *, stride: int = 1) -> Tensor:
    """[..., length, channels] to [..., frames, width * channels]: each window's rows in turn."""
    if x.ndim < 2 or width < 1 or stride < 1:
        raise TraceError(f"Cannot cut {x.shape} into windows of {width}, {stride} apart.")
    frames = (x.shape[-2] - width) // stride + 1
    if isinstance(frames, int) and frames < 1:
        raise TraceError(f"A window of {width} is longer than the {x.shape[-2]} rows of {x.shape}.")
    starts = basic.arange(frames) * stride
    rows = basic.take(x, starts[:, None] + basic.arange(width), -2)
    return rows.reshape(*rows.shape[:-2], -1)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int = 1,
    padding: int | tuple[int, int] = 0,
) -> Tensor:
    """[..., length, channels] by a weight of [outputs, channels, width], padded with zeros."""
    check_traced(x, weight)
    if isinstance(padding, str):
        raise TraceError(f"conv1d's padding is a count or (before, after), not {padding!r}.")
    if weight.ndim != 3 or x.ndim < 2 or x.shape[-1] != weight.shape[1]:
        raise TraceError(
            f"conv1d needs [..., length, C] and [N, C, width], not {x.shape} and {weight.shape}."
        )
    before, after = padding if isinstance(padding, Sequence) else (padding, padding)
    frames = windows(basic.pad(x, before, after, -2), weight.shape.fixed(2), stride=stride)
    return linear(frames, _as_matrix(weight), bias)


def _as_matrix(weight: Tensor) -> Tensor:
    outputs, channels, width = weight.shape.static()
    shape = outputs, width * channels
    if weight.parameter:
        return derive(weight, "matrix", lambda w: w.transpose(0, 2, 1).reshape(shape), shape)
    return weight.transpose(0, 2, 1).reshape(*shape)
