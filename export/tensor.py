"""Symbolic tensors. They hold a type and the operation that makes them, and no data."""

from __future__ import annotations

import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import primitives as p
from .errors import TraceError
from .primitives import Parameter, Primitive
from .shapes import Array, Dim, DType, Extent, Shape, TensorType, divide_exactly


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One application of a primitive."""

    primitive: Primitive
    operands: tuple[Tensor, ...]
    types: tuple[TensorType, ...]

    @property
    def results(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(self, index) for index in range(len(self.types)))


Index = int | slice | EllipsisType | None


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A value in a traced graph. Its operators follow NumPy's, but types never promote."""

    node: Node
    index: int = 0

    # Makes `array * tensor` ours to compute, not NumPy's.
    __array_ufunc__ = None

    @property
    def key(self) -> tuple[Node, int]:
        return self.node, self.index

    @property
    def type(self) -> TensorType:
        return self.node.types[self.index]

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def parameter(self) -> Parameter | None:
        """The weight that this tensor is, if it is one."""
        primitive = self.node.primitive
        return primitive if isinstance(primitive, Parameter) else None

    def astype(self, dtype: DType | DTypeLike) -> Tensor:
        target = DType.of(dtype)
        return self if target == self.dtype else apply(p.Convert(target), self)

    def reshape(self, *given: Extent | Sequence[Extent]) -> Tensor:
        """One extent may be -1, which is inferred."""
        extents = [e for each in given for e in (each if isinstance(each, Iterable) else [each])]
        shape = Shape(_infer_extent(self.shape, extents) if e == -1 else e for e in extents)
        return self if shape == self.shape else apply(p.Reshape(shape), self)

    def transpose(self, *given: int | Sequence[int]) -> Tensor:
        axes = [a for each in given for a in (each if isinstance(each, Iterable) else [each])]
        order = tuple(map(self.shape.axis, axes or reversed(range(self.ndim))))
        return self if order == tuple(range(self.ndim)) else apply(p.Transpose(order), self)

    def broadcast_to(self, shape: Iterable[Extent]) -> Tensor:
        target = Shape(shape)
        if self.ndim > len(target):
            raise TraceError(f"Shape {self.shape} does not broadcast to {target}.")
        axes = tuple(range(len(target) - self.ndim, len(target)))
        return self if target == self.shape else apply(p.Broadcast(target, axes), self)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        """Slices as NumPy does. Bounds on a dynamic axis are not clamped: they must be in range."""
        indices = _spell_out(key if isinstance(key, tuple) else (key,), self.shape)
        extents = iter(self.shape)
        bounds = [_bounds(index, next(extents)) for index in indices if index is not None]
        whole = bounds == [(0, extent, 1) for extent in self.shape]
        part = self if whole else apply(p.Slice(*zip(*bounds, strict=True)), self)
        extents = iter(part.shape)
        sized = [(index, 1 if index is None else next(extents)) for index in indices]
        return part.reshape(*(extent for index, extent in sized if not isinstance(index, int)))

    def __iter__(self) -> Iterator[Tensor]:
        # Python would otherwise index a dynamic axis for ever.
        return (self[row] for row in range(self.shape.fixed(self.shape.axis(0))))

    if not TYPE_CHECKING:  # A type checker would take a Tensor for an array.

        def __array__(self, *_: object, **__: object) -> NoReturn:
            raise TraceError("A traced tensor has no values for NumPy; use the functions of ops.")

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("multiply", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise("multiply", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return _true_divide(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return _true_divide(other, self)

    def __neg__(self) -> Tensor:
        return elementwise("negate", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __and__(self, other: Operand) -> Tensor:
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise("or", self, other)

    def __invert__(self) -> Tensor:
        return elementwise("not", self)

    def __lt__(self, other: Operand) -> Tensor:
        return compare("LT", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return compare("LE", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return compare("GT", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return compare("GE", self, other)

    def __matmul__(self, other: Tensor) -> Tensor:
        return matmul(self, other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return matmul(other, self)

    def __eq__(self, other: object) -> bool:
        # `x == 0` must not trace as a plain False.
        if isinstance(other, Tensor | Dim | int | float | np.ndarray | np.generic):
            raise TraceError("Compare tensors with ops.equal or ops.not_equal, not == or !=.")
        return NotImplemented

    def __bool__(self) -> NoReturn:
        raise TraceError("A traced tensor has no value to branch on; use ops.where.")

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype.value})"


Operand = Tensor | float | Dim | Array


def check_traced(*operands: object) -> None:
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TraceError(
                f"A traced Tensor is needed, not {type(operand).__name__}. "
                "Make one with weight(name, values) or ops.constant(values)."
            )


def apply_many(primitive: Primitive, *operands: Tensor) -> tuple[Tensor, ...]:
    check_traced(*operands)
    types = primitive.infer(*(operand.type for operand in operands))
    types = [types] if isinstance(types, TensorType) else types
    return Node(primitive, operands, tuple(types)).results


def apply(primitive: Primitive, *operands: Tensor) -> Tensor:
    (result,) = apply_many(primitive, *operands)
    return result


def constant(value: ArrayLike, dtype: DType | DTypeLike = DType.F32) -> Tensor:
    """A small value that is written into the graph."""
    given, dtype = np.asarray(value), DType.of(dtype)
    if not np.can_cast(given.dtype, np.float64):  # NumPy would make NaN of None.
        raise TraceError(f"{value!r} is not a real number, or an array of them.")
    converted = given.astype(dtype.numpy)
    if not dtype.is_float and not np.array_equal(given, converted):
        raise TraceError(f"{given} is not a value of type {dtype.value}; use astype.")
    return apply(p.Constant(converted))


def weight(name: str, values: Array) -> Tensor:
    """A named weight that is already in memory. It is stored once, however often it is used."""
    values = np.asarray(values, order="C")
    digest = hashlib.sha256(values.reshape(-1).view(np.uint8).data).hexdigest()
    return apply(Parameter(name, values.shape, lambda: values, DType.of(values.dtype), digest))


def derive(
    source: Tensor,
    suffix: str,
    change: Callable[[Array], Array],
    shape: Sequence[int] | None = None,
) -> Tensor:
    """A weight that is computed from another at build time, so that it costs the board nothing."""
    base = source.parameter
    if base is None:
        raise TraceError("Only a weight can be changed at build time.")
    name, shape = f"{base.name}:{suffix}", base.shape if shape is None else tuple(shape)
    return apply(Parameter(name, shape, lambda: change(base.read()), base.dtype, base.digest))


def align(*operands: Operand) -> list[Tensor]:
    """The operands as tensors of one shape. Plain values take the first tensor's element type."""
    dtype = next((x.dtype for x in operands if isinstance(x, Tensor)), DType.F32)
    tensors = [_as_tensor(operand, dtype) for operand in operands]
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return [tensor.broadcast_to(shape) for tensor in tensors]


def broadcast_shapes(*shapes: Sequence[Extent]) -> Shape:
    extents: list[Extent] = []
    for axis in range(-max(map(len, shapes)), 0):
        wide = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(wide) > 1:
            raise TraceError(f"Shapes {' and '.join(map(str, shapes))} do not broadcast.")
        extents.append(wide.pop() if wide else 1)
    return Shape(extents)


def elementwise(name: str, *operands: Operand) -> Tensor:
    return apply(p.Elementwise(name), *align(*operands))


def compare(direction: str, a: Operand, b: Operand) -> Tensor:
    return apply(p.Compare(direction), *align(a, b))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matrix product."""
    check_traced(a, b)
    if not a.ndim or not b.ndim:
        raise TraceError("A matrix product takes no scalars.")
    if b.ndim <= 2 or a.ndim == 1:
        dot = p.Dot(0, (a.ndim - 1,), (max(b.ndim - 2, 0),))
    else:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x.broadcast_to((*batch, *x.shape[-2:])) for x in (a, b))
        dot = p.Dot(len(batch), (a.ndim - 1,), (b.ndim - 2,))
    return in_f32(partial(apply, dot))(a, b)


def in_f32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, computing in f32 where its first operand is f16 or bf16, and rounding once.

    In bf16 a sum of ones stops at 256, and in f16 the square of 256 is infinite.
    """

    def widened(*operands: Tensor) -> Tensor:
        narrow = operands[0].dtype
        if not narrow.is_float or narrow == DType.F32:
            return function(*operands)
        p.same_dtype(*(x.type for x in operands if x.dtype.is_float))
        wide = (x.astype(DType.F32) if x.dtype == narrow else x for x in operands)
        result = function(*wide)
        return result.astype(narrow) if result.dtype.is_float else result

    return widened


def _as_tensor(operand: Operand, dtype: DType) -> Tensor:
    if isinstance(operand, Dim):
        return apply(p.Size(operand)).astype(dtype)
    return operand if isinstance(operand, Tensor) else constant(operand, dtype)


def _true_divide(a: Operand, b: Operand) -> Tensor:
    result = elementwise("divide", a, b)
    if not result.dtype.is_float:
        raise TraceError(f"/ does not take {result.dtype.value}; use astype.")
    return result


def _infer_extent(source: Shape, target: Sequence[Extent]) -> Extent:
    have, given = Counter(source), Counter(e for e in target if e != -1)
    sizes = (Shape(rest.elements()).size for rest in (have - given, given - have))
    extent = divide_exactly(*sizes) if target.count(-1) == 1 and 0 not in given else None
    if extent is None:
        raise p.reshape_error(source, target)
    return extent


def _spell_out(key: tuple[Index, ...], shape: Shape) -> list[int | slice | None]:
    """`key` with an index for every axis."""
    key = tuple(int(index) if isinstance(index, np.integer) else index for index in key)
    if not all(isinstance(index, Index) and not isinstance(index, bool) for index in key):
        raise TraceError("A tensor is indexed by ints, slices, None and ...; else use ops.take.")
    spare = len(shape) - sum(isinstance(index, int | slice) for index in key)
    if spare < 0 or key.count(...) > 1:
        raise TraceError(f"Too many indices for shape {shape}.")
    indices: list[int | slice | None] = []
    for index in key if ... in key else (*key, ...):
        indices += [slice(None)] * spare if isinstance(index, EllipsisType) else [index]
    return indices


def _bounds(index: int | slice, extent: Extent) -> tuple[Extent, Extent, int]:
    def from_front(at: Extent) -> Extent:
        if isinstance(at, Dim):
            from_end = at.offset <= 0 and all(count < 0 for _, count in at.terms)
        elif isinstance(at, int | np.integer):
            at = int(at)
            from_end = at < 0
        else:
            raise TraceError(f"A slice's bound is an int or a Dim, not {at!r}; else use ops.take.")
        at = extent + at if from_end else at
        return min(max(at, 0), extent) if isinstance(at, int) and isinstance(extent, int) else at

    if isinstance(index, int):
        if isinstance(extent, int) and not -extent <= index < extent:
            raise TraceError(f"Index {index} is out of range for an axis of {extent}.")
        return from_front(index), from_front(index) + 1, 1
    step = 1 if index.step is None else operator.index(index.step)
    if step < 1:
        raise TraceError("A slice's step must be positive; reverse an axis with ops.take.")
    start = from_front(0 if index.start is None else index.start)
    limit = from_front(extent if index.stop is None else index.stop)
    length = limit - start
    return start, start if isinstance(length, int) and length < 0 else limit, step
