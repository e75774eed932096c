"""Layers whose state has a fixed size: a short convolution's tail, and the delta rule's matrices.

Each function takes the state before its tokens, and returns its result and the state after them.
Tokens lie along the first axis. Any axes between that and the last hold separate sequences.
"""

from collections.abc import Callable
from dataclasses import dataclass

from . import ops
from .graph import scan
from .tensor import Tensor

UNIT_EPS = 1e-6
"""What the delta rule adds to a query's or key's squared length before it divides by the root."""


@dataclass(frozen=True)
class ConvolutionSpec:
    """A causal convolution in which each channel sees only its own last `taps` inputs."""

    channels: int
    taps: int

    def state_shape(self, *sequences: int) -> tuple[int, ...]:
        return self.taps - 1, *sequences, self.channels


@dataclass(frozen=True)
class DeltaSpec:
    """Gated delta attention. Neighbouring heads share one of the `key_heads` queries and keys."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    def state_shape(self, *sequences: int) -> tuple[int, ...]:
        return *sequences, self.heads, self.key_dim, self.value_dim

    @property
    def keys_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values_width(self) -> int:
        return self.heads * self.value_dim


RecurrentSpec = ConvolutionSpec | DeltaSpec
Recurrence = Callable[..., tuple[Tensor, Tensor]]
"""Takes a state and a layer's inputs, and returns its result and its new state."""


def convolve(tail: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """`weight` is [taps, channels], with the oldest input's row first."""
    rows, tokens = ops.concatenate([tail, x]), x.shape[0]
    first, *later = (rows[tap : tap + tokens] * row for tap, row in enumerate(weight))
    y = sum(later, first)
    return y if bias is None else y + bias, rows[tokens:]


def gated_delta(
    memory: Tensor, spec: DeltaSpec, qkv: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """A head's matrix fades by `decay`, and moves by `beta` towards mapping the key to the value.

    The result, [..., heads, value_dim], is what each head's matrix then maps its query to.
    """

    def unit_heads(x: Tensor) -> Tensor:
        outer, sharing = x.shape[:-1], spec.heads // spec.key_heads
        x = x.reshape(*outer, spec.key_heads, 1, spec.key_dim)
        x = x * ops.rsqrt(ops.reduce_sum(x * x, -1, keepdims=True) + UNIT_EPS)
        shared = x.broadcast_to([*outer, spec.key_heads, sharing, spec.key_dim])
        return shared.reshape(*outer, spec.heads, 1, spec.key_dim)

    def step(memory: Tensor, qkv: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        width = spec.keys_width
        q, k = unit_heads(qkv[..., :width]), unit_heads(qkv[..., width : 2 * width])
        v = qkv[..., 2 * width :].reshape(*decay.shape, 1, spec.value_dim)
        memory = memory * decay[..., None, None]
        change = (v - k @ memory) * beta[..., None, None]
        memory = memory + k.reshape(*decay.shape, spec.key_dim, 1) * change
        return (q @ memory)[..., 0, :] * spec.key_dim**-0.5, memory

    return scan(step, memory, qkv, decay, beta)
