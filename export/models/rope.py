"""The speeds at which RoPE turns a head's pairs, in f32 arithmetic as transformers has them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .. import ops
from ..ops import Rotation
from ..tensor import Tensor

Frequencies = NDArray[np.float32]


@dataclass(frozen=True)
class Rotary:
    """How a layer turns its queries and keys."""

    frequencies: tuple[float, ...]
    """Radians per position, for each pair."""
    magnitude: float = 1.0
    """What the turned values are multiplied by."""

    def at(self, positions: Tensor) -> Rotation:
        rotation = ops.rotation(positions, self.frequencies)
        if self.magnitude == 1:
            return rotation
        return Rotation(rotation.cos * self.magnitude, rotation.sin * self.magnitude)


def periods(size: int, theta: float) -> NDArray[np.float32]:
    """Returns how many positions each pair of `size` values takes to turn by one radian."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return np.asarray(theta ** exponents.astype(np.float64), np.float32)


def llama3(
    plain: Frequencies, factor: float, original: int, few: float, many: float
) -> Frequencies:
    """Slows the pairs that make `few` turns in the original context, but not those with `many`.

    Those between are blended by their number of turns.
    """
    turns = plain * np.float32(original / 2 / np.pi)
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else turns >= few
    return np.asarray((1 - kept) * (plain / np.float32(factor)) + kept * plain, np.float32)


def yarn(
    periods: NDArray[np.float32],
    theta: float,
    factor: float,
    original: int,
    few: float,
    many: float,
    *,
    truncate: bool,
) -> Frequencies:
    """Does as `llama3` does, but blends by a pair's place in the head."""
    pairs = len(periods)
    first, last = (pairs * math.log(original / (x * math.tau), theta) for x in (many, few))
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    slowed = np.reciprocal(np.float32(factor) * periods)
    return np.asarray(slowed * (1 - kept) + np.reciprocal(periods) * kept, np.float32)
