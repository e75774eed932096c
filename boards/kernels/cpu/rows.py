"""Kernels that work on one token's row at a time: norms, preparation, embedding and argmax."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ....export.quantize import BLOCK
from ..builder import Buffer, Var, ceil_div, loop, workgroup_id
from ..launch import Extents, Memory, Program
from ..maths import magnitude_bits
from ..values import (
    F32,
    I8,
    I32,
    INDEX,
    Index,
    Value,
    as_value,
    const,
    fma,
    math,
    maximum,
    minimum,
    select,
)
from .formats import TILE, Format, Record
from .vectors import load_padded, reduce, resize, spans

_TOKENS_PER_WORKGROUP = 8
_INFINITY_BITS = 0x7F800000

Reader = Callable[[Index, int], Value]
"""Gives `count` values of a row from an offset."""


def inverse_rms(read: Reader, width: int, eps: float) -> Value:
    squares = Var(const(0, F32[BLOCK]))
    for offset, count in spans(width, BLOCK):
        values = resize(read(offset, count), BLOCK)
        squares.value = fma(values, values, squares.value)
    mean = fma(reduce(squares.value), 1 / width, eps)
    # Squares that overflow would otherwise turn the row into zeros: infinity * 0 is NaN.
    return fma(mean, 0.0, 1.0 / math("sqrt", mean))


@dataclass(frozen=True)
class Row:
    """How to read the operand `x`: as it is, or normed by `norm_weight` and `norm_bias`."""

    width: int
    norm: str | None = None
    eps: float = 0

    @property
    def blocks(self) -> int:
        return -(-self.width // BLOCK)

    def reader(self, memory: Memory, token: Index) -> Reader:
        x, start = memory["x"].view(F32), token * self.width
        mean = self._mean(x, start) if self.norm == "layer" else None

        def centred(offset: Index, count: int) -> Value:
            values = x.load(start + offset, count)
            return values if mean is None else values - mean

        if self.norm is None:
            return centred
        factor = inverse_rms(centred, self.width, self.eps)

        def normed(offset: Index, count: int) -> Value:
            values = centred(offset, count) * factor
            weight = memory["norm_weight"].view(F32).load(offset, count)
            if "norm_bias" not in memory:
                return values * weight
            return fma(values, weight, memory["norm_bias"].view(F32).load(offset, count))

        return normed

    def _mean(self, x: Buffer, start: Index) -> Value:
        total = Var(const(0, F32[BLOCK]))
        for offset, count in spans(self.width, BLOCK):
            total.value += load_padded(x, start + offset, count, BLOCK)
        return reduce(total.value) / self.width

    def prepare(
        self, format: Format, memory: Memory, token: Index, words: Buffer, row: Index
    ) -> None:
        """Writes a token to a row of `words`, in the form that `format` multiplies."""
        read = self.reader(memory, token)
        for offset, count in spans(self.width, BLOCK):
            at = (row * self.blocks + offset // BLOCK) * format.input_words
            format.prepare(resize(read(offset, count), BLOCK), words, at)


class PerToken(Program):
    """Shares the tokens out, a few to each workgroup."""

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [ceil_div(extents["tokens"], _TOKENS_PER_WORKGROUP)]

    def tokens(self, extents: Extents) -> Iterator[Value]:
        first = workgroup_id(0) * _TOKENS_PER_WORKGROUP
        return loop(first, minimum(first + _TOKENS_PER_WORKGROUP, extents["tokens"]))


@dataclass(frozen=True)
class Prepare(PerToken):
    row: Row
    format: Format

    def run(self, memory: Memory, extents: Extents) -> None:
        for token in self.tokens(extents):
            self.row.prepare(self.format, memory, token, memory["prepared"].view(I32), token)


@dataclass(frozen=True)
class Normalize(PerToken):
    row: Row

    def run(self, memory: Memory, extents: Extents) -> None:
        for token in self.tokens(extents):
            read = self.row.reader(memory, token)
            for offset, count in spans(self.row.width, BLOCK):
                at, values = token * self.row.width + offset, read(offset, count)
                if "residual" in memory:
                    values += memory["residual"].view(F32).load(at, count)
                memory["y"].view(F32).store(at, values)


@dataclass(frozen=True)
class Embed(PerToken):
    format: Format
    rows: int
    row: Row

    def run(self, memory: Memory, extents: Extents) -> None:
        weights, y, width = memory["weights"].view(I8), memory["y"].view(F32), self.row.width
        for token in self.tokens(extents):
            # Clamped, as StableHLO's gather does.
            row = minimum(maximum(memory["ids"].view(I32).load(token), 0), self.rows - 1).to(INDEX)
            for column in loop(0, width):
                block = row // TILE * self.row.blocks + column // BLOCK
                record = Record(weights, block * self.format.record_bytes)
                value = self.format.weight(record, row % TILE, column % BLOCK)
                y.store(token * width + column, value)


@dataclass(frozen=True)
class Greedy(Program):
    """Finds each token's first index of the largest logit, or -1 if any is NaN or infinite.

    With the operand `tiles`, the logits are those of the listed tiles only.
    """

    width: int

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        logits, lanes, token = memory["logits"].view(F32), 16, workgroup_id(0)
        best, magnitude = Var(const(float("-inf"), F32[lanes])), Var(const(0, I32[lanes]))
        starts = Var(const(0, I32[lanes]))
        for offset, count in spans(self.width, lanes):
            loaded = logits.load(token * self.width + offset, count)
            magnitude.value = maximum(magnitude.value, magnitude_bits(resize(loaded, lanes)))
            values = resize(loaded, lanes, float("-inf"))
            starts.value = select(values > best.value, as_value(offset).to(I32), starts.value)
            best.value = maximum(values, best.value)
        indices = starts.value + const(range(lanes), I32[lanes])
        winners = select(best.value.eq(reduce(best.value, maximum)), indices, self.width)
        finite = reduce(magnitude.value, maximum) < _INFINITY_BITS
        index = select(finite, reduce(winners, minimum), 0)
        if "tiles" in memory:
            place = token * (self.width // TILE) + (index // TILE).to(INDEX)
            index = memory["tiles"].view(I32).load(place) * TILE + index % TILE
        memory["token"].view(I32).store(token, select(finite, index, -1))
