"""The few operations that graphs are made of, each with its shape rule and its NumPy meaning."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .errors import TraceError
from .shapes import Array, DType, Extent, Shape, TensorType

Resolver = Callable[[Extent], int]


class Primitive:
    """An operation and its attributes."""

    def infer(self, *operands: TensorType) -> TensorType | Sequence[TensorType]:
        """The result types. Raises TraceError on operands that do not fit."""
        raise NotImplementedError

    def evaluate(self, size: Resolver, *operands: Array) -> Array | list[Array]:
        raise TraceError(f"{type(self).__name__} has no NumPy form.")


def _same(what: str, *values: object) -> None:
    if any(value != values[0] for value in values):
        raise TraceError(f"{what} differ: {' and '.join(map(str, values))}.")


def same_dtype(*operands: TensorType) -> None:
    _same("Element types", *(operand.dtype.value for operand in operands))


@dataclass(frozen=True)
class Input(Primitive):
    type: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type


@dataclass(frozen=True)
class Parameter(Primitive):
    """A named weight, read only when it is needed. One name is one weight."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Array] = field(compare=False, repr=False)
    dtype: DType = DType.F32
    digest: str = ""
    """Tells apart different values that were given one name."""

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    def read(self) -> Array:
        values = self.load()
        if (values.shape, values.dtype) != (self.shape, self.dtype.numpy):
            raise TraceError(
                f"Weight {self.name!r} was declared {self.type} "
                f"but loads as {values.dtype}{list(values.shape)}."
            )
        return values

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return self.read()


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    value: Array

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.value.shape, DType.of(self.value.dtype))

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return self.value


@dataclass(frozen=True)
class Size(Primitive):
    """An extent as an i32 scalar."""

    extent: Extent

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((), DType.I32)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return np.array(size(self.extent), np.int32)


def _divide(a: Array, b: Array) -> Array:
    # StableHLO's integer division rounds towards zero.
    return np.asarray((a - np.fmod(a, b)) // b if a.dtype.kind == "i" else a / b)


_FLOATS = (DType.F32, DType.F16, DType.BF16)
_INTEGERS = (DType.I32, DType.I8)
_NUMBERS = _FLOATS + _INTEGERS
_BITS = (*_INTEGERS, DType.BOOL)

ELEMENTWISE: dict[str, tuple[Callable[..., Array], tuple[DType, ...]]] = {
    "abs": (np.abs, _NUMBERS),
    "add": (np.add, _NUMBERS),
    "and": (np.bitwise_and, _BITS),
    "cosine": (np.cos, _FLOATS),
    "divide": (_divide, _NUMBERS),
    "exponential": (np.exp, _FLOATS),
    "floor": (np.floor, _FLOATS),
    "log": (np.log, _FLOATS),
    "multiply": (np.multiply, _NUMBERS),
    "negate": (np.negative, _NUMBERS),
    "not": (np.invert, _BITS),
    "or": (np.bitwise_or, _BITS),
    "remainder": (np.fmod, _INTEGERS),
    "rsqrt": (lambda x: 1 / np.sqrt(x), _FLOATS),
    "shift_left": (np.left_shift, _INTEGERS),
    "shift_right_arithmetic": (np.right_shift, _INTEGERS),
    "sine": (np.sin, _FLOATS),
    "sqrt": (np.sqrt, _FLOATS),
    "subtract": (np.subtract, _NUMBERS),
    "tanh": (np.tanh, _FLOATS),
    "maximum": (np.maximum, _NUMBERS),
    "minimum": (np.minimum, _NUMBERS),
}
"""By StableHLO name: the NumPy function and the element types that it takes."""


@dataclass(frozen=True)
class Elementwise(Primitive):
    name: str

    def infer(self, *operands: TensorType) -> TensorType:
        same_dtype(*operands)
        if operands[0].dtype not in ELEMENTWISE[self.name][1]:
            raise TraceError(f"{self.name} does not take {operands[0].dtype.value}; use astype.")
        return operands[0]

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return ELEMENTWISE[self.name][0](*operands)


_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


@dataclass(frozen=True)
class Compare(Primitive):
    direction: str

    def infer(self, *operands: TensorType) -> TensorType:
        same_dtype(*operands)
        return TensorType(operands[0].shape, DType.BOOL)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return np.asarray(_COMPARISONS[self.direction](operands[0], operands[1]))


@dataclass(frozen=True)
class Select(Primitive):
    def infer(self, *operands: TensorType) -> TensorType:
        if operands[0].dtype != DType.BOOL:
            raise TraceError(f"A condition must be boolean, not {operands[0].dtype.value}.")
        same_dtype(*operands[1:])
        return operands[1]

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return np.where(operands[0], operands[1], operands[2])


@dataclass(frozen=True)
class Convert(Primitive):
    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].shape, self.dtype)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return operands[0].astype(self.dtype.numpy)


