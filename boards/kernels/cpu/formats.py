"""Weight formats: how a tile's block is stored, and how it multiplies prepared activations.

A matrix is cut into tiles of 16 rows, and a tile into blocks of 32 columns. Each block is one
record of bytes, and the records lie in reading order.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....export.quantize import BLOCK
from ..builder import Buffer, Var, loop
from ..maths import inverse_step, magnitude_bits
from ..values import F32, I8, I16, I32, Index, Value, const, fma, maximum
from .isa import Dot, InstructionSet, Streaming
from .vectors import CACHE_LINE, join, reduce, round_to_int, split

TILE = 16
_SCALE_BYTES = 2 * TILE


@dataclass(frozen=True)
class Record:
    weights: Buffer
    start: Value
    streaming: Streaming | None = None
    """Set if memory is read in order from here on, so that it pays to ask ahead."""

    def load(self, offset: Index, size: int = 0) -> Value:
        return self.weights.load(self.start + offset, size)

    def read_ahead(self, offset: Index) -> None:
        """Call it once for each cache line, between loads: a burst of requests is slower."""
        if self.streaming:
            self.weights.prefetch(self.start + offset + self.streaming.ahead, self.streaming.level)


class Format(ABC):
    """Weights are read from a buffer of bytes, and prepared activations from one of i32 words."""

    @property
    @abstractmethod
    def record_bytes(self) -> int: ...

    @property
    @abstractmethod
    def input_words(self) -> int:
        """The size of one block of prepared activations."""

    @abstractmethod
    def pack(self, *arrays: NDArray[Any]) -> NDArray[np.uint8]:
        """From arrays shaped [tiles, blocks, TILE, ...] to records: [tiles, blocks, bytes]."""

    @abstractmethod
    def prepare(self, values: Value, words: Buffer, at: Index) -> None:
        """Store one block of f32 activations in the form that `multiply` reads."""

    @abstractmethod
    def multiply(
        self, records: Sequence[Record], words: Buffer, blocks: Sequence[Index]
    ) -> list["Term"]:
        """Each record times one block of each token, in that order."""

    @abstractmethod
    def weight(self, record: Record, row: Value, column: Value) -> Value:
        """One weight of a record, as f32."""


@dataclass(frozen=True)
class Term:
    """A block's share of TILE outputs, kept apart so that scaling and adding round once."""

    sums: Value
    scales: Value | None = None

    def added_to(self, total: Value) -> Value:
        return total + self.sums if self.scales is None else fma(self.sums, self.scales, total)


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(*array.shape[:2], -1).view(np.uint8)


