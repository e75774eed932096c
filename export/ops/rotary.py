"""Rotary position embedding."""

import math
from dataclasses import dataclass

from numpy.typing import ArrayLike

from ..errors import TraceError
from ..shapes import DType
from ..tensor import Tensor, check_traced, constant, in_f32
from . import basic


@dataclass(frozen=True)
class Rotation:
    """The cosines and sines, each [tokens, pairs], that turn a head's first 2 * pairs values."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    """Pairs are neighbours, not the two halves."""


def rotation(positions: Tensor, frequencies: ArrayLike, *, interleaved: bool = False) -> Rotation:
    """The rotation for i32 `positions`, at one frequency (radians a position) for each pair."""
    check_traced(positions)
    rates = constant(frequencies)
    if positions.ndim != 1 or rates.ndim != 1:
        raise TraceError(
            f"A rotation needs [tokens] and [pairs], not {positions.shape} and {rates.shape}."
        )
    angles = positions.astype(DType.F32)[:, None] * rates
    # Compilers' sin and cos lose digits on large angles, so take the whole turns off first.
    # 2π comes in pieces so short that their products with `turns` are exact.
    turns = (angles * (1 / math.tau) + 0.5).astype(DType.I32).astype(DType.F32)
    pieces = (6.28125, 253 / 2**17)
    for piece in (*pieces, math.tau - sum(pieces)):
        angles = angles - turns * piece
    return Rotation(basic.cos(angles), basic.sin(angles), interleaved)


def rope(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotates [..., tokens, head_dim]. Values past the rotation's width pass unchanged."""
    return in_f32(lambda x: _rotate(x, rotation))(x)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation.cos, rotation.sin
    pairs = cos.shape.fixed(-1)
    if 2 * pairs > x.shape.fixed(-1):
        raise TraceError(f"A rotation of {pairs} pairs is too wide for heads of {x.shape[-1]}.")
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if rotation.interleaved:
        a, b = turned[..., 0::2], turned[..., 1::2]
        turned = basic.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(*turned.shape)
        return basic.concatenate([turned, rest], -1)
    a, b = turned[..., :pairs], turned[..., pairs:]
    return basic.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)
