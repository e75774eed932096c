"""Elementwise operations, reductions and data movement. With no reference, NumPy runs the same."""

import numpy as np

from skdeploy.export import DType, ops
from tests.conformance.case import Case, floats, integers, positive, tied

HALVES = DType.F16, DType.BF16

ELEMENTWISE = [
    Case(
        "arithmetic",
        lambda a, b: [a + b, (1 - a) * b - 2, -abs(a) / b, 3 / b],
        None,
        floats("n", 5),
        positive(5),
    ),
    Case("integers", lambda a, b: a * b - abs(a) + 7, None, integers("n", 1), integers(1, "m")),
    Case(
        "functions",
        lambda x: [ops.exp(x), ops.tanh(x), ops.sin(x), ops.cos(x), ops.floor(x)],
        lambda x: [np.exp(x), np.tanh(x), np.sin(x), np.cos(x), np.floor(x)],
        floats("n", 7, scale=2),
    ),
    Case(
        "roots",
        lambda x: [ops.log(x), ops.sqrt(x), ops.rsqrt(x)],
        lambda x: [np.log(x), np.sqrt(x), x**-0.5],
        positive("n"),
    ),
    Case(
        "extremes",
        lambda a, b: [ops.maximum(a, b), ops.minimum(a, 0.25)],
        lambda a, b: [np.maximum(a, b), np.minimum(a, 0.25)],
        floats("n", 3),
        floats(3),
    ),
    Case(
        "logic",
        lambda a, b: [
            ops.where(((a < b) | (a >= 1)) & ~(b <= -1), a, b),
            ops.where(ops.equal(a, b), 5, a),
            (ops.not_equal(a, b) & (a > b)).astype(DType.I32),
        ],
        lambda a, b: [
            np.where(((a < b) | (a >= 1)) & ~(b <= -1), a, b),
            np.where(a == b, 5, a),
            (a > b).astype(int),
        ],
        tied("n", 4),
        tied("n", 4),
    ),
    Case(
        "convert",
        lambda x, i: [x.astype(DType.I32), i.astype(DType.I8).astype(DType.F32)],
        lambda x, i: [x.astype(int), i.astype(float)],
        floats("n", scale=9),
        integers(6),
    ),
    Case(
        "extents",
        lambda x: ops.arange(x.shape[0] + 1) * ops.size(x.shape[0]) + ops.constant(4, DType.I32),
        lambda x: np.arange(len(x) + 1) * len(x) + 4,
        floats("n"),
    ),
    Case(
        "quotients",
        lambda x: ops.stack([ops.size(x.shape[0] // 2), ops.size((x.shape[0] - 4) // 2)]),
        lambda x: np.array([len(x) // 2, (len(x) - 4) // 2]),
        floats("n"),
    ),
]

REDUCTIONS = [
    Case(
        "sums",
        lambda x: [ops.reduce_sum(x, 0), ops.reduce_sum(x), ops.reduce_mean(x, (0, -1))],
        lambda x: [x.sum(0), x.sum(), x.mean((0, -1))],
        floats("n", 3, 5),
    ),
    Case(
        "max_min",
        lambda x: [ops.reduce_max(x, -1, keepdims=True), ops.reduce_min(x, 0)],
        lambda x: [x.max(-1, keepdims=True), x.min(0)],
        floats(3, "n"),
    ),
    Case(
        "first_of_ties",
        lambda x: [ops.argmax(x), ops.argmin(x, 0)],
        lambda x: [x.argmax(-1), x.argmin(0)],
        tied(4, "n"),
    ),
    Case("argmax_long", ops.argmax, lambda x: x.argmax(-1), integers(2, 50021, high=9000)),
    Case("argmin_one", ops.argmin, lambda x: x.argmin(-1), floats(3, 1)),
    Case("greedy", ops.greedy, lambda x: x.argmax(-1), tied(1, 301)),
    Case(
        "half_sums",
        lambda x: [ops.reduce_mean(x.astype(half)).astype(DType.F32) for half in HALVES],
        lambda x: [x.mean()] * 2,
        positive(9000),
        tolerance=2**-8,
    ),
    Case("matmul", ops.matmul, np.matmul, floats("n", 7), floats(7, 5)),
    Case("matmul_inner", lambda a, b: a @ b, None, floats(2, 3, "n"), floats(1, "n", 4)),
    Case("matmul_vector", lambda a, b: a @ b, None, floats(9), floats(9, 6)),
]

MOVEMENT = [
    Case("reshape", lambda x: x.reshape(x.shape[0], 3, -1) * 2, None, floats("n", 12)),
    Case("reshape_merge", lambda x: x.reshape(6, -1) * 2, None, floats(2, 3, "n")),
    Case(
        "reshape_across_extents",
        lambda x, y: [x.reshape(-1, 4), x.reshape(2, -1, x.shape[0]) * 2, y.reshape(-1) + 1],
        None,
        floats("n", "m", 4),
        floats(3, "m"),
    ),
    Case(
        "matmul_of_dynamic_stacks",
        lambda x, y, row: [x @ y, row @ x],
        None,
        *(floats("n", 3, "m"), floats("m", 2), floats(3)),
    ),
    Case("reshape_static", lambda x: x.reshape(-1, 4).transpose() + 1, None, floats(2, 3, 4)),
    Case("transpose", lambda x: x.transpose(2, 0, 1), None, floats(2, "n", 3)),
    Case("slices", lambda x: [x[-1], x[1:, None, ::2], x[::2, 3], x[:]], None, floats("n", 5)),
    Case(
        "slices_by_extent",
        lambda x, y: [x[-y.shape[0] :], x[: -y.shape[0]]],
        None,
        floats(20, 2),
        floats("m"),
    ),
    Case("slices_static", lambda x: x[1:-1, ..., -2:], None, floats(4, 2, 5)),
    Case(
        "broadcast",
        lambda x, row: row.broadcast_to((2, x.shape[0], 3)),
        lambda x, row: np.broadcast_to(row, (2, len(x), 3)),
        floats("n"),
        floats(1, 3),
    ),
    Case(
        "concatenate",
        lambda a, b, c: [ops.concatenate([a, b, c], 1), ops.stack([a, -a], -1)],
        lambda a, b, c: [np.concatenate([a, b, c], 1), np.stack([a, -a], -1)],
        *(floats(2, extent, 3) for extent in ("n", 1, "m")),
    ),
    Case(
        "concatenate_many",
        lambda x: [ops.concatenate([x * k for k in range(1, 6)], axis) for axis in (0, 1)],
        lambda x: [np.concatenate([x * k for k in range(1, 6)], axis) for axis in (0, 1)],
        floats("n", 44),
    ),
    Case("pad", lambda x: ops.pad(x, 2, 1), lambda x: np.pad(x, ((2, 1), (0, 0))), floats("n", 2)),
    Case(
        "pad_to_length",
        lambda x: ops.pad(x, 0, 20 - x.shape[0]) + 1,
        lambda x: np.pad(x, ((0, 20 - len(x)), (0, 0))) + 1,
        floats("n", 2),
    ),
    Case(
        "take",
        lambda x, i: [ops.take(x, i), ops.take(x, i, 1)],
        lambda x, i: [x.take(i, 0, mode="clip"), x.take(i, 1, mode="clip")],
        floats("n", 6),
        integers("m", low=-1, high=8),
    ),
    Case(
        "embed",
        ops.embed,
        lambda i, table: table.take(i, 0, mode="clip"),
        integers(2, "n", low=-2, high=13),
        floats(10, 4),
    ),
]
