"""Element types, dynamic dimensions and shapes."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, SupportsIndex

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from .errors import TraceError

Array = NDArray[Any]


class DType(Enum):
    """An element type, valued by its MLIR name. There is no i64: our targets lack it."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    I32 = "i32"
    I8 = "i8"
    BOOL = "i1"

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY_TYPES[self]

    @property
    def is_float(self) -> bool:
        return self in (DType.F32, DType.F16, DType.BF16)

    @classmethod
    def of(cls, dtype: DType | DTypeLike) -> DType:
        """The type that NumPy calls `dtype`."""
        if isinstance(dtype, DType):
            return dtype
        try:
            given: object = np.dtype(dtype)
        except TypeError:
            given = repr(dtype)
        for candidate in cls:
            if isinstance(given, np.dtype) and candidate.numpy == given:
                return candidate
        names = ", ".join(str(candidate.numpy) for candidate in cls)
        raise TraceError(f"{given} is not a supported element type; use one of {names}.")


_NUMPY_TYPES: dict[DType, np.dtype[Any]] = {
    DType.F32: np.dtype(np.float32),
    DType.F16: np.dtype(np.float16),
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.I32: np.dtype(np.int32),
    DType.I8: np.dtype(np.int8),
    DType.BOOL: np.dtype(np.bool_),
}


@dataclass(frozen=True)
class Quotient:
    """A dynamic extent divided by a constant, rounded down."""

    dividend: Dim
    divisor: int

    def __str__(self) -> str:
        return f"({self.dividend})//{self.divisor}"


@dataclass(frozen=True)
class Product:
    """Several dynamic extents multiplied together. Each is a name or a quotient."""

    factors: tuple[Dim, ...]

    def __str__(self) -> str:
        return "*".join(map(str, self.factors))


Atom = str | Quotient | Product


