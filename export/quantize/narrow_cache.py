"""Measures whether a model can bear keys and values of 8 bits.

A query's or key's blocks are spread by a Hadamard transform, and each gets a scale. A value has one
scale. Some models have keys with a few huge channels, beside which even that loses the rest.
"""

from dataclasses import replace

import numpy as np

from .. import ops
from ..evaluation import evaluate
from ..formats import BLOCK, FORMATS
from ..graph import trace
from ..progress import Progress, silent
from ..shapes import Array, TensorType
from ..tensor import Tensor
from .blocks import Floats
from .passages import HeldOut, PassageCache, hidden_states
from .plan import WeightPlan

_ROUNDER = 1.5 * 2**23
_COMPARED_POSITIONS = 192


def _rounded(x: Tensor) -> Tensor:
    step = ops.maximum(ops.reduce_max(abs(x), -1, keepdims=True), 1e-30) / 127
    return (x / step + _ROUNDER - _ROUNDER) * step


def _spread_and_rounded(heads: Tensor) -> Tensor:
    lanes = np.arange(BLOCK)
    signs = (-1.0) ** np.bitwise_count(lanes[:, None] & lanes)
    blocks = heads.reshape(-1, BLOCK) @ ops.constant(np.asarray(signs / BLOCK**0.5, np.float32))
    return _rounded(blocks).reshape(*heads.shape)


class _NarrowCache(PassageCache):
    def stored(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if q.shape.fixed(-1) % BLOCK:
            return q, k, v
        return _spread_and_rounded(q), _spread_and_rounded(k), _rounded(v)


def plan_narrow_cache(
    plan: WeightPlan, text: HeldOut, *, progress: Progress = silent
) -> WeightPlan:
    allowed = FORMATS[plan.format].cache_kl
    if not allowed or all(spec.head_dim % BLOCK for spec in text.model.attention):
        return plan
    progress("Measuring an 8-bit cache", 0, 0)
    return replace(plan, has_narrow_cache=narrow_cache_kl(text) <= allowed)


def narrow_cache_kl(text: HeldOut) -> float:
    """Returns the mean KL that it adds to the f32 model, which is NaN for a damaged one."""
    narrow = hidden_states(text.model, text.passages, _NarrowCache)
    step = -(-len(narrow) // _COMPARED_POSITIONS)
    both = np.concatenate([text.hidden[::step], narrow[::step]])
    [logits] = evaluate(trace(text.model.logits, TensorType(both.shape)), both)
    with np.errstate(all="ignore"):
        return float(np.mean([_kl(*pair) for pair in zip(*np.split(logits, 2), strict=True)]))


def _kl(exact: Floats, other: Floats) -> float:
    log_p, log_q = (_log_softmax(x.astype(np.float64)) for x in (exact, other))
    return float(np.exp(log_p) @ (log_p - log_q))


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max()
    result: Array = shifted - np.log(np.exp(shifted).sum())
    return result
