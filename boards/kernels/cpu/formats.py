"""Weight formats: how a tile's block is stored, and how it multiplies prepared activations.

A matrix is cut into tiles of 16 rows, and a tile into blocks of 32 columns. Each block is one
record of bytes, and the records lie in reading order.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise, product
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ....export.formats import BLOCK, FORMATS, StoredFormat
from ..builder import Buffer, Var, loop
from ..maths import inverse_step, magnitude_bits
from ..values import F16, F32, I16, I32, Index, Type, Value, const, fma, maximum, select
from .isa import Dot, InstructionSet, Streaming
from .vectors import CACHE_LINE, ROUNDER, join, reduce, round_to_int, split

T = TypeVar("T")

TILE = 16
_SCALE_WORDS = 4  # Padding keeps vector loads aligned.
_SEED_WORDS = 8

# By bits, for each piece of a run: which of the run's stored pieces hold its bits, from the lowest,
# as (stored piece, first bit, count).
_FIELDS: dict[int, list[list[tuple[int, int, int]]]] = {
    8: [[(0, 0, 8)]],
    6: [[(0, 0, 6)], [(1, 0, 6)], [(2, 0, 6)], [(0, 6, 2), (1, 6, 2), (2, 6, 2)]],
    4: [[(0, 0, 4)], [(0, 4, 4)]],
    2: [[(0, 0, 2)], [(0, 2, 2)], [(0, 4, 2)], [(0, 6, 2)]],
}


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


@dataclass(frozen=True)
class Unpacked:
    """One block of some rows as an instruction set multiplies it. Nothing is loaded until used."""

    rows: int
    pieces: Iterator[Value]
    """For each group of columns in turn, an operand for each `Dot.rows` rows."""
    scales: Callable[[], Value | None]


def quantise(values: Value, bits: int) -> tuple[Value, Value]:
    """Returns i32 codes of that many bits, and their scale, in which a NaN survives."""
    limit = 2 ** (bits - 1) - 1
    largest = reduce(magnitude_bits(values), maximum).bitcast(F32)
    return round_to_int(values * inverse_step(largest, limit)), largest * (1 / limit)


def _one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Gives each item only after the next has been made."""
    return (item for item, _ in pairwise(chain(items, [None])) if item is not None)


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(*array.shape[:2], -1).view(np.uint8)


def _extract(stored: Sequence[Value], fields: Sequence[tuple[int, int, int]]) -> Value:
    """Gathers a code's bits, from bytes or from vectors of them."""
    parts, place = [], 0
    for source, first, count in fields:
        part = stored[source]
        if first > place:
            part = part.shift_right_unsigned(first - place)
        parts.append(part & ((1 << count) - 1 << place) if place or first + count < 8 else part)
        place += count
    return functools.reduce(operator.or_, parts)


