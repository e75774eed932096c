"""Writing a graph's operations as StableHLO."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from . import primitives as p
from .errors import TraceError
from .graph import Composite, Graph, Scan, trace
from .ops.basic import reshape_by_gather
from .shapes import Array, Dim, DType, Extent, Product, Quotient, Shape, TensorType, unbound_dim
from .tensor import Tensor, apply

_SCALAR = TensorType((), DType.I32)
_MOST_DECIMALS = 64


@dataclass(frozen=True)
class Named:
    """An SSA value. It formats as its name."""

    name: str
    type: TensorType

    def __str__(self) -> str:
        return self.name


def quote(text: str) -> str:
    """`text` as an MLIR string literal."""
    plain = range(0x20, 0x7F)
    escaped = (chr(b) if b in plain and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'


def check_entry_name(name: str) -> None:
    if not (name.isascii() and name.isidentifier()) or name.startswith("_"):
        raise TraceError(
            f"{name!r} cannot name an entry. Use letters, digits and _, a letter first."
        )


def joined(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def types_of(values: Sequence[Named]) -> str:
    return joined([value.type for value in values])


def literal(value: Array) -> str:
    """What stands inside `dense<...>`."""
    if value.size > _MOST_DECIMALS and value.dtype != np.bool_:
        return f'"0x{value.tobytes().hex()}"'
    if value.ndim:
        return f"[{joined([literal(np.asarray(row)) for row in value])}]" if value.size else ""
    if value.dtype == np.bool_:
        return "true" if value else "false"
    if value.dtype.kind == "i":
        return str(value)
    if np.isfinite(value):
        return np.format_float_scientific(np.float32(value), unique=True, trim="0")
    return f"0x{int(value.view(f'u{value.itemsize}')):X}"


def _i64_array(items: Sequence[int]) -> str:
    return f"array<i64: {joined(items)}>" if items else "array<i64>"


def _dot_in_a_batch(op: p.Dot, a: Tensor, b: Tensor) -> Tensor:
    """Without a batch axis, IREE flattens the operands with a `dynamic_reshape`, and fails."""
    left, right = (tuple(axis + 1 for axis in axes) for axes in (op.left, op.right))
    return apply(p.Dot(1, left, right), a[None], b[None])[0]


class Emitter(ABC):
    """Writes one straight run of operations. Equal operations are written once."""

    def __init__(self) -> None:
        self._written: dict[str, Named] = {}
        self._axes: dict[Dim, tuple[Named, int]] = {}

    @abstractmethod
    def write(self, text: str, type_: TensorType) -> Named:
        """Appends an operation with one result."""

    @abstractmethod
    def weight(self, parameter: p.Parameter) -> Named: ...

    @abstractmethod
    def scan(self, op: Scan, operands: Sequence[Named], stacked: TensorType) -> list[Named]:
        """Appends a loop, and returns the stacked rows and the last state."""

    @contextmanager
    def region(self) -> Iterator[None]:
        """What is written within this is not shared with what follows, which could not see it."""
        outer, self._written = self._written, dict(self._written)
        yield
        self._written = outer

    def composite(self, op: Composite, operands: Sequence[Named]) -> list[Named]:
        return self.graph(op.body, operands)

    def graph(self, graph: Graph, arguments: Sequence[Named]) -> list[Named]:
        values = {x.node: [value] for x, value in zip(graph.inputs, arguments, strict=True)}
        for argument in arguments:
            for axis, extent in enumerate(argument.type.shape):
                if isinstance(extent, Dim):
                    self._axes.setdefault(extent, (argument, axis))
        for node in graph.nodes:
            operands = [values[x.node][x.index] for x in node.operands]
            values[node] = self.results(node.primitive, operands, node.types)
        return [values[x.node][x.index] for x in graph.outputs]

    def results(
        self, op: p.Primitive, operands: Sequence[Named], types: Sequence[TensorType]
    ) -> list[Named]:
        if isinstance(op, Composite):
            return self.composite(op, operands)
        if isinstance(op, Scan):
            return self.scan(op, operands, types[0])
        return [self._result(op, operands, types[0])]

    def shared(self, text: str, type_: TensorType) -> Named:
        if text not in self._written:
            self._written[text] = self.write(text, type_)
        return Named(self._written[text].name, type_)

    def op(
        self, name: str, operands: Sequence[Named], type_: TensorType, attributes: str = ""
    ) -> Named:
        """A StableHLO operation in its usual form: operands, attributes, a function type."""
        arguments = joined(operands) + attributes
        return self.shared(
            f"stablehlo.{name} {arguments} : ({types_of(operands)}) -> {type_}", type_
        )

    def constant(self, value: Array) -> Named:
        type_ = TensorType(value.shape, DType.of(value.dtype))
        return self.shared(f"stablehlo.constant dense<{literal(value)}> : {type_}", type_)

    def size(self, extent: Extent) -> Named:
        """An extent as a tensor<i32>."""
        if not isinstance(extent, Dim):
            return self.constant(np.array(extent, np.int32))
        if extent in self._axes:
            value, axis = self._axes[extent]
            return self.op("get_dimension_size", [value], _SCALAR, f", dim = {axis}")
        parts = [self.size(extent.offset)] if extent.offset else []
        for atom, count in extent.terms:
            if isinstance(atom, Quotient):
                fraction = [self.size(atom.dividend), self.size(atom.divisor)]
                part = self.op("divide", fraction, _SCALAR)
            elif isinstance(atom, Product):
                factors = map(self.size, atom.factors)
                part = reduce(lambda a, b: self.op("multiply", [a, b], _SCALAR), factors)
            elif Dim(atom) in self._axes:
                part = self.size(Dim(atom))
            else:
                raise unbound_dim(atom)
            parts.append(
                part if count == 1 else self.op("multiply", [part, self.size(count)], _SCALAR)
            )
        return reduce(lambda a, b: self.op("add", [a, b], _SCALAR), parts)

    def sizes(self, extents: Sequence[Extent]) -> Named:
        """Extents as a tensor<Nxi32>."""
        if not any(isinstance(extent, Dim) for extent in extents):
            return self.constant(np.array(extents, np.int32))
        parts = [
            self.op("reshape", [self.size(extent)], TensorType([1], DType.I32))
            if isinstance(extent, Dim)
            else self.sizes([extent])
            for extent in extents
        ]
        whole = TensorType([len(parts)], DType.I32)
        return parts[0] if len(parts) == 1 else self.op("concatenate", parts, whole, ", dim = 0")

    def dynamic_reshape(self, x: Named, type_: TensorType) -> Named:
        source, target = x.type.shape, type_.shape
        kept = [axis for axis, extent in enumerate(target) if extent != 1]
        units = [axis for axis, extent in enumerate(source) if extent == 1]
        if [target[axis] for axis in kept] != [extent for extent in source if extent != 1]:
            return self.graph(trace(partial(reshape_by_gather, shape=target), x.type), [x])[0]
        # Only unit axes come and go: a reduction drops them and a broadcast adds them.
        if units:
            drop = p.Reduce("add", tuple(units))
            squeezed = TensorType([target[axis] for axis in kept], type_.dtype)
            x = self._reduce(drop, x, squeezed)
        return x if x.type == type_ else self._broadcast(x, kept, type_)

    def dynamic_slice(self, op: p.Slice, x: Named, type_: TensorType) -> Named:
        bounds = [self.sizes(each) for each in (op.starts, op.limits, op.steps)]
        return self.op("real_dynamic_slice", [x, *bounds], type_)

    def dynamic_concatenate(
        self, op: p.Concatenate, parts: Sequence[Named], type_: TensorType
    ) -> Named:
        """IREE 3.14 gives each part a branch, and for Vulkan confuses two that look alike."""
        total = type_.shape[op.axis]
        if isinstance(total, Dim):
            return self._concatenate_in_pairs(op, parts)
        zero, none = self.constant(np.zeros((), type_.dtype.numpy)), Shape([0] * len(type_.shape))
        padded, start = [], 0
        for part in parts:
            end = start + part.type.shape.fixed(op.axis)
            low, high = none.replace(op.axis, start), none.replace(op.axis, total - end)
            edges = f", low = {low}, high = {high}, interior = {none}"
            padded.append(self.op("pad", [part, zero], type_, edges))
            start = end
        merge = "or" if type_.dtype == DType.BOOL else "add"
        return reduce(lambda a, b: self.op(merge, [a, b], type_), padded)

    def _concatenate_in_pairs(self, op: p.Concatenate, parts: Sequence[Named]) -> Named:
        def join(a: Named, b: Named) -> Named:
            return self.op("concatenate", [a, b], op.infer(a.type, b.type), f", dim = {op.axis}")

        return reduce(join, parts)

    def _result(self, op: p.Primitive, operands: Sequence[Named], type_: TensorType) -> Named:
        static = all(t.shape.is_static for t in (type_, *(x.type for x in operands)))
        match op:
            case p.Parameter():
                return self.weight(op)
            case p.Constant(value):
                return self.constant(value)
            case p.Size(extent):
                return self.size(extent)
            case p.Elementwise(name):
                return self.op(name, operands, type_)
            case p.Compare(direction):
                return self.op(f"compare {direction},", operands, type_)
            case p.Select():
                return self.op("select", operands, type_)
            case p.Convert():
                return self.op("convert", operands, type_)
            case p.Broadcast(_, axes):
                return self._broadcast(operands[0], axes, type_)
            case p.Reshape() if static:
                return self.op("reshape", operands, type_)
            case p.Reshape():
                return self.dynamic_reshape(operands[0], type_)
            case p.Transpose(permutation):
                return self.op("transpose", operands, type_, f", dims = {list(permutation)}")
            case p.Slice() if static and not any(isinstance(at, Dim) for at in op.starts):
                ranges = joined([f"{start}:{limit}:{step}" for start, limit, step in op.bounds])
                return self.op("slice", operands, type_, f" [{ranges}]")
            case p.Slice():
                return self.dynamic_slice(op, operands[0], type_)
            case p.Concatenate(axis) if static:
                return self.op("concatenate", operands, type_, f", dim = {axis}")
            case p.Concatenate(axis) if axis not in type_.shape.dynamic_axes and any(
                axis in x.type.shape.dynamic_axes for x in operands
            ):
                # Dynamic parts of a static whole, as in padding to a fixed length.
                return self._concatenate_in_pairs(op, operands)
            case p.Concatenate():
                return self.dynamic_concatenate(op, operands, type_)
            case p.Iota() if static:
                return self.shared(f"stablehlo.iota dim = 0 : {type_}", type_)
            case p.Iota(extent):
                return self.op("dynamic_iota", [self.sizes([extent])], type_, ", dim = 0")
            case p.Dot(0, left, _) if not static and any(
                len(x.type.shape) > len(left) + 1 for x in operands
            ):
                batched = trace(partial(_dot_in_a_batch, op), *(x.type for x in operands))
                return self.graph(batched, operands)[0]
            case p.Dot(batch, left, right):
                leading = list(range(batch))
                axes_ = f", batching_dims = {leading} x {leading}" if batch else ""
                axes_ += f", contracting_dims = {list(left)} x {list(right)}"
                return self.op("dot_general", operands, type_, axes_)
            case p.Reduce():
                return self._reduce(op, operands[0], type_)
            case p.Gather(count):
                return self._gather(operands[0], operands[1], count, type_)
        raise TraceError(f"{type(op).__name__} has no StableHLO form.")

    def _broadcast(self, x: Named, axes: Sequence[int], type_: TensorType) -> Named:
        dims = f", dims = {list(axes)}"
        if type_.shape.is_static:
            return self.op("broadcast_in_dim", [x], type_, dims)
        grows = [
            extent != type_.shape[axis] for extent, axis in zip(x.type.shape, axes, strict=True)
        ]
        expanding = [axis for axis, grown in enumerate(grows) if grown]
        others = [axis for axis, grown in enumerate(grows) if not grown]
        hints = (
            f" {{known_expanding_dimensions = {_i64_array(expanding)},"
            f" known_nonexpanding_dimensions = {_i64_array(others)}}}"
        )
        return self.op(
            "dynamic_broadcast_in_dim", [x, self.sizes(type_.shape)], type_, dims + hints
        )

    def _reduce(self, op: p.Reduce, x: Named, type_: TensorType) -> Named:
        if len(op.axes) > 1 and not x.type.shape.is_static:
            # IREE cannot reduce several axes of a dynamic tensor at once for Vulkan.
            last = p.Reduce(op.name, op.axes[-1:])
            kept = (e for axis, e in enumerate(x.type.shape) if axis not in last.axes)
            rest = TensorType(kept, type_.dtype)
            return self._reduce(p.Reduce(op.name, op.axes[:-1]), self._reduce(last, x, rest), type_)
        start = self.constant(op.identity(type_.dtype))
        name = "or" if type_.dtype == DType.BOOL else op.name  # Only a reshape reduces booleans.
        return self.shared(
            f"stablehlo.reduce({x} init: {start}) applies stablehlo.{name} "
            f"across dimensions = {list(op.axes)} : ({x.type}, {start.type}) -> {type_}",
            type_,
        )

    def _gather(self, x: Named, indices: Named, axes: int, type_: TensorType) -> Named:
        batch = len(indices.type.shape) - (axes > 1)
        indexed = list(range(axes))
        slice_sizes = [1] * len(indexed) + [*Shape(type_.shape[batch:]).static()]
        numbers = (
            f"offset_dims = {list(range(batch, len(type_.shape)))}, "
            f"collapsed_slice_dims = {indexed}, start_index_map = {indexed}, "
            f"index_vector_dim = {batch}"
        )
        return self.shared(
            f'"stablehlo.gather"({x}, {indices}) <{{dimension_numbers = '
            f"#stablehlo.gather<{numbers}>, slice_sizes = {_i64_array(slice_sizes)}}}> "
            f": ({x.type}, {indices.type}) -> {type_}",
            type_,
        )
