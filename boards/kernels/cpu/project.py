"""Matrix-vector and matrix products over the same packed weights, with fused epilogues.

Both add a token's blocks in the same order, so they give it the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import lcm

from ..builder import Buffer, Var, ceil_div, local_array, loop, when, workgroup_id
from ..interface import Columns
from ..launch import Extents, Memory, Program
from ..maths import activate
from ..values import F32, I8, I32, Index, Value, as_value, const, minimum
from .formats import TILE, Format, Record
from .isa import InstructionSet
from .rows import Row
from .vectors import CACHE_LINE, exp, join, load_padded, resize, split

# Smaller pieces even out the threads' finish, but each prepares the token again.
_LARGEST_PIECE_BYTES = 256 << 10
_TOKENS_PER_WORKGROUP = 64


@dataclass(frozen=True)
class Product(Program):
    """What both kernels share. A gated tile is 8 rows of the gate, then the same 8 of `up`."""

    isa: InstructionSet
    format: Format
    row: Row
    columns: Columns
    activation: str | None
    gated: bool

    @property
    def tile_outputs(self) -> int:
        return TILE // 2 if self.gated else TILE

    @property
    def tiles(self) -> int:
        return -(-self.columns.count // self.tile_outputs)

    @property
    def tile_bytes(self) -> int:
        return self.row.blocks * self.format.record_bytes

    @property
    def token_words(self) -> int:
        return self.row.blocks * self.format.input_words

    def finish(self, memory: Memory, totals: Value, token: Index, tile: Value) -> None:
        """Apply the epilogue to one tile of one token, and store it."""
        whole, rest = divmod(self.columns.count, self.tile_outputs)
        column = tile * self.tile_outputs + self.columns.first
        with when(tile < whole):
            self._store(memory, totals, token, column, self.tile_outputs)
        if rest:
            with when(tile.eq(whole)):
                self._store(memory, totals, token, column, rest)

    def _store(
        self, memory: Memory, totals: Value, token: Index, column: Value, count: int
    ) -> None:
        lanes, width = self.tile_outputs, self.columns.total
        at = column + token * width
        if "bias" in memory:
            bias, starts = memory["bias"].view(F32), range(0, TILE // lanes * width, width)
            totals += join([load_padded(bias, column + start, count, lanes) for start in starts])
        first, *up = split(totals, lanes)
        values = activate(self.activation, first, exp)
        values = resize(values * up[0] if up else values, count)
        if "residual" in memory:
            values += memory["residual"].view(F32).load(at, count)
        memory["y"].view(F32).store(at, values)


@dataclass(frozen=True)
class MatrixVector(Product):
    """One token. Every workgroup prepares it anew, which is cheaper than one more dispatch."""

    threads: int

    @property
    def _run_length(self) -> int:
        """The tiles of a workgroup. It reads them in long streams, which prefetchers follow."""
        rounds = -(-self.tiles * self.tile_bytes // (self.threads * _LARGEST_PIECE_BYTES))
        return -(-self.tiles // (self.threads * rounds))

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [ceil_div(self.tiles, self._run_length)]

    def run(self, memory: Memory, extents: Extents) -> None:
        format, streaming, weights = self.format, self.isa.streaming, memory["weights"].view(I8)
        first, words = workgroup_id(0) * self._run_length, local_array(I32, self.token_words)
        # Another core wrote `x`, and nothing has read the rest since the last token.
        for name in ("x", "norm_weight", "norm_bias"):
            if name in memory:
                for line in loop(0, 4 * self.row.width, CACHE_LINE):
                    memory[name].view(I8).prefetch(line)
        length = -(-self._run_length // streaming.streams)
        last = minimum(first + self._run_length, self.tiles)
        for tile in loop(first, last, length):
            for line in loop(0, streaming.ahead, CACHE_LINE):
                weights.prefetch(tile * self.tile_bytes + line, streaming.level)
        self.row.prepare(format, memory, 0, words, 0)
        for leader in loop(first, minimum(first + length, last)):
            count = as_value(ceil_div(last - leader, length) if streaming.streams > 1 else 1)
            totals = self.multiply_tiles(weights, words, count, lambda n: leader + n * length)  # noqa: B023
            for n in loop(0, count):
                self.finish(memory, totals.load(n * TILE, TILE), 0, leader + n * length)

    def multiply_tiles(
        self, weights: Buffer, words: Buffer, count: Value, tile_of: Callable[[Value], Value]
    ) -> Buffer:
        """Returns the totals of up to `streams` tiles, which it reads side by side."""
        format, streaming = self.format, self.isa.streaming
        totals = local_array(F32, streaming.streams * TILE)
        totals.store(0, const(0, F32[streaming.streams * TILE]))
        for block in loop(0, self.row.blocks):
            for n in loop(0, count):
                start = tile_of(n) * self.tile_bytes + block * format.record_bytes
                [term] = format.multiply(
                    [Record(weights, start, streaming)], words, [block * format.input_words]
                )
                totals.store(n * TILE, term.added_to(totals.load(n * TILE, TILE)))
        return totals


@dataclass(frozen=True)
class MatrixProduct(Product):
    """Prepared tokens. A tile stays in the first-level cache while they pass over it."""

    @property
    def _tiles_per_workgroup(self) -> int:
        """An even number, so that no two workgroups of a gated product share a cache line."""
        return lcm(2, self.isa.tiles)

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [
            ceil_div(self.tiles, self._tiles_per_workgroup),
            ceil_div(extents["tokens"], _TOKENS_PER_WORKGROUP),
        ]

    def run(self, memory: Memory, extents: Extents) -> None:
        first_tile = workgroup_id(0) * self._tiles_per_workgroup
        last_tile = minimum(first_tile + self._tiles_per_workgroup, self.tiles)
        start = workgroup_id(1) * _TOKENS_PER_WORKGROUP
        stop = minimum(start + _TOKENS_PER_WORKGROUP, extents["tokens"])
        share = self._share_ahead(stop - start)
        for tile in loop(first_tile, last_tile, self.isa.tiles):
            for first in loop(start, stop, self.isa.tokens):
                self._multiply(memory, tile, first, stop, share)

    def _share_ahead(self, tokens: Value) -> Index:
        """How many bytes of each record of the next tiles one pass over these tiles fetches.

        A short prompt has few passes, so each must fetch more or the product waits for memory.
        """
        if self.isa.tokens <= 2:  # Then even a short prompt has many.
            return CACHE_LINE
        passes = as_value(ceil_div(tokens, self.isa.tokens))
        lines = ceil_div(self.format.record_bytes, CACHE_LINE)
        return (passes + (lines - 1)) // passes * CACHE_LINE

    def _multiply(
        self, memory: Memory, tile: Value, first: Value, stop: Value, share: Index
    ) -> None:
        format, count, group = self.format, self.isa.tokens, self.isa.tiles
        weights, words = memory["weights"].view(I8), memory["prepared"].view(I32)
        totals = [Var(const(0, F32[TILE])) for _ in range(group * count)]
        starts = [minimum(tile + n, self.tiles - 1) * self.tile_bytes for n in range(group)]
        rows = [minimum(first + n, stop - 1) * self.token_words for n in range(count)]
        ahead = group * self.tile_bytes + first // count * share % format.record_bytes
        for block in loop(0, self.row.blocks):
            records = [Record(weights, start + block * format.record_bytes) for start in starts]
            for line in loop(0, share, CACHE_LINE):
                for record in records:
                    weights.prefetch(record.start + ahead + line, self.isa.prefetch_level)
            blocks = [row + block * format.input_words for row in rows]
            terms = format.multiply(records, words, blocks)
            for total, term in zip(totals, terms, strict=True):
                total.value = term.added_to(total.value)
        done = _stored(totals)
        for n in loop(0, minimum(group, self.tiles - tile)):
            for token in loop(0, minimum(count, stop - first)):
                self.finish(
                    memory, done.load((n * count + token) * TILE, TILE), first + token, tile + n
                )


def _stored(totals: Sequence[Var]) -> Buffer:
    """In memory, so that one copy of the epilogue can loop over them."""
    done = local_array(F32, len(totals) * TILE)
    for n, total in enumerate(totals):
        done.store(n * TILE, total.value)
    return done