@dataclass(frozen=True, init=False, repr=False)
class Dim:
    """An extent that is known only at run time. Dims of one name are the same extent.

    Sums, products and quotients of Dims are Dims, so that shapes which must agree can be checked.
    """

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    def __init__(self, name: str) -> None:
        self._set({name: 1}, 0)

    def _set(self, terms: Mapping[Atom, int], offset: int) -> None:
        kept = sorted((term for term in terms.items() if term[1]), key=str)
        object.__setattr__(self, "terms", tuple(kept))
        object.__setattr__(self, "offset", offset)

    @staticmethod
    def sum_of(terms: Mapping[Atom, int], offset: int = 0) -> Extent:
        dim = object.__new__(Dim)
        dim._set(terms, offset)
        return dim if dim.terms else offset

    def __add__(self, other: Extent) -> Extent:
        if not isinstance(other, Dim | SupportsIndex):
            return NotImplemented
        terms = Counter(dict(self.terms))
        if not isinstance(other, Dim):
            return Dim.sum_of(terms, self.offset + operator.index(other))
        terms.update(dict(other.terms))
        return Dim.sum_of(terms, self.offset + other.offset)

    __radd__ = __add__

    def __mul__(self, factor: Extent) -> Extent:
        if isinstance(factor, Dim):
            pairs = itertools.product(_monomials(self), _monomials(factor))
            return sum(_monomial(a + b, m * n) for (a, m), (b, n) in pairs)
        if not isinstance(factor, SupportsIndex):
            return NotImplemented
        factor = operator.index(factor)
        terms = {atom: count * factor for atom, count in self.terms}
        return Dim.sum_of(terms, self.offset * factor)

    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: int) -> Extent:
        return -self + other

    def __floordiv__(self, divisor: int) -> Extent:
        if isinstance(divisor, Dim) or (divisor := operator.index(divisor)) < 1:
            raise TraceError(f"A dynamic extent cannot be divided by {divisor}.")
        if any(count % divisor for _, count in self.terms):
            # Compiled division does not round a negative number down, so keep the dividend from 0.
            whole = min(self.offset // divisor, 0)
            dividend = self + -whole * divisor
            assert isinstance(dividend, Dim)
            return Dim.sum_of({Quotient(dividend, divisor): 1}, whole)
        terms = {atom: count // divisor for atom, count in self.terms}
        return Dim.sum_of(terms, self.offset // divisor)

    def _has_no_value(self, other: object = 0) -> Any:
        if not isinstance(other, Dim | int | float):
            return NotImplemented  # A tensor can compare itself with an extent.
        raise TraceError(
            f"The extent {self} is known only at run time; ops.size makes a tensor of it."
        )

    if not TYPE_CHECKING:  # To a type checker these stay mistakes.
        __int__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = __pow__ = _has_no_value

    def __repr__(self) -> str:
        parts = [str(atom) if count == 1 else f"{count}*{atom}" for atom, count in self.terms]
        return "+".join([*parts, str(self.offset)] if self.offset else parts).replace("+-", "-")


Extent = int | Dim


def _monomials(dim: Dim) -> list[tuple[Counter[Dim], int]]:
    """Returns the factors and the coefficient of each term, the constant one included."""

    def factors(atom: Atom) -> Counter[Dim]:
        if isinstance(atom, Product):
            return Counter(atom.factors)
        alone = Dim.sum_of({atom: 1})
        assert isinstance(alone, Dim)
        return Counter([alone])

    terms = [(factors(atom), count) for atom, count in dim.terms]
    return [*terms, (Counter(), dim.offset)] if dim.offset else terms


def _monomial(factors: Counter[Dim], count: int) -> Extent:
    ordered = sorted(factors.elements(), key=str)
    if len(ordered) > 1:
        return Dim.sum_of({Product(tuple(ordered)): count})
    return ordered[0] * count if ordered else count


def divide_exactly(dividend: Extent, divisor: Extent) -> Extent | None:
    """Returns the quotient, or None unless it is whole for any value of the dynamic extents."""
    terms: list[list[tuple[Counter[Dim], int]]] = [
        _monomials(e) if isinstance(e, Dim) else [(Counter(), e)] for e in (dividend, divisor)
    ]
    if len(terms[1]) > 1 or not divisor:
        return None
    [(common, scale)] = terms[1]
    if any(count % scale or not factors >= common for factors, count in terms[0]):
        return None
    return sum(_monomial(factors - common, count // scale) for factors, count in terms[0])


def resolve(extent: Extent, known: Mapping[Dim, int]) -> int:
    """The value of `extent`, given the extents of a function's inputs."""
    if not isinstance(extent, Dim):
        return extent
    if extent in known:
        return known[extent]
    total = extent.offset
    for atom, count in extent.terms:
        if isinstance(atom, Quotient):
            total += count * (resolve(atom.dividend, known) // atom.divisor)
        elif isinstance(atom, Product):
            total += count * math.prod(resolve(factor, known) for factor in atom.factors)
        elif Dim(atom) in known:
            total += count * known[Dim(atom)]
        else:
            raise unbound_dim(atom)
    return total


def named_dims(extent: Extent) -> list[Dim]:
    """Returns the plain Dims that `extent` is computed from."""
    found: list[Dim] = []
    for atom, _ in extent.terms if isinstance(extent, Dim) else ():
        if isinstance(atom, str):
            found.append(Dim(atom))
        else:
            parts = atom.factors if isinstance(atom, Product) else (atom.dividend,)
            found += (dim for part in parts for dim in named_dims(part))
    return found


def unbound_dim(name: str) -> TraceError:
    return TraceError(f"No input has an axis of extent Dim({name!r}), so its value is unknown.")


class Shape(tuple[Extent, ...]):
    """A tuple of extents, each a count or a `Dim`."""

    def __new__(cls, extents: Iterable[Extent] = ()) -> Shape:
        given = list(extents)
        try:
            checked = [e if isinstance(e, Dim) else operator.index(e) for e in given]
        except TypeError:
            raise TraceError(f"{given} is no shape. An extent is an int or a Dim(name).") from None
        if any(isinstance(extent, int) and extent < 0 for extent in checked):
            raise TraceError(f"{checked} has a negative extent. Write a dynamic one as Dim(name).")
        return super().__new__(cls, checked)

    @property
    def dynamic_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, extent in enumerate(self) if isinstance(extent, Dim))

    @property
    def is_static(self) -> bool:
        return not self.dynamic_axes

    @property
    def volume(self) -> int:
        return math.prod(self.static())

    @property
    def size(self) -> Extent:
        """The number of elements, which unlike `volume` may be dynamic."""
        size: Extent = 1
        for extent in self:
            size = size * extent
        return size

    def static(self) -> tuple[int, ...]:
        """The extents as plain counts."""
        if not self.is_static:
            raise TraceError(f"{self} is dynamic, so its size is known only at run time.")
        return tuple(extent for extent in self if isinstance(extent, int))

    def fixed(self, axis: int) -> int:
        """The extent of an axis that has to be static."""
        extent = self[axis]
        if isinstance(extent, Dim):
            raise TraceError(f"Axis {axis} of {self} must be static here.")
        return extent

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        if not -len(self) <= axis < len(self):
            raise TraceError(f"Axis {axis} is out of range for shape {self}.")
        return operator.index(axis) % len(self)

    def replace(self, axis: int, extent: Extent) -> Shape:
        extents = list(self)
        extents[self.axis(axis)] = extent
        return Shape(extents)

    def __repr__(self) -> str:
        return str(list(self))


@dataclass(frozen=True, init=False)
class TensorType:
    """A shape and an element type. Prints as MLIR."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Iterable[Extent], dtype: DType | DTypeLike = DType.F32) -> None:
        object.__setattr__(self, "shape", Shape(shape))
        object.__setattr__(self, "dtype", DType.of(dtype))

    @property
    def nbytes(self) -> int:
        return self.shape.volume * self.dtype.numpy.itemsize

    def describe(self) -> dict[str, Any]:
        """For JSON, with each dynamic extent by name."""
        shape = [str(extent) if isinstance(extent, Dim) else extent for extent in self.shape]
        return {"dtype": self.dtype.value, "shape": shape}

    @classmethod
    def described(cls, description: Mapping[str, Any]) -> TensorType:
        shape = [Dim(e) if isinstance(e, str) else e for e in description["shape"]]
        return cls(shape, DType(description["dtype"]))

    def __str__(self) -> str:
        extents = ["?" if isinstance(extent, Dim) else str(extent) for extent in self.shape]
        return f"tensor<{'x'.join([*extents, self.dtype.value])}>"
