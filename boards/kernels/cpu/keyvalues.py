"""Where attention finds its keys and values: in a cache, or in the rows of plain tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ..builder import Buffer, Var, local_array, loop
from ..launch import Extents, Memory
from ..maths import inverse_step, magnitude_bits
from ..values import F32, I16, I32, Index, Type, Value, const, fma, maximum, minimum, select
from .heads import HEAD_LANES, Heads
from .isa import InstructionSet
from .rows import PerToken
from .vectors import (
    CACHE_LINE,
    join,
    load_padded,
    reduce,
    round_to_int,
    spans,
)

POSITIONS = 32
"""How many positions lie together in a row of a cache."""
SEGMENT = 4 * POSITIONS
"""How many positions attention summarises at a time."""

_LARGEST_CODE = 2**15 - 1
_MOST_QUERIES = 6

Lanes = Callable[[int], Value]
"""Gives one register of f32 values from an offset."""


@dataclass(frozen=True)
class Tile:
    """Queries of one key head that are worked on together, and the positions that they need."""

    isa: InstructionSet
    rows: int
    head: Value
    start: Value
    stop: Value
    queries: Buffer
    first: Value
    """The offset of the first row in `queries`."""
    weights: Buffer
    """[rows, SEGMENT]: scores, and then what each value is multiplied by."""

    @property
    def width(self) -> int:
        """How many sums of each row fit in registers: a power of two."""
        registers = 1 << (self.isa.accumulators // self.rows).bit_length() - 1
        return min(registers * self.isa.lanes, POSITIONS)

    def add_products(
        self, sums: Sequence[Sequence[Var]], scalars: Buffer, at: Value, stride: int, read: Lanes
    ) -> None:
        """Each row's scalar times each part's vector, holding the fewer kind in registers."""
        cells = [(row, part) for row in range(self.rows) for part in range(len(sums[0]))]
        if self.rows < len(sums[0]):
            cells.sort(key=lambda cell: cell[1])
        for row, part in cells:
            vector, scalar = read(part * self.isa.lanes), scalars.load(at + row * stride)
            sums[row][part].value = fma(vector, scalar, sums[row][part].value)


@dataclass(frozen=True)
class KeyValues(ABC):
    keys: Heads
    values: Heads
    query_element: ClassVar[Type] = F32

    @property
    def query_words(self) -> int:
        return self.keys.padded_size

    def most_queries(self, isa: InstructionSet) -> int:
        """The rows of a tile whose sums fit in registers."""
        return min(_MOST_QUERIES, isa.accumulators // 2)

    def store_query(self, head: Buffer, scale: float, queries: Buffer, at: Value) -> None:
        for offset in loop(0, self.keys.padded_size, HEAD_LANES):
            queries.store(at + offset, head.load(offset, HEAD_LANES) * scale)

    @abstractmethod
    def score(self, memory: Memory, tile: Tile, block: Value) -> None:
        """Write the scores of POSITIONS positions. Any outside the tile's range are garbage."""

    def scale_weights(self, memory: Memory, tile: Tile, position: Value, weights: Value) -> Value:
        """What to multiply the stored values by, given their softmax weights."""
        return weights

    @abstractmethod
    def mix(self, memory: Memory, tile: Tile, mixed: Buffer, stride: int) -> None:
        """Stores each row's weighted values. No position outside the tile's range counts."""


class Cache(KeyValues):
    """Keys and values in the operand `cache`, which has a row for each POSITIONS positions."""

    @abstractmethod
    def write(self, memory: Memory, token: Value, head: Value, position: Value) -> None: ...