@dataclass(frozen=True)
class Broadcast(Primitive):
    """Operand axis i becomes result axis `axes[i]`; `axes` rises."""

    shape: Shape
    axes: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        source = operands[0].shape
        if any(e not in (1, self.shape[axis]) for e, axis in zip(source, self.axes, strict=True)):
            raise TraceError(f"Shape {source} does not broadcast to {self.shape}.")
        return TensorType(self.shape, operands[0].dtype)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        added = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        return np.broadcast_to(np.expand_dims(operands[0], added), [*map(size, self.shape)])


def static_runs(shape: Shape) -> list[range]:
    """The runs of static axes before, between and after the dynamic ones."""
    edges = [-1, *shape.dynamic_axes, len(shape)]
    return [range(edges[i] + 1, edges[i + 1]) for i in range(len(edges) - 1)]


def keeps_dynamic_axes(source: Shape, target: Shape) -> bool:
    """Whether a reshape only regroups the static axes around the dynamic ones."""

    def outline(shape: Shape) -> list[Extent]:
        volumes = [Shape(shape[axis] for axis in run).volume for run in static_runs(shape)]
        return [*volumes, *(shape[axis] for axis in shape.dynamic_axes)]

    return outline(source) == outline(target)


def reshape_error(source: Shape, target: Sequence[Extent]) -> TraceError:
    hint = " The sizes must agree at every dynamic extent. For pairs, first cut x[: n // 2 * 2]."
    return TraceError(f"Cannot reshape {source} to {list(target)}.{hint * (not source.is_static)}")


@dataclass(frozen=True)
class Reshape(Primitive):
    """The same elements in the same order, in another shape."""

    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        if operands[0].shape.size != self.shape.size:
            raise reshape_error(operands[0].shape, self.shape)
        return TensorType(self.shape, operands[0].dtype)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return operands[0].reshape([*map(size, self.shape)])


@dataclass(frozen=True)
class Transpose(Primitive):
    permutation: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        source = operands[0].shape
        if sorted(self.permutation) != list(range(len(source))):
            raise TraceError(f"{list(self.permutation)} does not permute the axes of {source}.")
        return TensorType((source[axis] for axis in self.permutation), operands[0].dtype)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return operands[0].transpose(self.permutation)


