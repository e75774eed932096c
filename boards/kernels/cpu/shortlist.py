"""The second stage of a two-stage head: finding the best tiles of an estimate, and scoring them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..builder import Buffer, Var, ceil_div, local_array, loop, when, workgroup_id
from ..launch import Extents, Memory, Program
from ..values import F32, I8, I32, INDEX, Index, Value, const, maximum, minimum, select
from .formats import TILE
from .project import MatrixVector
from .vectors import CACHE_LINE, reduce, resize, spans

_LANES = 16
_LOWEST_RANK = -(2**31)
_LOWEST_LOGIT = -3e38


@dataclass(frozen=True)
class ChooseTiles(Program):
    """Lists, for each token and in rising order, the `count` tiles with the largest estimates."""

    width: int
    count: int

    @property
    def tiles(self) -> int:
        return -(-self.width // TILE)

    @property
    def padded_tiles(self) -> int:
        return -(-self.tiles // _LANES) * _LANES

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        token, ranks = workgroup_id(0), memory["ranks"].view(I32)
        first = token * self.padded_tiles
        self._rank(memory["estimates"].view(F32), token, ranks, first)
        # Bit by bit, the largest rank that `count` tiles reach. The first sum wraps round to 0.
        least = Var(const(_LOWEST_RANK, I32))
        for bit in loop(0, 32):
            tried = least.value + (const(1, I32) << (31 - bit).to(I32))
            is_reached = self._above(ranks, first, tried - 1) >= self.count
            least.value = select(is_reached, tried, least.value)
        ties = Var(self.count - self._above(ranks, first, least.value))
        place = Var(token * self.count)
        for tile in loop(0, self.tiles):
            rank = ranks.load(first + tile)
            with when((rank > least.value) | (rank.eq(least.value) & (ties.value > 0))):
                memory["tiles"].view(I32).store(place.value, tile.to(I32))
                place.value += 1
                ties.value -= select(rank.eq(least.value), const(1, I32), 0)

    def _rank(self, estimates: Buffer, token: Value, ranks: Buffer, first: Value) -> None:
        """Stores each tile's largest estimate as an integer that sorts alike, even for a NaN."""
        ranks.store(first + (self.padded_tiles - _LANES), const(_LOWEST_RANK, I32[_LANES]))
        for offset, count in spans(self.width, TILE):
            values = resize(estimates.load(token * self.width + offset, count), TILE, _LOWEST_LOGIT)
            bits = reduce(values, maximum).bitcast(I32)
            ranks.store(first + offset // TILE, bits ^ ((bits >> 31) & 0x7FFFFFFF))

    def _above(self, ranks: Buffer, first: Value, rank: Value) -> Value:
        counts = Var(const(0, I32[_LANES]))
        for at in loop(first, first + self.padded_tiles, _LANES):
            counts.value += select(ranks.load(at, _LANES) > rank, const(1, I32), 0)
        return reduce(counts.value)


@dataclass(frozen=True)
class ScoreTiles(MatrixVector):
    """Computes the listed tiles' logits, with the very bits that the whole product gives them."""

    count: int

    @property
    def _share(self) -> int:
        return -(-self.count // self.threads)

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [ceil_div(self.count, self._share), extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        token, weights = workgroup_id(1), memory["weights"].view(I8)
        words, first = local_array(I32, self.token_words), workgroup_id(0) * self._share
        self.row.prepare(self.format, memory, token, words, 0)
        streaming, stop = self.isa.streaming, minimum(first + self._share, self.count)
        for place in loop(token * self.count + first, token * self.count + stop, streaming.streams):
            count = minimum(token * self.count + stop - place, streaming.streams)
            self._score(memory, weights, words, place, count)

    def _score(
        self, memory: Memory, weights: Buffer, words: Buffer, place: Value, count: Value
    ) -> None:
        def tile_of(n: Value) -> Value:
            return memory["tiles"].view(I32).load(place + n).to(INDEX)

        for n in loop(0, count):
            for line in loop(0, self.isa.streaming.ahead, CACHE_LINE):
                weights.prefetch(tile_of(n) * self.tile_bytes + line, self.isa.streaming.level)
        totals = self.multiply_tiles(weights, words, count, tile_of)
        for n in loop(0, count):
            rows = const(range(TILE), I32[TILE]) + (tile_of(n) * TILE).to(I32)
            logits = select(rows < self.columns.count, totals.load(n * TILE, TILE), _LOWEST_LOGIT)
            memory["y"].view(F32).store((place + n) * TILE, logits)
