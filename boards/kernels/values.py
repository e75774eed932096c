"""Typed SSA values for hand-written kernels. Each operation appends a line to the open region."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np


@dataclass(frozen=True)
class Type:
    """A scalar type, or a vector of them: `F32[8]`."""

    element: str
    lanes: int = 0

    def __getitem__(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    def __str__(self) -> str:
        return f"vector<{self.lanes}x{self.element}>" if self.lanes else self.element

    @property
    def scalar(self) -> Type:
        return self[0]

    @property
    def is_float(self) -> bool:
        return "f" in self.element

    @property
    def bits(self) -> int:
        """The width of one element. `index` has none."""
        return int(self.element.lstrip("bfi"))


INDEX, BOOL, I8, I16, I32, I64 = map(Type, ("index", "i1", "i8", "i16", "i32", "i64"))
F16, F32 = Type("f16"), Type("f32")


@dataclass
class Function:
    """The text being written: one list of lines for each open region."""

    regions: list[list[str]] = field(default_factory=lambda: [[]])
    numbers: Iterator[int] = field(default_factory=itertools.count)


FUNCTION: ContextVar[Function] = ContextVar("function")


def fresh_name() -> str:
    return f"%v{next(FUNCTION.get().numbers)}"


def statement(text: str) -> None:
    """Append an operation that has no result."""
    FUNCTION.get().regions[-1].append(text)


def op(text: str, result: Type) -> Value:
    """Append any operation with one result. A Value formats as its name."""
    value = Value(fresh_name(), result)
    statement(f"{value} = {text}")
    return value


def _literal(number: float, type: Type) -> str:
    if type.is_float:
        # Bit patterns are exact, and spell the infinities too.
        bits = np.array(number, f"<f{type.bits // 8}").view(f"<u{type.bits // 8}")
        return f"0x{int(bits):X}"
    if type.scalar == BOOL:
        return "true" if number else "false"
    if number != int(number):
        raise TypeError(f"{number} is not an {type}")
    return str(int(number))


def const(number: float | Sequence[float], type: Type = INDEX) -> Value:
    """A constant; a vector takes one number for all lanes, or one for each."""
    if isinstance(number, Sequence):
        text = f"dense<[{', '.join(_literal(each, type) for each in number)}]>"
    elif type.lanes:
        text = f"dense<{_literal(number, type)}>"
    else:
        text = _literal(number, type)
    return op(f"arith.constant {text}" + ("" if type == BOOL else f" : {type}"), type)


def as_value(operand: Operand, type: Type = INDEX) -> Value:
    """Make a constant of a Python number, and spread a scalar over a vector's lanes."""
    if not isinstance(operand, Value):
        return const(operand, type)
    if operand.type == type:
        return operand
    if operand.type != type.scalar:
        raise TypeError(f"expected {type}, got {operand.type}")
    return op(f"vector.broadcast {operand} : {operand.type} to {type}", type)


def unify(*operands: Operand) -> list[Value]:
    """Give the operands one type: that of the widest Value among them."""
    types = [each.type for each in operands if isinstance(each, Value)]
    type = max(types, key=lambda each: each.lanes, default=INDEX)
    return [as_value(each, type) for each in operands]


def _arithmetic(integer: str, floating: str, left: Operand, right: Operand) -> Value:
    a, b = unify(left, right)
    return op(f"arith.{floating if a.type.is_float else integer} {a}, {b} : {a.type}", a.type)


def _compare(integer: str, floating: str, left: Operand, right: Operand) -> Value:
    a, b = unify(left, right)
    test = f"cmpf {floating}" if a.type.is_float else f"cmpi {integer}"
    return op(f"arith.{test}, {a}, {b} : {a.type}", BOOL[a.type.lanes])