class FloatProducts(KeyValues):
    @abstractmethod
    def value_reader(
        self, memory: Memory, tile: Tile, block: Value, position: Value, column: Index, count: int
    ) -> Lanes:
        """Reads `count` of one position's values from `column`."""

    def mix(self, memory: Memory, tile: Tile, mixed: Buffer, stride: int) -> None:
        lanes = tile.isa.lanes
        for column, count in spans(self.values.size, tile.width):
            places = [
                [row * stride + column + part for part in range(0, count, lanes)]
                for row in range(tile.rows)
            ]
            sums = [[Var(const(0, F32[lanes])) for _ in row] for row in places]
            for block in loop(tile.start // POSITIONS * POSITIONS, tile.stop, POSITIONS):
                self._mix_block(memory, tile, sums, block, column, count)
            for row, totals in zip(places, sums, strict=True):
                for at, total in zip(row, totals, strict=True):
                    mixed.store(at, total.value)

    def _mix_block(
        self,
        memory: Memory,
        tile: Tile,
        sums: Sequence[Sequence[Var]],
        block: Value,
        column: Index,
        count: int,
    ) -> None:
        for n in loop(maximum(tile.start - block, 0), minimum(tile.stop - block, POSITIONS)):
            read = self.value_reader(memory, tile, block, n, column, count)
            tile.add_products(sums, tile.weights, block % SEGMENT + n, SEGMENT, read)


@dataclass(frozen=True)
class Rows(FloatProducts):
    """Keys and values as a projection leaves them. Best for one query, which reads each once."""

    def score(self, memory: Memory, tile: Tile, block: Value) -> None:
        keys, size, lanes = memory[self.keys.operand].view(F32), self.keys.size, HEAD_LANES
        for position in loop(block, minimum(block + POSITIONS, tile.stop)):
            at = self.keys.offset(position, tile.head)
            for line in range(0, size, CACHE_LINE // 4):
                keys.prefetch(at + (8 * self.keys.row_width + line))
                memory[self.values.operand].view(F32).prefetch(at + line)
            for row in range(tile.rows):
                total, query = const(0, F32[lanes]), tile.first + row * self.keys.padded_size
                for offset in range(0, size, lanes):
                    count = min(lanes, size - offset)
                    key = load_padded(keys, at + offset, count, lanes)
                    total = fma(load_padded(tile.queries, query + offset, count, lanes), key, total)
                tile.weights.store(position % SEGMENT + row * SEGMENT, reduce(total))

    def value_reader(
        self, memory: Memory, tile: Tile, block: Value, position: Value, column: Index, count: int
    ) -> Lanes:
        values, lanes = memory[self.values.operand].view(F32), tile.isa.lanes
        at = self.values.offset(block + position, tile.head) + column
        return lambda offset: load_padded(values, at + offset, min(lanes, count - offset), lanes)


def slab_index(head: Value, position: Value, heads: int, ring_rows: int | None) -> Value:
    row = position // POSITIONS
    return (row % ring_rows if ring_rows else row) * heads + head


@dataclass(frozen=True)
class CacheFormat:
    """A row holds a slab for each head: keys as [size][POSITIONS], values as [POSITIONS][size].

    When `is_integer`, they have 16 bits, and the slab ends with an f32 scale for each key and
    each value. Unlike f16, that cannot overflow.
    """

    heads: int
    size: int
    is_integer: bool
    ring_rows: int | None = None

    @property
    def element(self) -> Type:
        return I16 if self.is_integer else F32

    @property
    def code_words(self) -> int:
        return 2 * POSITIONS * self.size * self.element.bits // 32

    @property
    def slab_words(self) -> int:
        return self.code_words + (2 * POSITIONS if self.is_integer else 0)

    def _slab(self, head: Value, position: Value) -> Value:
        return slab_index(head, position, self.heads, self.ring_rows) * self.slab_words

    def keys(self, head: Value, position: Value) -> Value:
        """The offset, in elements, of the keys of the slab that holds `position`."""
        return self._slab(head, position) * (32 // self.element.bits)

    def values(self, head: Value, position: Value) -> Value:
        return self.keys(head, position) + POSITIONS * self.size

    def key_scale(self, head: Value, position: Value) -> Value:
        """An offset in words."""
        return self._slab(head, position) + self.code_words + position % POSITIONS

    def value_scale(self, head: Value, position: Value) -> Value:
        return self.key_scale(head, position) + POSITIONS


@dataclass(frozen=True)
class WideCache(FloatProducts, Cache):
    format: CacheFormat

    def _codes(self, memory: Memory) -> Buffer:
        return memory["cache"].view(self.format.element)

    def _reader(self, memory: Memory, tile: Tile, at: Value) -> Lanes:
        return lambda offset: self._codes(memory).load(at + offset, tile.isa.lanes).to(F32)

    def _prefetch(self, memory: Memory, tile: Tile, at: Value, count: int) -> None:
        for line in range(0, count, CACHE_LINE * 8 // self.format.element.bits):
            self._codes(memory).prefetch(at + line, tile.isa.prefetch_level)

    def score(self, memory: Memory, tile: Tile, block: Value) -> None:
        format, lanes = self.format, tile.isa.lanes
        if format.is_integer:
            scales = format.values(tile.head, block + POSITIONS) + POSITIONS * format.size
            self._prefetch(memory, tile, scales, 4 * POSITIONS)
        for column in loop(0, POSITIONS, tile.width):
            parts = range(tile.width // lanes)
            sums = [[Var(const(0, F32[lanes])) for _ in parts] for _ in range(tile.rows)]
            keys = format.keys(tile.head, block) + column
            for n in loop(0, self.keys.size):
                at, query = keys + n * POSITIONS, tile.first + n
                if tile.width == POSITIONS:
                    self._prefetch(memory, tile, at + POSITIONS * format.size, POSITIONS)
                read = self._reader(memory, tile, at)
                tile.add_products(sums, tile.queries, query, format.size, read)
            for row, totals in enumerate(sums):
                scores = join([total.value for total in totals])
                if format.is_integer:
                    scales = format.key_scale(tile.head, block) + column
                    scores *= memory["cache"].view(F32).load(scales, tile.width)
                tile.weights.store(block % SEGMENT + column + row * SEGMENT, scores)

    def scale_weights(self, memory: Memory, tile: Tile, position: Value, weights: Value) -> Value:
        if not self.format.is_integer:
            return weights
        at = self.format.value_scale(tile.head, position)
        scales = memory["cache"].view(F32).load(at, weights.type.lanes)
        return select(weights.eq(0), weights, weights * scales)

    def value_reader(
        self, memory: Memory, tile: Tile, block: Value, position: Value, column: Index, count: int
    ) -> Lanes:
        format, within = self.format, position * self.format.size + column
        if tile.width == POSITIONS:
            self._prefetch(
                memory, tile, format.keys(tile.head, block + SEGMENT) + within, POSITIONS
            )
        return self._reader(memory, tile, format.values(tile.head, block) + within)

    def write(self, memory: Memory, token: Value, head: Value, position: Value) -> None:
        format, codes, slot = self.format, self._codes(memory), position % POSITIONS
        staged = local_array(F32, format.size)
        self.keys.read(memory, token, head, staged, 0)
        encode = self._encoder(memory, staged, format.key_scale(head, position))
        for offset in loop(0, format.size, HEAD_LANES):
            keys = encode(staged.load(offset, HEAD_LANES))
            for n in range(HEAD_LANES):
                codes.store(format.keys(head, position) + (offset + n) * POSITIONS + slot, keys[n])
        self.values.read(memory, token, head, staged, 0)
        encode = self._encoder(memory, staged, format.value_scale(head, position))
        for offset in loop(0, format.size, HEAD_LANES):
            at = format.values(head, position) + slot * format.size + offset
            codes.store(at, encode(staged.load(offset, HEAD_LANES)))

    def _encoder(self, memory: Memory, staged: Buffer, scale: Value) -> Callable[[Value], Value]:
        """Store the staged head's scale, and give the function that makes its codes."""
        if not self.format.is_integer:
            return lambda values: values
        bits = Var(const(0, I32[HEAD_LANES]))
        for offset in loop(0, self.format.size, HEAD_LANES):
            bits.value = maximum(bits.value, magnitude_bits(staged.load(offset, HEAD_LANES)))
        largest = reduce(bits.value, maximum).bitcast(F32)
        memory["cache"].view(F32).store(scale, largest * (1 / _LARGEST_CODE))
        factor = inverse_step(largest, _LARGEST_CODE)
        return lambda values: round_to_int(values * factor).to(I16)


@dataclass(frozen=True)
class WriteCache(PerToken):
    cache: Cache
    heads: int

    def run(self, memory: Memory, extents: Extents) -> None:
        for token in self.tokens(extents):
            for head in loop(0, self.heads):
                self.cache.write(memory, token, head, extents["past"] + token)