@dataclass(frozen=True)
class Slice(Primitive):
    starts: tuple[Extent, ...]
    limits: tuple[Extent, ...]
    steps: tuple[int, ...]

    @property
    def bounds(self) -> list[tuple[Extent, Extent, int]]:
        return list(zip(self.starts, self.limits, self.steps, strict=True))

    def infer(self, *operands: TensorType) -> TensorType:
        extents = [(limit - start + step - 1) // step for start, limit, step in self.bounds]
        return TensorType(extents, operands[0].dtype)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        key = tuple(slice(size(a), size(b), step) for a, b, step in self.bounds)
        for axis, (part, extent) in enumerate(zip(key, operands[0].shape, strict=True)):
            # NumPy would clamp these, but compiled code reads whatever lies there.
            if not 0 <= part.start <= part.stop <= extent:
                raise TraceError(
                    f"The slice {part.start}:{part.stop} is out of range for axis {axis} of "
                    f"{list(operands[0].shape)}. A dynamic slice is not clamped."
                )
        return operands[0][key]


@dataclass(frozen=True)
class Concatenate(Primitive):
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        same_dtype(*operands)
        _same("Ranks to concatenate", *(len(operand.shape) for operand in operands))
        if len({operand.shape.replace(self.axis, 0) for operand in operands}) > 1:
            shapes = " and ".join(str(operand.shape) for operand in operands)
            raise TraceError(f"Cannot concatenate {shapes} along axis {self.axis}.")
        total: Extent = sum((operand.shape[self.axis] for operand in operands), 0)
        return TensorType(operands[0].shape.replace(self.axis, total), operands[0].dtype)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Iota(Primitive):
    extent: Extent

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType([self.extent], DType.I32)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        return np.arange(size(self.extent), dtype=np.int32)


@dataclass(frozen=True)
class Dot(Primitive):
    """Result axes: the `batch` leading ones, then the left's free ones, then the right's."""

    batch: int
    left: tuple[int, ...]
    right: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        same_dtype(*operands)
        a, b = (operand.shape for operand in operands)
        contracted = [a[axis] for axis in self.left], [b[axis] for axis in self.right]
        if a[: self.batch] != b[: self.batch] or contracted[0] != contracted[1]:
            raise TraceError(f"Shapes {a} and {b} do not match for a matrix product.")
        kept = [e for axis, e in enumerate(a) if axis not in self.left]
        kept += [e for axis, e in enumerate(b) if axis >= self.batch and axis not in self.right]
        return TensorType(kept, operands[0].dtype)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        a, b = operands
        if not self.batch:
            return np.tensordot(a, b, (self.left, self.right))
        left = string.ascii_lowercase[: a.ndim]
        right = [*left[: self.batch], *string.ascii_uppercase[self.batch : b.ndim]]
        for i, j in zip(self.left, self.right, strict=True):
            right[j] = left[i]
        kept = [c for i, c in enumerate(left) if i not in self.left]
        kept += filter(str.isupper, right)
        formula = f"{left},{''.join(right)}->{''.join(kept)}"
        return np.asarray(np.einsum(formula, a, b, optimize=True))


@dataclass(frozen=True)
class Reduce(Primitive):
    name: Literal["add", "maximum", "minimum"]
    axes: tuple[int, ...]

    def identity(self, dtype: DType) -> Array:
        if self.name == "add":
            return np.zeros((), dtype.numpy)
        limits = None if dtype.is_float else np.iinfo(dtype.numpy)
        low, high = (limits.min, limits.max) if limits else (-np.inf, np.inf)
        return np.array(low if self.name == "maximum" else high, dtype.numpy)

    def infer(self, *operands: TensorType) -> TensorType:
        source = Elementwise(self.name).infer(*operands)
        return TensorType(
            (e for i, e in enumerate(source.shape) if i not in self.axes), source.dtype
        )

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        x = operands[0]
        ufunc = getattr(np, self.name)
        return np.asarray(ufunc.reduce(x, self.axes, initial=self.identity(DType.of(x.dtype))))


@dataclass(frozen=True)
class Gather(Primitive):
    """Indexes the operand's first `axes` axes. Indices are clamped into range.

    For several axes, the last axis of the indices holds the coordinates. For one there is no such
    axis, because IREE cannot lower that spelling on dynamic shapes.
    """

    axes: int

    def infer(self, *operands: TensorType) -> TensorType:
        source, indices = operands
        if indices.dtype != DType.I32:
            raise TraceError(f"Indices must be i32, not {indices.dtype.value}.")
        points = indices.shape if self.axes == 1 else indices.shape[:-1]
        return TensorType((*points, *Shape(source.shape[self.axes :]).static()), source.dtype)

    def evaluate(self, size: Resolver, *operands: Array) -> Array:
        source, indices = operands
        clamped = np.clip(indices, 0, np.array(source.shape[: self.axes]).squeeze() - 1)
        return np.asarray(source[clamped if self.axes == 1 else tuple(np.moveaxis(clamped, -1, 0))])