@dataclass(frozen=True)
class Quantized(Format):
    """A record is 16 scales, then the codes as [32 / group][16 rows][group].

    Codes are stored plus `zero`. With fewer than 8 bits, consecutive pieces share their bytes as
    `_FIELDS` says. The odd codes of 2 bits are stored halved, with their scale doubled.

    A prepared block is its integer codes, their f32 scale, and the f32 term that takes `zero` off.
    For a seeded dot product, 8 copies of a seed follow. It takes `zero` off, and makes the sum's
    bits those of a float, so that sums need neither clearing nor converting.
    """

    isa: InstructionSet
    dot: Dot
    bits: int
    scale_type: Type | None = F16

    @property
    def scale_bytes(self) -> int:
        return TILE * self.scale_type.bits // 8 if self.scale_type else 0

    @property
    def record_bytes(self) -> int:
        return self.scale_bytes + TILE * BLOCK * self.bits // 8

    @property
    def input_words(self) -> int:
        return self._code_words + _SCALE_WORDS + _SEED_WORDS * self.dot.is_seeded

    @property
    def zero(self) -> float:
        if self.bits == 2:
            return 1.5
        return 1 << self.bits - 1 if self.bits < 8 or self.dot.unsigned else 0

    @property
    def _stored_pieces(self) -> int:
        """How many pieces of bytes hold one run of pieces of codes."""
        return len(_FIELDS[self.bits]) * self.bits // 8

    @property
    def _code_words(self) -> int:
        return BLOCK * self.dot.activation.bits // 32

    @property
    def _piece_codes(self) -> int:
        """The codes that fill one operand: one group of each of its rows."""
        return self.dot.rows * self.dot.group

    def pack(self, *arrays: NDArray[Any]) -> NDArray[np.uint8]:
        codes, scales = arrays
        if self.bits == 2:
            codes, scales = (codes + 3) >> 1, scales * 2
        else:
            codes = codes.view(np.uint8) + np.uint8(self.zero)
        # Moving each group as one wider element is several times faster.
        body = _bytes(np.ascontiguousarray(codes).view(f"u{self.dot.group}").swapaxes(2, 3))
        if self.bits < 8:
            runs = body.reshape(*body.shape[:2], -1, len(_FIELDS[self.bits]), self._piece_codes)
            stored = np.zeros((*runs.shape[:3], self._stored_pieces, self._piece_codes), np.uint8)
            for piece, fields in enumerate(_FIELDS[self.bits]):
                rest = runs[..., piece, :]
                for source, first, count in fields:
                    stored[..., source, :] |= (rest & (1 << count) - 1) << first
                    rest = (rest >> count).astype(np.uint8, copy=False)
            body = _bytes(stored)
        return np.concatenate([_bytes(scales), body], axis=2)

    def prepare(self, values: Value, words: Buffer, at: Index) -> None:
        codes, scale = quantise(values, self.dot.activation.bits)
        # Picks each code's low bytes. IREE turns a truncation and a bitcast into slow shifts.
        parts = codes.bitcast(self.dot.activation)
        low = parts.shuffle(range(0, parts.type.lanes, parts.type.lanes // BLOCK))
        words.store(at, low.bitcast(I32))
        words.store(at + self._code_words, scale.bitcast(I32))
        if self.dot.is_seeded:
            seed = const(ROUNDER, F32).bitcast(I32) - (reduce(codes) * int(2 * self.zero) >> 1)
            words.store(at + (self._code_words + _SCALE_WORDS), seed.splat(_SEED_WORDS))
        elif self.zero:
            offset = reduce(codes).to(F32) * -self.zero * scale
            words.store(at + self._code_words + 1, offset.bitcast(I32))

    def unpack(self, record: Record) -> Unpacked:
        return Unpacked(TILE, self._pieces(record), lambda: self._scales(record))

    def _pieces(self, record: Record) -> Iterator[Value]:
        if self.scale_type:
            record.read_ahead(0)
        size = self._piece_codes
        for start in range(self.scale_bytes, self.record_bytes, self._stored_pieces * size):
            stored: list[Value] = []
            for fields in _FIELDS[self.bits]:
                while len(stored) <= fields[-1][0]:
                    at = start + len(stored) * size
                    if (at - self.scale_bytes) % CACHE_LINE == 0:
                        record.read_ahead(at)
                    stored.append(record.load(at, size))
                yield self.dot.widen(_extract(stored, fields))

    def _scales(self, record: Record) -> Value | None:
        if self.scale_type is None:
            return None
        stored = record.load(0, self.scale_bytes)
        if self.scale_type == F32:
            return stored.bitcast(F32)
        return self.isa.widen_halves(stored.bitcast(I16))

    def multiply(
        self, records: Sequence[Record], words: Buffer, blocks: Sequence[Index]
    ) -> list[Term]:
        return self.multiply_unpacked([*map(self.unpack, records)], words, blocks)

    def multiply_unpacked(
        self,
        tiles: Sequence[Unpacked],
        words: Buffer,
        blocks: Sequence[Index],
        input_scales: Callable[[], Sequence[Value]] | None = None,
    ) -> list[Term]:
        dot = self.dot
        bands = tiles[0].rows // dot.rows
        sums = [[[self.seed(words, x, n) for n in range(bands)] for x in blocks] for _ in tiles]
        tokens = [dot.inputs(words, block) for block in blocks]
        loads = (
            [list(islice(tile.pieces, bands * dot.step // dot.group)) for tile in tiles]
            for _ in range(BLOCK // dot.step)
        )
        # A core that runs in order would otherwise wait for each step's loads.
        for steps in _one_ahead(loads) if dot.is_seeded else loads:
            for token, inputs in enumerate(map(next, tokens)):
                for tile, pieces in zip(sums, steps, strict=True):
                    tile[token] = [
                        self.isa.pin(dot.add(total, pieces[band::bands], inputs))
                        for band, total in enumerate(tile[token])
                    ]
        factors = input_scales() if input_scales else [None] * len(blocks)
        return [
            Term(self._rescale(join([*map(dot.finish, parts)]), words, block, factor), scales)
            for tile, scales in zip(sums, (each.scales() for each in tiles), strict=True)
            for parts, block, factor in zip(tile, blocks, factors, strict=True)
        ]

    def seed(self, words: Buffer, block: Index, band: int) -> Value:
        """Returns what a sum starts from. Loading a second copy is cheaper than a move."""
        if not self.dot.is_seeded:
            return const(0, self.dot.sums)
        lanes = self.dot.sums.lanes
        at = self._code_words + _SCALE_WORDS + band * lanes % _SEED_WORDS
        return words.load(block + at, lanes)

    def scale_word(self, block: Index) -> Index:
        return block + self._code_words

    def _rescale(self, sums: Value, words: Buffer, block: Index, scale: Value | None) -> Value:
        if scale is None:
            scale = words.load(self.scale_word(block)).bitcast(F32)
        if self.dot.is_seeded:
            return (sums.bitcast(F32) - ROUNDER) * scale
        if not self.zero:
            return sums.to(F32) * scale
        return fma(sums.to(F32), scale, words.load(block + self._code_words + 1).bitcast(F32))

    def weight(self, record: Record, row: Value, column: Value) -> Value:
        group, size = self.dot.group, self._piece_codes
        place = (column // group * TILE + row) * group + column % group
        run, piece = (
            place // size // len(_FIELDS[self.bits]),
            place // size % len(_FIELDS[self.bits]),
        )
        start = self.scale_bytes + run * (self._stored_pieces * size) + place % size
        stored = [record.load(start + n * size) for n in range(self._stored_pieces)]
        code, *others = (_extract(stored, fields) for fields in _FIELDS[self.bits])
        for n, other in enumerate(others, 1):
            code = select(piece.eq(n), other, code)
        scales = self._scales(record)
        assert scales is not None
        return (code.to(F32, unsigned=bool(self.zero)) - self.zero) * scales[row]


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


def weight_format(isa: InstructionSet, name: StoredFormat) -> Format:
    traits = FORMATS[name]
    if not traits.is_quantised:
        return Floats(isa, name)
    return Quantized(isa, isa.q4 if traits.bits <= 4 else isa.q8, traits.bits)
