"""Attention, against a reference that takes one query at a time."""

import numpy as np

from skdeploy.export import DType, ops
from tests.conformance.case import Case, Input, floats, integers


def reference(q, k, v, mask=None, key_lengths=None, **rules):
    scale = rules.get("scale") or q.shape[3] ** -0.5
    window, heads, keys = rules.get("window", 0), q.shape[1], k.shape[2]
    result = np.zeros((*q.shape[:3], v.shape[3]))
    for b, h, i in np.ndindex(q.shape[:3]):
        kv, p = h // (heads // k.shape[1]), keys - q.shape[2] + i
        scores = k[b, kv] @ q[b, h, i] * scale
        if mask is not None:
            scores += mask[b % len(mask), h // (heads // mask.shape[1]), i % mask.shape[2]]
        seen = [
            key
            for key in range(keys)
            if (key <= p or not rules.get("causal"))
            and (p - window + 1 <= key <= p + rules.get("right_context", 0) or not window)
            and (key_lengths is None or key < key_lengths[b])
            and scores[key] > -np.inf
        ]
        if seen:
            weights = np.exp(scores[seen] - scores[seen].max())
            result[b, h, i] = weights / weights.sum() @ v[b, kv, seen]
    return result


def additive_mask(*shape):
    """Biases, with some keys hidden, and all of them from one query."""

    def draw(random, size):
        mask = np.where(random.rand(*size) < 0.2, -np.inf, random.normal(0, 2, size))
        mask[0, -1, -1] = -np.inf
        return mask

    return Input(shape, DType.F32, draw)


def sdpa_case(name, heads, kv_heads, queries, keys, mask=None, lengths=False, batch=2, **rules):
    """`mask` is the mask's first three extents."""
    optional = {"mask": additive_mask(*mask, keys)} if mask else {}
    optional |= {"key_lengths": integers(batch, low=0, high=12)} if lengths else {}

    def by(function):
        return lambda q, k, v, *rest: function(
            q, k, v, **dict(zip(optional, rest, strict=True)), **rules
        )

    return Case(
        name,
        by(ops.sdpa),
        by(reference),
        floats(batch, heads, queries, 8),
        floats(batch, kv_heads, keys, 8),
        floats(batch, kv_heads, keys, 6),
        *optional.values(),
    )


def random_case(seed):
    random = np.random.RandomState(seed)

    def pick(*choices):
        return choices[random.randint(len(choices))]

    kv_heads, batch, queries = pick(1, 2, 3), pick(1, 2), pick(1, 4, "m")
    heads, window = kv_heads * pick(1, 2, 3), pick(0, 0, 1, 4)
    mask = pick(1, batch), pick(1, kv_heads, heads), pick(1, queries)
    return sdpa_case(
        f"random_{seed}",
        *(heads, kv_heads, queries, pick(1, 9, "n", "n")),
        mask=pick(None, mask),
        lengths=pick(False, True),
        batch=batch,
        causal=pick(False, True),
        window=window,
        right_context=pick(0, 2) if window else 0,
        scale=pick(None, 0.7),
    )


def flat_reference(q, k, v):
    q, k, v = (x.reshape(1, len(x), -1, 4).swapaxes(1, 2) for x in (q, k, v))
    return reference(q, k, v, window=3, right_context=1).swapaxes(1, 2).reshape(q.shape[2], -1)


MASKS = [
    sdpa_case(f"{name}_{length}", heads, 2, 3, keys, mask=(2, mask_heads, 3))
    for name, heads, mask_heads in (
        ("gqa_by_head", 6, 6),
        ("gqa_shared", 6, 1),
        ("mha_shared", 2, 1),
    )
    for length, keys in (("static", 7), ("dynamic", "n"))
]

RULES = [
    sdpa_case("mqa_decode", 4, 1, 1, "n", batch="m", causal=True),
    sdpa_case("gqa_prefill", 4, 2, "n", "n", causal=True, window=4),
    sdpa_case("every_rule", 4, 2, "m", "n", (1, 2, "m"), True, window=3, right_context=2),
    Case(
        "flat",
        lambda q, k, v: ops.attention(q, k, v, head_dim=4, window=3, right_context=1),
        flat_reference,
        *(floats("m", 16), floats("n", 8), floats("n", 8)),
    ),
    *map(random_case, range(3)),
]