@dataclass(frozen=True)
class Quantized(Format):
    """A record is 16 f16 scales, then the codes as [32 / group][16 rows][group].

    Codes are stored plus `_zero`. With 4 bits, two consecutive pieces share the same bytes.
    A prepared block is its integer codes, their f32 scale, and the f32 term that takes `_zero` off.
    """

    isa: InstructionSet
    dot: Dot
    bits: int

    @property
    def record_bytes(self) -> int:
        return _SCALE_BYTES + TILE * BLOCK * self.bits // 8

    @property
    def input_words(self) -> int:
        return self._code_words + 4  # Two words of padding keep vector loads aligned.

    @property
    def _zero(self) -> int:
        return 1 << self.bits - 1 if self.bits == 4 or self.dot.unsigned else 0

    @property
    def _code_words(self) -> int:
        return BLOCK * self.dot.activation.bits // 32

    @property
    def _piece_codes(self) -> int:
        """The codes that fill one operand: one group of each of its rows."""
        return self.dot.rows * self.dot.group

    def pack(self, *arrays: NDArray[Any]) -> NDArray[np.uint8]:
        codes, scales = arrays
        # Moving each group as one wider element is several times faster.
        body = _bytes(np.ascontiguousarray(codes).view(f"u{self.dot.group}").swapaxes(2, 3))
        body = body + np.uint8(self._zero)
        if self.bits == 4:
            pieces = body.reshape(*body.shape[:2], -1, 2, self._piece_codes)
            body = _bytes(pieces[..., 0, :] | pieces[..., 1, :] << 4)
        return np.concatenate([_bytes(scales), body], axis=2)

    def prepare(self, values: Value, words: Buffer, at: Index) -> None:
        limit = 2 ** (self.dot.activation.bits - 1) - 1
        largest = reduce(magnitude_bits(values), maximum).bitcast(F32)
        codes = round_to_int(values * inverse_step(largest, limit))
        scale = largest * (1 / limit)
        # Picks each code's low bytes. IREE turns a truncation and a bitcast into slow shifts.
        parts = codes.bitcast(self.dot.activation)
        low = parts.shuffle(range(0, parts.type.lanes, parts.type.lanes // BLOCK))
        words.store(at, low.bitcast(I32))
        words.store(at + self._code_words, scale.bitcast(I32))
        if self._zero:
            offset = (reduce(codes) * -self._zero).to(F32) * scale
            words.store(at + self._code_words + 1, offset.bitcast(I32))

    def _pieces(self, record: Record) -> Iterator[Value]:
        record.read_ahead(0)
        for at in range(_SCALE_BYTES, self.record_bytes, self._piece_codes):
            if at % CACHE_LINE == _SCALE_BYTES:
                record.read_ahead(at)
            codes = record.load(at, self._piece_codes)
            if self.bits == 8:
                yield self.dot.widen(codes)
            else:
                yield codes & 15
                yield codes.shift_right_unsigned(4)

    def multiply(
        self, records: Sequence[Record], words: Buffer, blocks: Sequence[Index]
    ) -> list[Term]:
        dot, bands = self.dot, TILE // self.dot.rows
        sums = [[[const(0, dot.sums)] * bands for _ in blocks] for _ in records]
        readers = [self._pieces(record) for record in records]
        tokens = [dot.inputs(words, block) for block in blocks]
        for _ in range(BLOCK // dot.step):
            steps = [list(islice(reader, bands * dot.step // dot.group)) for reader in readers]
            for token, inputs in enumerate(map(next, tokens)):
                for tile, pieces in zip(sums, steps, strict=True):
                    tile[token] = [
                        self.isa.pin(dot.add(total, pieces[band::bands], inputs))
                        for band, total in enumerate(tile[token])
                    ]
        return [
            Term(self._rescale(join([*map(dot.finish, parts)]), words, block), scales)
            for tile, scales in zip(sums, map(self._scales, records), strict=True)
            for parts, block in zip(tile, blocks, strict=True)
        ]

    def _scales(self, record: Record) -> Value:
        return self.isa.widen_halves(record.load(0, _SCALE_BYTES).bitcast(I16))

    def _rescale(self, sums: Value, words: Buffer, block: Index) -> Value:
        scale = words.load(block + self._code_words).bitcast(F32)
        if not self._zero:
            return sums.to(F32) * scale
        return fma(sums.to(F32), scale, words.load(block + self._code_words + 1).bitcast(F32))

    def weight(self, record: Record, row: Value, column: Value) -> Value:
        group, size = self.dot.group, self._piece_codes
        place = (column // group * TILE + row) * group + column % group
        if self.bits == 8:
            code = record.load(_SCALE_BYTES + place)
        else:
            both = record.load(_SCALE_BYTES + place // (2 * size) * size + place % size)
            code = (both >> (place // size % 2 * 4).to(I8)) & 15
        return (code + -self._zero).to(F32) * self._scales(record)[row]


@dataclass(frozen=True)
class Floats(Format):
    """A record is [32 columns][16 rows]. Activations and arithmetic stay f32."""

    isa: InstructionSet
    name: str

    @property
    def record_bytes(self) -> int:
        return BLOCK * self._column_bytes

    @property
    def input_words(self) -> int:
        return BLOCK

    @property
    def _column_bytes(self) -> int:
        return TILE * (4 if self.name == "f32" else 2)

    def pack(self, *arrays: NDArray[Any]) -> NDArray[np.uint8]:
        return _bytes(arrays[0].swapaxes(2, 3))

    def prepare(self, values: Value, words: Buffer, at: Index) -> None:
        words.store(at, values.bitcast(I32))

    def _column(self, record: Record, column: Index) -> Value:
        raw = record.load(column * self._column_bytes, self._column_bytes)
        if self.name == "f16":
            return self.isa.widen_halves(raw.bitcast(I16))
        if self.name == "bf16":
            # Zeros below each value. IREE miscompiles widening a bitcast and then shifting it.
            order = [lane for n in range(TILE) for lane in (TILE + n, n)]
            return raw.bitcast(I16).shuffle(order, const(0, I16[TILE])).bitcast(F32)
        return raw.bitcast(F32)

    def multiply(
        self, records: Sequence[Record], words: Buffer, blocks: Sequence[Index]
    ) -> list[Term]:
        lanes = self.isa.lanes
        cells = list(product(range(len(records)), blocks))
        sums = [[Var(const(0, F32[lanes])) for _ in range(TILE // lanes)] for _ in cells]
        for first in loop(0, BLOCK, 4):
            for n in range(4):
                column = first + n
                if n * self._column_bytes % CACHE_LINE == 0:
                    records[0].read_ahead(column * self._column_bytes)
                tiles = [split(self._column(record, column), lanes) for record in records]
                for totals, (tile, block) in zip(sums, cells, strict=True):
                    x = words.load(block + column).bitcast(F32)
                    for total, part in zip(totals, tiles[tile], strict=True):
                        total.value = self.isa.pin(fma(part, x, total.value))
        return [Term(join([total.value for total in totals])) for totals in sums]

    def weight(self, record: Record, row: Value, column: Value) -> Value:
        return self._column(record, column)[row]


def weight_format(isa: InstructionSet, name: str) -> Format:
    if name == "q8":
        return Quantized(isa, isa.q8, 8)
    return Quantized(isa, isa.q4, 4) if name == "q4" else Floats(isa, name)
