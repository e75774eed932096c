"""A conformance case: a function to trace, and the same function in NumPy alone."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from skdeploy.export import Dim, DType, TensorType, trace

SIZES = ({"n": 3, "m": 2}, {"n": 17, "m": 5})
"""One compiled module runs at each of these values of its dynamic extents."""


@dataclass(frozen=True)
class Input:
    shape: tuple
    """A string names a dynamic extent."""
    dtype: DType
    draw: Callable

    @property
    def type(self):
        return TensorType([Dim(e) if isinstance(e, str) else e for e in self.shape], self.dtype)


def floats(*shape, scale=1.0):
    return Input(shape, DType.F32, lambda random, size: random.normal(0, scale, size))


def positive(*shape):
    return Input(shape, DType.F32, lambda random, size: random.uniform(0.01, 20, size))


def tied(*shape):
    """Floats of so few values that the extremes repeat."""
    return Input(shape, DType.F32, lambda random, size: random.randint(-1, 2, size))


def integers(*shape, low=-9, high=10):
    return Input(shape, DType.I32, lambda random, size: random.randint(low, high, size))


class Case:
    def __init__(self, name, function, reference, *inputs, tolerance=2e-5):
        self.name, self.function, self.inputs, self.tolerance = name, function, inputs, tolerance
        self.reference = reference or function

    def graph(self):
        return trace(self.function, *(each.type for each in self.inputs))

    @property
    def is_static(self):
        return all(each.type.shape.is_static for each in self.inputs)

    def samples(self):
        """Seeded inputs for each size."""
        random = np.random.RandomState(zlib.crc32(self.name.encode()))
        for sizes in SIZES[: 1 if self.is_static else None]:
            yield [
                np.asarray(x.draw(random, [sizes.get(e, e) for e in x.shape]), x.dtype.numpy)
                for x in self.inputs
            ]

    def check(self, arrays, results):
        wide = [a.astype(np.float64) if a.dtype == np.float32 else a for a in arrays]
        expected = self.reference(*wide)
        expected = expected if isinstance(expected, tuple | list) else [expected]
        for index, (got, want) in enumerate(zip(results, map(np.asarray, expected), strict=True)):
            where = f"{self.name}, result {index}, inputs {[a.shape for a in arrays]}"
            narrow = {"f": np.float32, "i": np.int32, "b": np.bool_}[want.dtype.kind]
            assert (got.shape, got.dtype) == (want.shape, narrow), where
            close = self.tolerance if narrow is np.float32 else 0
            np.testing.assert_allclose(got, want, close, close, equal_nan=False, err_msg=where)
