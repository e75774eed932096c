"""Shapes, dynamic dimensions, and what the tracer refuses."""

import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from skdeploy.export import (
    Dim,
    DType,
    Shape,
    TensorType,
    TraceError,
    composite,
    evaluate,
    ops,
    to_stablehlo,
    trace,
    weight,
)

N = Dim("n")
VECTOR = TensorType([2])


def result_type(function, *shapes):
    return str(trace(function, *map(TensorType, shapes)).outputs[0].type)


def test_dynamic_is_a_value_of_its_own():
    shape = Shape([2, N, 3])
    assert (shape.dynamic_axes, shape.is_static) == ((1,), False)
    assert Shape([2, 3]).volume == 6
    with pytest.raises(TraceError, match="is dynamic"):
        _ = shape.volume
    with pytest.raises(TraceError, match=r"Write a dynamic one as Dim"):
        TensorType([-1, 3])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.concatenate([x, x[:1]]), "tensor<?x6xf32>"),
        (lambda x: x.reshape(-1, 2, 3), "tensor<?x2x3xf32>"),
        (lambda x: x.reshape(N, -1, 3), "tensor<?x2x3xf32>"),
        (lambda x: x.reshape((N, 2, 3)).transpose((1, 0, 2)), "tensor<2x?x3xf32>"),
        (lambda x: (x @ x.transpose()).reshape(N, 1, -1), "tensor<?x1x?xf32>"),
        (lambda x: x.astype(np.int8), "tensor<?x6xi8>"),
        (lambda x: x[:], "tensor<?x6xf32>"),
        (lambda x: x[-1], "tensor<6xf32>"),
        (lambda x: x[:, -1], "tensor<?xf32>"),
        (lambda x: ops.argmax(x, 0), "tensor<6xi32>"),
    ],
)
def test_a_dynamic_extent_passes_through(function, expected):
    assert result_type(function, [N, 6]) == expected


def test_tracing_and_emitting_allocate_no_buffers():
    def function(x, table):
        heads = ops.linear(x, table).reshape(1, x.shape[0], -1, 64).transpose(0, 2, 1, 3)
        return ops.argmax(ops.sdpa(heads, heads, heads, causal=True) + 1)

    tracemalloc.start()
    try:
        for length in (N, 2**30):
            to_stablehlo(trace(function, TensorType([length, 2**20]), TensorType([2**20, 2**20])))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_random_slices_equal_numpys():
    random = np.random.RandomState(0)
    x = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)

    def index(extent, reach):
        start, stop = (random.choice([None, random.randint(-reach, reach + 1)]) for _ in "ab")
        choices = [random.randint(-extent, extent), slice(start, stop, random.randint(1, 4))]
        return choices[random.randint(2)]

    for _ in range(300):
        key = tuple(index(extent, 8) for extent in x.shape)
        [got] = evaluate(trace(lambda x, key=key: x[key], TensorType(x.shape)), x)
        np.testing.assert_array_equal(got, x[key], strict=True)


