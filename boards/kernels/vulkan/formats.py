"""Each weight format: how a block of a row is packed, widened and multiplied by activations."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ....export.formats import StoredFormat
from ....export.primitives import Parameter
from ....export.quantize import BLOCK, WeightPlan
from ..maths import inverse_step, magnitude_bits
from ..values import F32, I32, Type, Value, fma, maximum
from .shader import dot_bytes, elements, quads, round_even, unpack_halves

_HIGH_NIBBLES = -0x0F0F0F10  # 0xF0F0F0F0
_TOP_2_BITS = -0x3F3F3F40  # 0xC0C0C0C0
_HIGH_HALF = -0x10000  # 0xFFFF0000


@dataclass(frozen=True)
class Block:
    """Consecutive columns of a row, in registers: each stands for itself times `scale`."""

    vectors: Sequence[Value]
    scale: Value | None = None

    def scaled(self, value: Value) -> Value:
        return value if self.scale is None else value * self.scale


@dataclass(frozen=True)
class Format(ABC):
    columns: ClassVar[int]
    """In a block. A block of activations takes two vectors in every format."""
    vectors: ClassVar[int]
    """128-bit vectors in one block of a pair of rows."""
    input_type: ClassVar[Type]
    has_scales: ClassVar[bool] = False
    unit: ClassVar[float] = 1.0
    """What a widened weight of 1 stands for."""

    def blocks(self, width: int) -> int:
        return -(-width // self.columns)

    @abstractmethod
    def fields(self, plan: WeightPlan, matrix: Parameter) -> list[NDArray[Any]]:
        """The stored weights as [rows, blocks, n], then any scales as [rows, blocks]."""

    def pack(self, pairs: NDArray[Any]) -> NDArray[Any]:
        """Returns the contents of each pair's vectors, given [..., 2 rows, n] of `fields`."""
        return pairs

    def widen(self, stored: Sequence[Value], row: int) -> Sequence[Value]:
        """Returns one row of a pair's block as two vectors of `input_type`."""
        return stored[2 * row : 2 * row + 2]

    @abstractmethod
    def encode(self, values: Sequence[Value]) -> Block:
        """A block of activations from its f32 quads."""

    @abstractmethod
    def decode(self, weights: Block) -> Sequence[Value]:
        """The f32 quads of a widened block."""

    @abstractmethod
    def accumulate(self, total: Value, weights: Block, inputs: Block) -> Value:
        """`total` plus the dot product, in `unit`s."""


class Q8(Format):
    columns, vectors, input_type, has_scales = BLOCK, 4, I32[4], True

    def fields(self, plan: WeightPlan, matrix: Parameter) -> list[NDArray[Any]]:
        blocks = plan.blocks(matrix)
        return [blocks.codes, blocks.scales]

    def encode(self, values: Sequence[Value]) -> Block:
        bits = reduce(maximum, map(magnitude_bits, values))
        largest = reduce(maximum, elements([bits])).bitcast(F32)
        factor = inverse_step(largest, 127)
        words = []
        for quad in values:
            codes = elements([round_even(quad * factor).to(I32) & 0xFF])
            words.append(reduce(operator.or_, (code << 8 * at for at, code in enumerate(codes))))
        # A NaN survives in the scale.
        return Block(quads(words), largest * (1 / 127))

    def decode(self, weights: Block) -> Sequence[Value]:
        words = elements(weights.vectors)
        codes = [(word << shift) >> 24 for word in words for shift in (24, 16, 8, 0)]
        return [weights.scaled(quad.to(F32) * self.unit) for quad in quads(codes)]

    def accumulate(self, total: Value, weights: Block, inputs: Block) -> Value:
        assert weights.scale is not None
        products = map(dot_bytes, elements(weights.vectors), elements(inputs.vectors))
        return fma(reduce(operator.add, products).to(F32), inputs.scaled(weights.scale), total)


