"""Tensors in a module's host code, which IREE's VM runs between dispatches."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..export.emit import joined, quote
from ..export.shapes import Dim, DType, TensorType
from .kernels.values import INDEX, Index, Type, Value, as_value, op, statement


def value_type(type_: TensorType) -> Type:
    return Type(str(type_))


@dataclass(frozen=True)
class DeviceTensor:
    """A tensor on the device, and its extents on the host."""

    value: Value
    type: TensorType
    extents: tuple[Index, ...]

    @classmethod
    def measure(cls, value: Value, type_: TensorType) -> "DeviceTensor":
        """For a tensor whose extents only it knows, such as a function's argument."""
        extents = [
            op(f"tensor.dim {value}, {as_value(axis)} : {type_}", INDEX)
            if isinstance(extent, Dim)
            else extent
            for axis, extent in enumerate(type_.shape)
        ]
        return cls(value, type_, tuple(extents))

    @classmethod
    def take_over(cls, view: Value, type_: TensorType) -> "DeviceTensor":
        """Imports a caller's buffer as a tensor that may be written in place."""
        extents = [
            op(f"hal.buffer_view.dim<{view} : {view.type}>[{axis}] : index", INDEX)
            if isinstance(extent, Dim)
            else extent
            for axis, extent in enumerate(type_.shape)
        ]
        tensor = cls(view, type_, tuple(extents))
        return tensor._made_by(f"hal.tensor.import consume {view} : {view.type} -> {tensor.sized}")

    @property
    def sized(self) -> str:
        """The type as the `flow` dialect spells it, with its dynamic extents."""
        dynamic = [as_value(self.extents[axis]) for axis in self.type.shape.dynamic_axes]
        return f"{self.type}{{{joined(dynamic)}}}" if dynamic else str(self.type)

    def holding(self, value: Value) -> "DeviceTensor":
        """Another tensor of this shape."""
        return DeviceTensor(value, self.type, self.extents)

    def element(self, index: Index) -> Value:
        """Waits for the device and reads one element of a vector."""
        text = f"tensor.extract {self.value}[{as_value(index)}] : {self.type}"
        return op(text, Type(self.type.dtype.value))

    def wait(self) -> None:
        """Holds the host back until the device has made this tensor."""
        corner = f"{self.value}[{self._corner(0)}] : {self.type}"
        first = op(f"tensor.extract {corner}", Type(self.type.dtype.value))
        op(f"util.optimization_barrier {first} : {first.type}", first.type)

    def rows(self, start: Index, count: Index) -> "DeviceTensor":
        part = _unmade([count, *self.extents[1:]], self.type.dtype)
        lengths = joined([as_value(extent) for extent in part.extents])
        where = f"[{self._corner(start)} for {lengths}]"
        return part._made_by(
            f"flow.tensor.slice {self.value}{where} : {self.sized} -> {part.sized}"
        )

    def with_rows(self, start: Index, rows: "DeviceTensor") -> "DeviceTensor":
        """This tensor after `rows` are written over it, in place."""
        return self._made_by(
            f"flow.tensor.update {rows.value}, {self.value}[{self._corner(start)}] "
            f": {rows.sized} -> {self.value} as {self.sized}"
        )

    def reshape(self, extents: Sequence[Index]) -> "DeviceTensor":
        result = _unmade(extents, self.type.dtype)
        return result._made_by(f"flow.tensor.reshape {self.value} : {self.sized} -> {result.sized}")

    def trace(self, key: str) -> None:
        """Prints the tensor on the runner's stderr at once."""
        statement(f"flow.tensor.trace {quote(key)} = [{self.value} : {self.sized}]")

    def _corner(self, row: Index) -> str:
        return joined([as_value(at) for at in (row, *[0] * (len(self.extents) - 1))])

    def _made_by(self, text: str) -> "DeviceTensor":
        return self.holding(op(text, value_type(self.type)))


def _unmade(extents: Sequence[Index], dtype: DType) -> DeviceTensor:
    type_ = TensorType((e if isinstance(e, int) else Dim(e.name) for e in extents), dtype)
    return DeviceTensor(Value("", value_type(type_)), type_, tuple(extents))


def allocate(extents: Sequence[Index], dtype: DType = DType.F32) -> DeviceTensor:
    """Memory that is not cleared, so a CPU pays for a page only once it is written."""
    tensor = _unmade(extents, dtype)
    return tensor._made_by(f"flow.tensor.alloca : {tensor.sized}")


def from_scalar(value: Value) -> DeviceTensor:
    """A vector of one element."""
    tensor = _unmade([1], DType(value.type.element))
    return tensor._made_by(f"flow.tensor.splat {value} : {tensor.type}")
