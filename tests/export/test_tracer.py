"""Shapes, dynamic dimensions, and what the tracer refuses."""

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
        (lambda x: x.reshape(-1), [TensorType([N, 2])], "can only pass through"),
        (lambda a, b: a + b, [TensorType([N]), TensorType([Dim("m")])], "do not broadcast"),
        (lambda a, b: a + b, [TensorType([2]), TensorType([2], DType.I32)], "types differ"),
        (lambda x: x if x > 0 else -x, [TensorType([])], "use ops.where"),
        (lambda x: x == 0, [TensorType([])], "ops.equal"),
        (lambda x: ops.softmax(x, -2), [TensorType([2])], "Axis -2 is out of range"),
        (lambda x: 1.0, [TensorType([2])], "must return a Tensor"),
        (lambda x: composite("plain", abs, x), [TensorType([2])], "needs a namespace"),
        (lambda x: composite("a.b c", abs, x), [TensorType([2])], "only letters"),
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


def test_one_name_cannot_stand_for_two_weights():
    first, second = (weight("w", np.full(2, value, np.float32)) for value in (1, 2))
    with pytest.raises(TraceError, match="Two different weights are named 'w'"):
        to_stablehlo(trace(lambda x: x * first + second, TensorType([2])))
