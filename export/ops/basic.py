"""Elementwise operations, reductions and data movement."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from .. import primitives as p
from ..errors import TraceError
from ..shapes import Dim, DType, Extent, Shape
from ..tensor import (
    Operand,
    Tensor,
    align,
    apply,
    broadcast_shapes,
    check_traced,
    compare,
    constant,
    elementwise,
    in_f32,
)

Axes = int | Sequence[int] | None


def exp(x: Tensor) -> Tensor:
    return elementwise("exponential", x)


def log(x: Tensor) -> Tensor:
    return elementwise("log", x)


def sqrt(x: Tensor) -> Tensor:
    return elementwise("sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    return elementwise("rsqrt", x)


def tanh(x: Tensor) -> Tensor:
    return elementwise("tanh", x)


def sin(x: Tensor) -> Tensor:
    return elementwise("sine", x)


def cos(x: Tensor) -> Tensor:
    return elementwise("cosine", x)


def floor(x: Tensor) -> Tensor:
    return elementwise("floor", x)


def maximum(a: Operand, b: Operand) -> Tensor:
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return elementwise("minimum", a, b)


def equal(a: Operand, b: Operand) -> Tensor:
    return compare("EQ", a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    return compare("NE", a, b)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    check_traced(condition)
    choices = align(a, b)
    shape = broadcast_shapes(condition.shape, choices[0].shape)
    return apply(p.Select(), *(x.broadcast_to(shape) for x in (condition, *choices)))


def size(extent: Extent) -> Tensor:
    """An extent as an i32 scalar."""
    return apply(p.Size(extent)) if isinstance(extent, Dim) else constant(extent, DType.I32)


def arange(extent: Extent) -> Tensor:
    """0 to `extent` - 1, as i32."""
    return apply(p.Iota(extent))


def axis_indices(shape: Sequence[Extent], axis: int) -> Tensor:
    """Each element's index along `axis`."""
    return apply(p.Broadcast(Shape(shape), (axis,)), arange(shape[axis]))


def _axes(x: Tensor, axis: Axes) -> tuple[int, ...]:
    given = range(x.ndim) if axis is None else axis if isinstance(axis, Iterable) else [axis]
    return tuple(sorted({x.shape.axis(each) for each in given}))


def _reduce(
    name: Literal["add", "maximum", "minimum"], x: Tensor, axis: Axes, keepdims: bool
) -> Tensor:
    axes = _axes(x, axis)
    result = apply(p.Reduce(name, axes), x)
    kept = [1 if index in axes else extent for index, extent in enumerate(x.shape)]
    return result.reshape(*kept) if keepdims else result


def reduce_sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return in_f32(lambda x: _reduce("add", x, axis, keepdims))(x)


def reduce_max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("maximum", x, axis, keepdims)


def reduce_min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("minimum", x, axis, keepdims)


def reduce_mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    extents = [x.shape[each] for each in _axes(x, axis)]

    def definition(x: Tensor) -> Tensor:
        mean = reduce_sum(x, axis, keepdims=keepdims)
        for extent in extents:
            if isinstance(extent, Dim):
                mean = mean / extent
        return mean / math.prod(extent for extent in extents if isinstance(extent, int))

    return in_f32(definition)(x)


def _first_index_of(x: Tensor, extreme: Tensor, axis: int) -> Tensor:
    hits = equal(x, extreme)
    if x.dtype.is_float:
        hits |= not_equal(x, x)  # As in NumPy, a NaN wins.
    indices = axis_indices(x.shape, x.shape.axis(axis))
    return reduce_min(where(hits, indices, x.shape[axis]), axis)


def argmax(x: Tensor, axis: int = -1) -> Tensor:
    """The i32 index of the first largest element."""
    return _first_index_of(x, reduce_max(x, axis, keepdims=True), axis)


def argmin(x: Tensor, axis: int = -1) -> Tensor:
    """The i32 index of the first smallest element."""
    return _first_index_of(x, reduce_min(x, axis, keepdims=True), axis)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    check_traced(*tensors)
    if not tensors:
        raise TraceError("There is nothing to concatenate.")
    joining = p.Concatenate(tensors[0].shape.axis(axis))
    joining.infer(*(tensor.type for tensor in tensors))
    filled = [tensor for tensor in tensors if tensor.shape[axis] != 0] or [tensors[0]]
    return filled[0] if len(filled) == 1 else apply(joining, *filled)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""

    def widen(x: Tensor) -> Tensor:
        at = Shape((*x.shape, 1)).axis(axis)
        return x.reshape(*x.shape[:at], 1, *x.shape[at:])

    return concatenate([widen(tensor) for tensor in tensors], axis)