class Q4(Q8):
    """Byte i holds code i in its low half and code 16 + i in its high half.

    A code in the high half of a byte is a signed byte of 16 times its value, so nothing has to be
    sign-extended and there is no zero point to correct for.
    """

    vectors, unit = 2, 1 / 16

    def pack(self, pairs: NDArray[Any]) -> NDArray[Any]:
        low, high = np.split(pairs.view(np.uint8), 2, axis=-1)
        packed: NDArray[Any] = low & 0xF | high << 4
        return packed

    def widen(self, stored: Sequence[Value], row: int) -> Sequence[Value]:
        return [(stored[row] << 4) & _HIGH_NIBBLES, stored[row] & _HIGH_NIBBLES]


def _pack_2_bits(pairs: NDArray[Any]) -> NDArray[np.uint8]:
    """Byte i holds, from its top, the low bits of codes i and 16 + i of one row, then the other."""
    halves = (pairs.view(np.uint8) & 3).reshape(*pairs.shape[:-2], 4, BLOCK // 2)
    packed: NDArray[np.uint8] = np.bitwise_or.reduce(
        halves << np.array([[6], [4], [2], [0]], np.uint8), axis=-2
    )
    return packed


def _top_2_bits(packed: Value, row: int) -> list[Value]:
    return [(packed << 4 * row + 2 * half) & _TOP_2_BITS for half in range(2)]


class Q6(Q4):
    """The top four bits of each code lie as in q4, and a third vector has the other two."""

    vectors, unit = 3, 1 / 4

    def pack(self, pairs: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([super().pack(pairs >> 2), _pack_2_bits(pairs)[..., None, :]], -2)

    def widen(self, stored: Sequence[Value], row: int) -> Sequence[Value]:
        parts = zip(super().widen(stored, row), _top_2_bits(stored[2], row), strict=True)
        return [high | low.shift_right_unsigned(4) for high, low in parts]


class Q2(Q8):
    """The codes are odd, so their lowest bit is not stored."""

    vectors, unit = 1, 1 / 32

    def pack(self, pairs: NDArray[Any]) -> NDArray[Any]:
        return _pack_2_bits(pairs >> 1)

    def widen(self, stored: Sequence[Value], row: int) -> Sequence[Value]:
        return [bits | 0x20202020 for bits in _top_2_bits(stored[0], row)]


class Float32(Format):
    columns, vectors, input_type = 8, 4, F32[4]

    def fields(self, plan: WeightPlan, matrix: Parameter) -> list[NDArray[Any]]:
        values = plan.floats(matrix)
        if missing := -values.shape[1] % self.columns:
            values = np.pad(values, ((0, 0), (0, missing)))
        return [values.reshape(len(values), -1, self.columns)]

    def widen(self, stored: Sequence[Value], row: int) -> Sequence[Value]:
        return [words.bitcast(F32) for words in super().widen(stored, row)]

    def encode(self, values: Sequence[Value]) -> Block:
        return Block(values)

    def decode(self, weights: Block) -> Sequence[Value]:
        return weights.vectors

    def accumulate(self, total: Value, weights: Block, inputs: Block) -> Value:
        for weight, value in zip(elements(weights.vectors), elements(inputs.vectors), strict=True):
            total = fma(weight, value, total)
        return total


class Float16(Float32):
    vectors = 2

    def widen(self, stored: Sequence[Value], row: int) -> Sequence[Value]:
        return quads(elements([unpack_halves(word) for word in elements([stored[row]])]))


class BFloat16(Float32):
    vectors = 2

    def widen(self, stored: Sequence[Value], row: int) -> Sequence[Value]:
        halves = [
            half for word in elements([stored[row]]) for half in (word << 16, word & _HIGH_HALF)
        ]
        return quads([half.bitcast(F32) for half in halves])


FORMATS: dict[StoredFormat, Format] = {
    "q8": Q8(),
    "q6": Q6(),
    "q4": Q4(),
    "q2": Q2(),
    "f32": Float32(),
    "f16": Float16(),
    "bf16": BFloat16(),
}
