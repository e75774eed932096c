"""A cache of 8-bit keys and values, which attention multiplies as a product does weights.

export/quantize/narrow_cache.py decides whether a model can bear it, and says how it rounds.
"""

from dataclasses import dataclass
from typing import ClassVar

from ....export.formats import BLOCK
from ..builder import Buffer, Var, local_array, loop
from ..launch import Memory
from ..maths import inverse_step, magnitude_bits
from ..values import F32, I8, I32, Type, Value, const, fma, maximum, select
from .formats import TILE, Quantized, Record, quantise
from .isa import InstructionSet, Streaming
from .keyvalues import POSITIONS, SEGMENT, Cache, Tile, slab_index
from .vectors import reduce, round_to_int


@dataclass(frozen=True)
class NarrowFormat:
    """A row holds a slab for each head. Sizes and offsets are in bytes.

    A slab's keys are a matrix whose rows are positions, with f32 scales. Its values are one whose
    columns are positions, and each position's scale follows them.
    """

    isa: InstructionSet
    heads: int
    size: int
    ring_rows: int | None

    @property
    def keys(self) -> Quantized:
        return Quantized(self.isa, self.isa.q8, 8, F32)

    @property
    def values(self) -> Quantized:
        return Quantized(self.isa, self.isa.q8, 8, None)

    @property
    def key_tile_bytes(self) -> int:
        return self.size // BLOCK * self.keys.record_bytes

    @property
    def values_start(self) -> int:
        return POSITIONS // TILE * self.key_tile_bytes

    @property
    def scales_start(self) -> int:
        return self.values_start + self.size // TILE * self.values.record_bytes

    @property
    def slab_words(self) -> int:
        return self.scales_start // 4 + POSITIONS

    def slab(self, head: Value, position: Value) -> Value:
        return slab_index(head, position, self.heads, self.ring_rows) * (4 * self.slab_words)

    def value_scale(self, head: Value, position: Value) -> Value:
        """An offset in words."""
        return (self.slab(head, position) + self.scales_start) // 4 + position % POSITIONS


def _hadamard(block: Value) -> Value:
    """Spreads a block's few large values over all of it. A dot product of two grows BLOCK times."""
    for stride in (1 << step for step in range(BLOCK.bit_length() - 1)):
        signs = const([-1.0 if lane & stride else 1.0 for lane in range(BLOCK)], F32[BLOCK])
        block = fma(block, signs, block.shuffle([lane ^ stride for lane in range(BLOCK)]))
    return block


@dataclass(frozen=True)
class NarrowCache(Cache):
    format: NarrowFormat
    query_element: ClassVar[Type] = I32

    @property
    def query_words(self) -> int:
        return self.format.size // BLOCK * self.format.keys.input_words

    def most_queries(self, isa: InstructionSet) -> int:
        return isa.queries

    def store_query(self, head: Buffer, scale: float, queries: Buffer, at: Value) -> None:
        keys = self.format.keys
        for block in loop(0, self.format.size // BLOCK):
            spread = _hadamard(head.load(block * BLOCK, BLOCK) * (scale / BLOCK))
            keys.prepare(spread, queries, at + block * keys.input_words)

    def _record(self, memory: Memory, start: Value, ahead: int) -> Record:
        return Record(
            memory["cache"].view(I8), start, Streaming(ahead, self.format.isa.prefetch_level)
        )

    def score(self, memory: Memory, tile: Tile, block: Value) -> None:
        format, keys = self.format, self.format.keys
        for half in loop(0, POSITIONS // TILE):
            start = format.slab(tile.head, block) + half * format.key_tile_bytes
            totals = [Var(const(0, F32[TILE])) for _ in range(tile.rows)]
            for n in loop(0, format.size // BLOCK):
                # Reading the keys fetches the slab's values.
                record = self._record(memory, start + n * keys.record_bytes, format.values_start)
                first = tile.first + n * keys.input_words
                queries = [first + row * self.query_words for row in range(tile.rows)]
                for total, term in zip(
                    totals, keys.multiply([record], tile.queries, queries), strict=True
                ):
                    total.value = term.added_to(total.value)
            for row, total in enumerate(totals):
                tile.weights.store(block % SEGMENT + half * TILE + row * SEGMENT, total.value)

    def scale_weights(self, memory: Memory, tile: Tile, position: Value, weights: Value) -> Value:
        at = self.format.value_scale(tile.head, position)
        scales = memory["cache"].view(F32).load(at, weights.type.lanes)
        return select(weights.eq(0), weights, weights * scales)

    def mix(self, memory: Memory, tile: Tile, mixed: Buffer, stride: int) -> None:
        format, values = self.format, self.format.values
        prepared = local_array(I32, tile.rows * values.input_words)
        inputs = [row * values.input_words for row in range(tile.rows)]
        # Reading the values fetches the keys of the next segment.
        ahead = SEGMENT // POSITIONS * format.heads * 4 * format.slab_words - format.values_start
        for block in loop(tile.start // POSITIONS * POSITIONS, tile.stop, POSITIONS):
            for row in loop(0, tile.rows):
                weights = tile.weights.load(row * SEGMENT + block % SEGMENT, POSITIONS)
                values.prepare(weights, prepared, row * values.input_words)
            start = format.slab(tile.head, block) + format.values_start
            for n in loop(0, format.size // TILE):
                record = self._record(memory, start + n * values.record_bytes, ahead)
                for place, term in enumerate(values.multiply([record], prepared, inputs)):
                    at = n * TILE + place * stride
                    mixed.store(at, term.added_to(mixed.load(at, TILE)))

    def write(self, memory: Memory, token: Value, head: Value, position: Value) -> None:
        staged = local_array(F32, self.format.size)
        self.keys.read(memory, token, head, staged, 0)
        self._write_key(memory, staged, head, position)
        self.values.read(memory, token, head, staged, 0)
        self._write_value(memory, staged, head, position)

    def _write_key(self, memory: Memory, key: Buffer, head: Value, position: Value) -> None:
        format, keys, row = self.format, self.format.keys, position % TILE
        start = format.slab(head, position) + position % POSITIONS // TILE * format.key_tile_bytes
        for block in loop(0, format.size // BLOCK):
            codes, scale = quantise(_hadamard(key.load(block * BLOCK, BLOCK)), 8)
            stored, record = (codes + keys.zero).to(I8), start + block * keys.record_bytes
            memory["cache"].view(F32).store(record // 4 + row, scale)
            for column in range(0, BLOCK, group := keys.dot.group):
                at = record + row * group + (keys.scale_bytes + column * TILE)
                memory["cache"].view(I8).store(at, stored.shuffle(range(column, column + group)))

    def _write_value(self, memory: Memory, value: Buffer, head: Value, position: Value) -> None:
        format, values, column = self.format, self.format.values, position % POSITIONS
        bits = Var(const(0, I32[TILE]))
        for offset in loop(0, format.size, TILE):
            bits.value = maximum(bits.value, magnitude_bits(value.load(offset, TILE)))
        largest, group = reduce(bits.value, maximum).bitcast(F32), values.dot.group
        memory["cache"].view(F32).store(format.value_scale(head, position), largest * (1 / 127))
        start = format.slab(head, position) + format.values_start
        start += column // group * (TILE * group) + column % group
        for n in loop(0, format.size // TILE):
            codes = round_to_int(value.load(n * TILE, TILE) * inverse_step(largest, 127))
            stored = (codes + values.zero).to(I8)
            for row in range(TILE):
                at = start + n * values.record_bytes + row * group
                memory["cache"].view(I8).store(at, stored[row])