def heads(count):
    return TensorType([1, count, N, 8])


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (lambda x: x.reshape(-1, 2), [TensorType([N, 3])], "agree at every dynamic extent"),
        (lambda a, b: a + b, [TensorType([N]), TensorType([Dim("m")])], "do not broadcast"),
        (lambda a, b: a + b, [TensorType([2]), TensorType([2], DType.I32)], "types differ"),
        (lambda x: x if x > 0 else -x, [TensorType([])], "use ops.where"),
        (lambda x: x == 0, [TensorType([])], "ops.equal"),
        (lambda x: ops.softmax(x, -2), [TensorType([2])], "Axis -2 is out of range"),
        (lambda x: 1.0, [TensorType([2])], "must return a Tensor"),
        (lambda x: composite("plain", abs, x), [TensorType([2])], "needs a namespace"),
        (lambda x: composite("a.b c", abs, x), [TensorType([2])], "only letters"),
        (lambda x: composite("a.b", lambda x: [x, x], x), [VECTOR], "must give one tensor"),
        (lambda x: composite("a.b", lambda y: x + y, x), [VECTOR], "operand of the composite"),
        (lambda x: composite("a.b", abs, x, axes=[1]), [VECTOR], "bool, int, float or str"),
        (abs, [(2, 3)], "takes a TensorType"),
        (lambda x: x + None, [VECTOR], "None is not a real number"),
        (lambda x: x * 1j, [VECTOR], "not a real number"),
        (lambda x: x.astype("f32"), [VECTOR], "not a supported element type"),
        (lambda x: x.broadcast_to([None, 2]), [VECTOR], "an int or a Dim"),
        (lambda x: ops.linear(x, np.eye(2)), [VECTOR], r"weight\(name, values\)"),
        (lambda x: np.eye(2) @ x, [VECTOR], r"weight\(name, values\)"),
        (lambda x: ops.take(x, [0]), [VECTOR], "Tensor is needed, not list"),
        (lambda x: np.stack([x, x]), [VECTOR], "no values for NumPy"),
        (lambda x: x[: ops.size(1)], [VECTOR], "an int or a Dim"),
        (lambda x: ops.pad(x, -1, 0), [VECTOR], "a slice shortens it"),
        (lambda x: ops.pad(x, 1, 0, 1), [VECTOR], "Axis 1 is out of range"),
        (sum, [TensorType([N])], "must be static"),
        (lambda x: x if N > 1 else -x, [TensorType([N])], "known only at run time"),
        (lambda x: x * N**-0.5, [TensorType([N])], "ops.size"),
        (lambda x: x.reshape(N * N), [TensorType([N, 2])], "Cannot reshape"),
        (lambda x: ops.windows(x, 3), [TensorType([2, 1])], "longer than the 2 rows"),
        (lambda x: ops.conv1d(x, x, padding="same"), [TensorType([2, 2, 2])], "is a count"),
        (lambda at: ops.rotation(at, [1, 2]), [TensorType([1, 2], DType.I32)], r"\[tokens\]"),
        (lambda x: ops.attention(x, x, x, head_dim=3), [TensorType([N, 8])], "heads of 3"),
        (lambda q: ops.sdpa(q, q, q, right_context=1), [heads(2)], "needs a window"),
        (lambda q, k: ops.sdpa(q, k, k), [heads(3), heads(2)], "3 query heads cannot share 2"),
        (
            lambda q, k, mask: ops.sdpa(q, k, k, mask=mask),
            [heads(6), heads(2), TensorType([1, 3, N, N])],
            r"must be 1, 2 \(key heads\) or 6 \(query heads\), not 3",
        ),
    ],
)
def test_refusals_name_the_cause(function, inputs, message):
    with pytest.raises(TraceError, match=message):
        trace(function, *inputs)


def test_two_weights_of_one_name_are_both_kept():
    first, second = (weight("w", np.full(2, value, np.float32)) for value in (1, 2))
    text = to_stablehlo(trace(lambda x: x * first + second, TensorType([2])))
    assert re.search(r'(?s)private @"w\..*?\[1\.0.*private @"w#2\..*?\[2\.0', text)


def test_extents_numpy_scalars_and_rows_mix_with_tensors():
    def function(x):
        first, second = x.transpose()
        return np.float32(2) * (N * first) + (N - second) + (N > first).astype(DType.F32)  # noqa: SIM300

    x = np.float32([[1, 2], [3, 4], [5, 6]])
    [got] = evaluate(trace(function, TensorType([N, 2], np.float32)), x)
    assert got.tolist() == [8, 17, 27]


@pytest.mark.parametrize(
    ("function", "length", "message"),
    [
        (lambda x, y: x[:5], 3, "slice 0:5 is out of range"),
        (lambda x, y: x[-5:], 3, "slice -2:3 is out of range"),
        (lambda x, y: ops.constant([1, 2])[:N] + x, 3, "slice 0:3 is out of range"),
        (lambda x, y: ops.arange(N - 4), 3, r"\[n-4\] negative"),
        (lambda x, y: x + y, 4, r"float32\[n\], where n is 3, not float32\[4\]"),
    ],
)
def test_evaluate_refuses_extents_that_compiled_code_would_trust(function, length, message):
    graph = trace(function, TensorType([N]), TensorType([N]))
    with pytest.raises(TraceError, match=message):
        evaluate(graph, np.zeros(3, np.float32), np.zeros(length, np.float32))


@pytest.mark.parametrize("half", [DType.F16, DType.BF16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.reduce_mean(x * 100, -1),
        lambda x: ops.reduce_sum(x, 0),
        lambda x: ops.softmax(x / 256, 0),
        lambda x: ops.rms_norm(x * 256, x[0]),
        lambda x: ops.layer_norm(x * 256, x[0]),
        lambda x: ops.gelu(-x),
        lambda x: ops.rope(x, ops.rotation(ops.arange(700), [0.5])),
        lambda x: ops.sdpa(*[x[None, None] * 256] * 3, causal=True),
    ],
)
def test_half_types_are_rounded_once(function, half):
    x = np.random.RandomState(0).randint(1, 4, (700, 4)).astype(np.float32)
    [exact] = evaluate(trace(function, TensorType(x.shape)), x)
    [got] = evaluate(trace(function, TensorType(x.shape, half)), x.astype(half.numpy))
    assert got.dtype == half.numpy
    np.testing.assert_allclose(got.astype(np.float32), exact, rtol=2**-7, atol=1e-6)


def test_ops_is_an_attribute_of_the_package():
    code = "import skdeploy.export as export; print(export.ops.gelu.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "gelu\n"
