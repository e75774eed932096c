"""Soft-capping, which Gemma applies to attention's scores and to the logits."""

from ..graph import composite, is_composite
from ..tensor import Tensor, in_f32
from .basic import exp, where

SOFT_CAP = "skdeploy.soft_cap"

_LARGEST = 3e38


def capped(x: Tensor, cap: float) -> Tensor:
    """Returns `cap * tanh(x / cap)`, but leaves a NaN or an infinity for `greedy` to find."""
    # A compiler's tanh is a rough polynomial on some targets, and its exp is not.
    size = cap - 2 * cap / (exp(abs(x) * (2 / cap)) + 1)
    return where(abs(x) < _LARGEST, where(x < 0, -size, size), x)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Squeezes values to within ±`cap`, and keeps their order."""
    return composite(SOFT_CAP, in_f32(lambda x: capped(x, cap)), x, cap=float(cap))


def uncapped(logits: Tensor) -> Tensor:
    """Returns the logits before any soft cap. They rank the tokens in the same order."""
    return logits.node.operands[0] if is_composite(logits, SOFT_CAP) else logits
