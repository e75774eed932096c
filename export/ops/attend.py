"""Scaled dot-product attention."""

import operator
from dataclasses import dataclass
from functools import reduce

from .. import primitives as p
from ..errors import TraceError
from ..graph import composite
from ..shapes import DType, Extent
from ..tensor import Tensor, apply, check_traced, in_f32
from .basic import arange, exp, reduce_max, reduce_sum, size, stack, where
from .capping import capped

SDPA = "skainet.sdpa"
ATTENTION = "skdeploy.attention"

# Finite, because GPU drivers need not honour infinities.
_MASKED = -1e30


@dataclass(frozen=True)
class _Rules:
    causal: bool
    window: int
    right_context: int

    def __post_init__(self) -> None:
        if self.window < 0 or self.right_context < 0:
            raise TraceError("An attention window and its right context cannot be negative.")
        if self.right_context and not self.window:
            raise TraceError("A right context needs a window.")

    def kind(self, has_lengths: bool) -> str:
        if has_lengths:
            return "combined" if self.causal or self.window else "keyPadding"
        return "slidingWindow" if self.window else "causal" if self.causal else "none"

    def allowed(self, queries: Extent, keys: Extent, lengths: Tensor | None) -> list[Tensor]:
        """Conditions that all hold where a query may see a key."""
        key = arange(keys)
        position = (arange(queries) + (size(keys) - size(queries)))[:, None]
        conditions = []
        if self.causal:
            conditions.append(key <= position)
        if self.window:
            conditions += [key > position - self.window, key <= position + self.right_context]
        if lengths is not None:
            conditions.append(key < lengths[:, None, None, None, None])
        return conditions


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, lengths: Tensor | None) -> None:
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise TraceError(f"Attention needs [batch, heads, length, head_dim], not {shapes}.")
    if k.shape[:3] != v.shape[:3] or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise TraceError(f"The shapes of {shapes} do not agree.")
    heads, kv_heads = q.shape.fixed(1), k.shape.fixed(1)
    if not kv_heads or heads % kv_heads:
        raise TraceError(f"{heads} query heads cannot share {kv_heads} key heads equally.")
    if lengths is not None and (lengths.shape, lengths.dtype) != (q.shape[:1], DType.I32):
        raise TraceError(f"Key lengths must be i32[{q.shape[0]}], not {lengths}.")
    if mask is None:
        return
    if mask.ndim != 4 or mask.dtype != q.dtype:
        raise TraceError(
            f"A mask must be additive, {q.dtype.value}[batch, heads, queries, keys], not {mask}."
        )
    if mask.shape[1] not in (1, kv_heads, heads):
        raise TraceError(
            f"A mask's head dimension must be 1, {kv_heads} (key heads) or {heads} (query heads), "
            f"not {mask.shape[1]}."
        )
    full = q.shape[0], mask.shape[1], q.shape[2], k.shape[2]
    if any(extent not in (1, needed) for extent, needed in zip(mask.shape, full, strict=True)):
        raise TraceError(f"A mask of {mask.shape} does not broadcast to {list(full)}.")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    lengths: Tensor | None,
    rules: _Rules,
    scale: float,
    softcap: float,
) -> Tensor:
    batch, heads, queries, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape
    grouped = (q * scale).reshape(batch, kv_heads, -1, queries, head_dim)
    scores = apply(p.Dot(2, (4,), (3,)), grouped, k)  # [batch, kv_heads, group, queries, keys]
    if softcap:
        scores = capped(scores, softcap)
    if mask is not None:
        # Slices of the head axis, because a reshape of dynamic keys would become a gather.
        group = grouped.shape.fixed(2) if mask.shape[1] == heads else 1
        scores += stack([mask[:, member::group] for member in range(group)], 2)
    conditions = rules.allowed(queries, keys, lengths)
    hidden = reduce(operator.or_, (~each for each in conditions), scores <= _MASKED)
    scores = where(hidden, _MASKED, scores)
    weights = where(hidden, 0, exp(scores - reduce_max(scores, -1, keepdims=True)))
    # The largest weight of a row is 1, so a smaller total means that no key is visible.
    total = reduce_sum(weights, -1, keepdims=True)
    mixed = apply(p.Dot(2, (4,), (2,)), weights, v) / where(total < 0.5, 1, total)
    return mixed.reshape(batch, heads, queries, v.shape[3])


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int = 0,
    right_context: int = 0,
    softcap: float = 0,
) -> Tensor:
    """Attention over [batch, heads, length, head_dim]; k and v may have fewer heads.

    Query i stands at position keys - queries + i. A query that sees no key gives zeros.
    With `softcap`, a scaled score s becomes softcap * tanh(s / softcap) before any mask.
    """
    operands = [operand for operand in (q, k, v, mask, key_lengths) if operand is not None]
    check_traced(*operands)
    _check(q, k, v, mask, key_lengths)
    rules = _Rules(bool(causal), window, right_context)
    resolved = float(q.shape.fixed(3) ** -0.5 if scale is None else scale)

    def definition(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Tensor:
        dense = None if mask is None else rest[0]
        lengths = None if key_lengths is None else rest[-1]
        return _attend(q, k, v, dense, lengths, rules, resolved, float(softcap))

    if softcap:
        # The composite has no attribute for a cap, so a compiler that knows it would drop one.
        return in_f32(definition)(*operands)
    return composite(
        SDPA,
        in_f32(definition),
        *operands,
        causal=rules.causal,
        maskKind=rules.kind(key_lengths is not None),
        rightContext=right_context,
        scale=resolved,
        window=window,
    )


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """[tokens, heads * head_dim] to [1, heads, tokens, head_dim]."""
    return x.reshape(1, x.shape[0], -1, head_dim).transpose(0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    """[1, heads, tokens, head_dim] to [tokens, heads * head_dim]."""
    return x.transpose(0, 2, 1, 3).reshape(x.shape[2], -1)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    head_dim: int,
    scale: float | None = None,
    causal: bool = False,
    window: int = 0,
    right_context: int = 0,
) -> Tensor:
    """`sdpa` on one sequence as linear layers give it: [length, heads * head_dim]."""
    if not q.ndim == k.ndim == v.ndim == 2:
        raise TraceError(f"attention needs [length, width], not {q.shape}, {k.shape}, {v.shape}.")
    widths = [x.shape.fixed(1) for x in (q, k, v)]
    if head_dim < 1 or any(width % head_dim for width in widths):
        raise TraceError(f"Widths of {widths} do not split into heads of {head_dim}.")
    resolved = float(head_dim**-0.5 if scale is None else scale)

    def definition(*operands: Tensor) -> Tensor:
        q, k, v = (split_heads(operand, head_dim) for operand in operands)
        return merge_heads(
            sdpa(q, k, v, scale=resolved, causal=causal, window=window, right_context=right_context)
        )

    return composite(
        ATTENTION,
        definition,
        *(q, k, v),
        causal=bool(causal),
        headDim=head_dim,
        rightContext=right_context,
        scale=resolved,
        window=window,
    )
