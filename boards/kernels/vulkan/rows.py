"""Reading and writing rows of activations four values at a time, and norms over them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..builder import Binding, Var, loop, when
from ..launch import Extents, Memory
from ..values import (
    F32,
    I32,
    INDEX,
    Index,
    Operand,
    Value,
    const,
    fma,
    math,
    maximum,
    minimum,
    select,
    vector,
)
from .shader import TEAM, Shader, across_lanes, thread_id, view


def quad_count(width: int) -> int:
    return -(-width // 4)


class Rows:
    """f32 rows of `width`. Callers may ask for columns up to `reach`; those read as padding."""

    def __init__(self, binding: Binding, width: int, reach: int = 0) -> None:
        self._width, self._aligned, self._padded = width, width % 4 == 0, reach > width
        self._buffer = view(binding, F32[4] if self._aligned else F32)

    def load(self, row: Index, quad: Value, padding: Operand = 0.0) -> Value:
        if not self._aligned:
            columns = [quad * 4 + lane for lane in range(4)]
            return vector([self._within(row, at, self._width, padding) for at in columns])
        if self._padded:
            return self._within(row, quad, self._width // 4, padding)
        return self._buffer.load(row * (self._width // 4) + quad)

    def store(self, row: Index, quad: Value, values: Value) -> None:
        if self._aligned:
            with when(quad < self._width // 4):
                self._buffer.store(row * (self._width // 4) + quad, values)
            return
        for lane in range(4):
            with when(quad * 4 + lane < self._width):
                self._buffer.store(row * self._width + quad * 4 + lane, values[lane])

    def _within(self, row: Index, at: Value, size: int, padding: Operand) -> Value:
        return select(at < size, self._buffer.load(row * size + minimum(at, size - 1)), padding)


def _row_mean(width: int, add: Callable[[Value, Value], Value]) -> Value:
    """Every team sums the whole row with `add(quad, sums)`, so no barrier is needed."""
    sums = Var(const(0, F32[4]))
    for quad in loop(thread_id() % TEAM, quad_count(width), TEAM):
        sums.value = add(quad, sums.value)
    total = sums.value
    return across_lanes((total[0] + total[1]) + (total[2] + total[3])) * (1 / width)


def inverse_deviation(x: Rows, row: Index, width: int, eps: float, mean: Operand = 0.0) -> Value:
    def add_square(quad: Value, sums: Value) -> Value:
        centred = x.load(row, quad, mean) - mean
        return fma(centred, centred, sums)

    return math("rsqrt", _row_mean(width, add_square) + eps)


@dataclass(frozen=True)
class Input:
    """The rows of operand `x`, after the norm by `norm_weight` and `norm_bias` if there is one."""

    width: int
    norm: Literal["rms", "layer"] | None = None
    eps: float = 0.0

    def reader(self, memory: Memory, token: Index, reach: int = 0) -> Callable[[Value], Value]:
        """Gives one token's values by quad, zero past the end. The whole workgroup calls this."""
        x = Rows(memory["x"], self.width, reach)
        if self.norm is None:
            return lambda quad: x.load(token, quad)
        mean: Operand = 0.0
        if self.norm == "layer":
            mean = _row_mean(self.width, lambda quad, sums: sums + x.load(token, quad))
        factor = inverse_deviation(x, token, self.width, self.eps, mean)

        def read(quad: Value) -> Value:
            unit = (x.load(token, quad) - mean) * factor
            weight = Rows(memory["norm_weight"], self.width, reach).load(0, quad)
            if "norm_bias" not in memory:
                return unit * weight
            return fma(unit, weight, Rows(memory["norm_bias"], self.width, reach).load(0, quad))

        return read


@dataclass(frozen=True)
class Normalize(Shader):
    """y = residual + norm(x), a workgroup for each token."""

    x: Input

    @property
    def threads(self) -> int:
        return max(self.subgroup, 4 * TEAM)

    def grid(self, extents: Extents) -> list[Index]:
        return [extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        width = self.x.width
        for token in self.tasks(0, extents):
            read = self.x.reader(memory, token)
            for quad in loop(thread_id(), quad_count(width), self.threads):
                values = read(quad)
                if "residual" in memory:
                    values += Rows(memory["residual"], width).load(token, quad)
                Rows(memory["y"], width).store(token, quad, values)


@dataclass(frozen=True)
class TakeRows(Shader):
    """Copies the row of `x` that each of `count` indices names. They are clamped into range."""

    rows: int
    width: int
    count: int

    def grid(self, extents: Extents) -> list[Index]:
        return [self.count]

    def run(self, memory: Memory, extents: Extents) -> None:
        x, y = Rows(memory["x"], self.width), Rows(memory["y"], self.width)
        for place in self.tasks(0, extents):
            given = view(memory["indices"], I32).load(place)
            row = minimum(maximum(given, 0), self.rows - 1).to(INDEX)
            for quad in loop(thread_id(), quad_count(self.width), self.threads):
                y.store(place, quad, x.load(row, quad))