@dataclass(frozen=True, eq=False)
class Value:
    """Integers are signed, except that `//` and `%` need operands that are not negative."""

    name: str
    type: Type

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is known only on the device; use when() or select()")

    def __add__(self, other: Operand) -> Value:
        return _arithmetic("addi", "addf", self, other)

    def __sub__(self, other: Operand) -> Value:
        return _arithmetic("subi", "subf", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _arithmetic("subi", "subf", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _arithmetic("muli", "mulf", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return _arithmetic("divf", "divf", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _arithmetic("divf", "divf", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return _arithmetic("divui", "divui", self, other)

    def __mod__(self, other: Operand) -> Value:
        return _arithmetic("remui", "remui", self, other)

    def __and__(self, other: Operand) -> Value:
        return _arithmetic("andi", "andi", self, other)

    def __or__(self, other: Operand) -> Value:
        return _arithmetic("ori", "ori", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _arithmetic("xori", "xori", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return _arithmetic("shli", "shli", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return _arithmetic("shrsi", "shrsi", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return op(f"arith.negf {self} : {self.type}", self.type) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return op(f"math.abs{'f' if self.type.is_float else 'i'} {self} : {self.type}", self.type)

    def __lt__(self, other: Operand) -> Value:
        return _compare("slt", "olt", self, other)

    def __le__(self, other: Operand) -> Value:
        return _compare("sle", "ole", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _compare("sgt", "ogt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return _compare("sge", "oge", self, other)

    def eq(self, other: Operand) -> Value:
        return _compare("eq", "oeq", self, other)

    def ne(self, other: Operand) -> Value:
        """True of a NaN, as in C."""
        return _compare("ne", "une", self, other)

    def shift_right_unsigned(self, bits: Operand) -> Value:
        return _arithmetic("shrui", "shrui", self, bits)

    def __getitem__(self, lane: int | Value) -> Value:
        scalar = self.type.scalar
        return op(f"vector.extract {self}[{lane}] : {scalar} from {self.type}", scalar)

    def splat(self, lanes: int) -> Value:
        return as_value(self, self.type[lanes])

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`."""
        other = self if other is None else other
        text = f"vector.shuffle {self}, {other} {list(lanes)} : {self.type}, {other.type}"
        return op(text, self.type[len(lanes)])

    def to(self, element: Type, *, unsigned: bool = False) -> Value:
        """Convert each element. A float becomes an integer by truncation."""
        source, target = self.type, element[self.type.lanes]
        if source == target:
            return self
        if INDEX in (source.scalar, target.scalar):
            name = "index_castui" if unsigned else "index_cast"
        elif source.is_float != target.is_float:
            name = "fptosi" if source.is_float else "uitofp" if unsigned else "sitofp"
        elif target.bits < source.bits:
            name = "truncf" if source.is_float else "trunci"
        else:
            name = "extf" if source.is_float else "extui" if unsigned else "extsi"
        return op(f"arith.{name} {self} : {source} to {target}", target)

    def bitcast(self, element: Type) -> Value:
        """The same bits as elements of another type; a vector's lane count follows."""
        target = element[self.type.lanes * self.type.bits // element.bits]
        dialect = "arith" if target.lanes == self.type.lanes else "vector"
        return op(f"{dialect}.bitcast {self} : {self.type} to {target}", target)


Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = unify(if_true, if_false)
    if condition.type.lanes:
        a, b = (as_value(each, a.type[condition.type.lanes]) for each in (a, b))
    return op(f"arith.select {condition}, {a}, {b} : {condition.type}, {a.type}", a.type)


def maximum(left: Operand, right: Operand) -> Value:
    """Compare and select, since ARMv7 cannot link `fmaxf`. With a NaN it gives `right`."""
    a, b = unify(left, right)
    return select(a > b, a, b)


def minimum(left: Operand, right: Operand) -> Value:
    """With a NaN it gives `right`."""
    a, b = unify(left, right)
    return select(a < b, a, b)


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    """`left * right + addend`, rounded once."""
    a, b, c = unify(left, right, addend)
    return op(f"math.fma {a}, {b}, {c} : {a.type}", a.type)


def math(name: str, value: Value) -> Value:
    """A function of the math dialect: "exp", "sqrt", "tanh"..."""
    return op(f"math.{name} {value} : {value.type}", value.type)


def vector(elements: Sequence[Value]) -> Value:
    type = elements[0].type[len(elements)]
    return op(f"vector.from_elements {', '.join(map(str, elements))} : {type}", type)


def intrinsic(name: str, result: Type, *operands: Value) -> Value:
    names = ", ".join(map(str, operands))
    types = ", ".join(str(each.type) for each in operands)
    return op(f'llvm.call_intrinsic "{name}"({names}) : ({types}) -> {result}', result)
