"""Layers, each against its textbook formula."""

import math

import numpy as np

from skdeploy.export import ops
from tests.conformance.case import Case, floats, integers

erf = np.vectorize(math.erf)
FREQUENCIES = np.array([1, 0.125, 2**-6])


def softmax(x, axis):
    return np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))


def layer_norm(x, weight, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + 1e-5
    ) * weight + bias


def conv1d(x, weight, bias, stride, padding):
    x, width = np.pad(x, (padding, (0, 0))), weight.shape[2]
    starts = range(0, len(x) - width + 1, stride)
    return np.array([np.einsum("wc,ocw->o", x[at : at + width], weight) + bias for at in starts])


def rope_case(name, head_dim, interleaved):
    first, second = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(0, 3), slice(3, 6))

    def reference(x, positions):
        turned = (x[..., first] + 1j * x[..., second]) * np.exp(
            1j * np.outer(positions, FREQUENCIES)
        )
        result = x.copy()
        result[..., first], result[..., second] = turned.real, turned.imag
        return result

    return Case(
        name,
        lambda x, at: ops.rope(x, ops.rotation(at, FREQUENCIES, interleaved=interleaved)),
        reference,
        floats(2, "n", head_dim),
        integers("n", low=0, high=32768),
    )


LAYERS = [
    Case(
        "softmax",
        lambda x: [ops.softmax(x), ops.softmax(x, -2)],
        lambda x: [softmax(x, -1), softmax(x, -2)],
        floats(3, "n", scale=60),
    ),
    Case("softmax_static", lambda x: ops.softmax(x, 0), lambda x: softmax(x, 0), floats(37, 2)),
    Case(
        "rms_norm",
        lambda x, weight: ops.rms_norm(x, weight, 1e-3),
        lambda x, weight: x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-3) * weight,
        floats("n", 11),
        floats(11),
    ),
    Case("layer_norm", ops.layer_norm, layer_norm, floats(2, "n", 9), floats(9), floats(9)),
    Case(
        "gelu",
        lambda x: [ops.gelu(x), ops.gelu(x, approximate=True), ops.erf(x)],
        lambda x: [
            x / 2 * (1 + erf(x / 2**0.5)),
            x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
            erf(x),
        ],
        floats("n", 13, scale=3),
    ),
    Case(
        "gates",
        lambda x: [ops.silu(x), ops.sigmoid(x), ops.relu(x)],
        lambda x: [x / (1 + np.exp(-x)), 1 / (1 + np.exp(-x)), x.clip(0)],
        floats("n", 13, scale=50),
    ),
    Case(
        "linear", ops.linear, lambda x, w, b: x @ w.T + b, floats("n", 7), floats(5, 7), floats(5)
    ),
    rope_case("rope_halves", 6, False),
    rope_case("rope_interleaved", 6, True),
    rope_case("rope_partial", 10, False),
    Case(
        "conv1d",
        lambda *operands: ops.conv1d(*operands, stride=2, padding=(2, 1)),
        lambda *operands: conv1d(*operands, 2, (2, 1)),
        *(floats("n", 3), floats(4, 3, 3), floats(4)),
    ),
    Case(
        "windows",
        lambda x: ops.windows(x, 2, stride=3),
        lambda x: [[x[at : at + 2].ravel() for at in range(0, 7, 3)]],
        floats(8, 3),
    ),
]