def pad(x: Tensor, before: Extent, after: Extent, axis: int = 0) -> Tensor:
    """Adds zeros at both ends of one axis."""
    if any(isinstance(count, int) and count < 0 for count in (before, after)):
        raise TraceError(f"Cannot pad {x.shape} by {before} and {after}; a slice shortens it.")
    zero = constant(0, x.dtype)
    first, last = (zero.broadcast_to(x.shape.replace(axis, count)) for count in (before, after))
    return concatenate([first, x, last], axis)


def _gather(x: Tensor, coordinates: Tensor, moving: Mapping[int, int]) -> Tensor:
    """`x` at `coordinates`, whose last axis names a point in the leading axes of `x`.

    `moving` maps an axis of `x` to the axis of the result whose index is added to its coordinate.
    Compilers fuse this sum, where a stack of coordinates would cost a kernel for each.
    """
    count = coordinates.shape.fixed(-1)
    for source, target in moving.items():
        unit = constant(np.arange(count) == source, DType.I32)
        coordinates += axis_indices(coordinates.shape, target) * unit
    return apply(p.Gather(count), x, coordinates)


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Gathers along one axis. Indices are clamped into range, so a negative one means 0."""
    check_traced(x, indices)
    axis = x.shape.axis(axis)
    # A gathered slice must be static, so every axis up to the last dynamic one is indexed.
    count = max((axis, *x.shape.dynamic_axes)) + 1
    if count == 1:
        return apply(p.Gather(1), x, indices)
    shape = Shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 : count], count))
    spread = apply(p.Broadcast(shape, tuple(range(axis, axis + indices.ndim))), indices)
    moving = {at: at if at < axis else at + indices.ndim - 1 for at in range(count) if at != axis}
    return _gather(x, spread * constant(np.arange(count) == axis, DType.I32), moving)


def _coordinates(source: Shape, target: Shape) -> Tensor:
    """Returns where each element of `target` lies in `source`, as i32[*target, len(source)]."""
    shape = Shape((*target, len(source)) if len(source) > 1 else target)
    offsets = axis_indices(shape, 0)
    for axis in range(1, len(target)):
        offsets = offsets * target[axis] + axis_indices(shape, axis)
    if len(source) == 1:
        return offsets

    def vector(extents: Sequence[Extent]) -> Tensor:
        units = np.eye(len(extents), dtype=np.int32)
        first, *rest = (size(extent) * unit for extent, unit in zip(extents, units, strict=True))
        return sum(rest, first)

    strides = vector([Shape(source[axis + 1 :]).size for axis in range(len(source))])
    return elementwise("remainder", elementwise("divide", offsets, strides), vector(source))


def reshape_by_gather(x: Tensor, shape: Shape) -> Tensor:
    """A reshape of a dynamic tensor, without the `dynamic_reshape` that IREE does not lower."""
    source, target = x.shape, shape
    while isinstance(source[-1], int) and source[-1] == target[-1]:
        source, target = Shape(source[:-1]), Shape(target[:-1])
    if len(source) == 1 or not p.keeps_dynamic_axes(source, target):
        return apply(p.Gather(len(source)), x, _coordinates(source, target))
    # The static axes alone are an ordinary reshape, which a table of coordinates describes.
    extents = Shape(1 if isinstance(extent, Dim) else extent for extent in source)
    strides = [Shape(extents[axis + 1 :]).volume for axis in range(len(extents))]
    static = [axis for axis in range(len(target)) if axis not in target.dynamic_axes]
    offsets = arange(extents.volume).reshape(*(target[axis] for axis in static), 1)
    table = elementwise("divide", offsets, np.array(strides))
    table = elementwise("remainder", table, np.array(extents))
    spread = p.Broadcast(Shape((*target, len(source))), (*static, len(target)))
    moving = dict(zip(source.dynamic_axes, target.dynamic_axes, strict=True))
    return _gather(x, apply(spread, table), moving)
