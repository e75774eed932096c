"""Attention, a segment of positions at a time, so that its scratch memory stays small.

Each segment gives a query a summary: its weighted values, its largest score, and the sum of its
weights. Summaries are merged in order. Segments start at fixed positions and a hidden position adds
exactly zero, so a query gets the same bits whichever others share its tile, and whichever thread
makes a summary.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import gcd

from ..builder import Buffer, Var, ceil_div, local_array, loop, when, workgroup_id
from ..launch import Extents, Memory, Program
from ..maths import soft_cap
from ..values import F32, I32, Index, Value, const, fma, maximum, minimum, select, vector
from .heads import HEAD_LANES, Heads
from .isa import InstructionSet
from .keyvalues import POSITIONS, SEGMENT, Cache, KeyValues, Tile
from .vectors import exp, reduce, spans

LARGEST_HEAD = 512

_LOWEST = -3e38
_LANES = 16
_TILES_PER_WORKGROUP = 4
_QUERY_VALUES_PER_WORKGROUP = 3 * LARGEST_HEAD


@dataclass(frozen=True)
class Summaries:
    """The layout of a summary: a head of values, the peak, the total, and padding."""

    head: Heads

    @property
    def words(self) -> int:
        return self.head.padded_size + _LANES

    def clear(self, summaries: Buffer, at: Index) -> None:
        for offset in loop(at, at + self.words, _LANES):
            summaries.store(offset, const(0, F32[_LANES]))
        summaries.store(at + self.head.padded_size, const(_LOWEST, F32))

    def merge(self, merged: Buffer, at: Index, later: Buffer, later_at: Value) -> None:
        size = self.head.padded_size
        peaks = merged.load(at + size), later.load(later_at + size)
        peak = maximum(*peaks)
        factors = exp(vector([*peaks, *peaks]) - peak)
        for offset in loop(0, size, HEAD_LANES):
            earlier = merged.load(at + offset, HEAD_LANES) * factors[0]
            merged.store(
                at + offset, fma(later.load(later_at + offset, HEAD_LANES), factors[1], earlier)
            )
        earlier = merged.load(at + size + 1) * factors[0]
        merged.store(at + size + 1, fma(later.load(later_at + size + 1), factors[1], earlier))
        merged.store(at + size, peak)

    def finish(self, merged: Buffer, at: Index, y: Buffer, head: Value) -> None:
        # The largest weight is 1, so a smaller total means that the query saw no key.
        factor = 1.0 / maximum(0.5, merged.load(at + self.head.padded_size + 1))
        for offset, count in spans(self.head.size, HEAD_LANES):
            y.store(head * self.head.size + offset, merged.load(at + offset, count) * factor)


@dataclass(frozen=True)
class Attention(Program):
    """Takes the extents `tokens` and `keys`. Query i stands at position keys - tokens + i.

    A workgroup has the queries of one key head: those of one token, then of the next.
    """

    isa: InstructionSet
    queries: Heads
    source: KeyValues
    heads: int
    kv_heads: int
    scale: float
    window: int
    """How far back a query sees, itself included; 0 is no limit."""
    ahead: int | None
    """How far ahead it sees; None is no limit."""
    softcap: float = field(default=0, kw_only=True)

    @property
    def summaries(self) -> Summaries:
        return Summaries(self.queries)

    @property
    def _group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def _tile_rows(self) -> int:
        fit = _QUERY_VALUES_PER_WORKGROUP // self.queries.padded_size
        return min(self.source.most_queries(self.isa), fit)

    @property
    def _slots(self) -> int:
        """The queries of a workgroup."""
        fit = _QUERY_VALUES_PER_WORKGROUP // (self._tile_rows * self.queries.padded_size)
        return self._tile_rows * min(_TILES_PER_WORKGROUP, fit)

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [ceil_div(extents["tokens"] * self._group, self._slots), self.kv_heads]

    def _live_slots(self, extents: Extents) -> Value:
        return minimum(extents["tokens"] * self._group - workgroup_id(0) * self._slots, self._slots)

    def _row(self, extents: Extents, slot: Index) -> tuple[Value, Value]:
        """A slot's token and head. Slots past the last query repeat it."""
        row = minimum(workgroup_id(0) * self._slots + slot, extents["tokens"] * self._group - 1)
        return row // self._group, workgroup_id(1) * self._group + row % self._group

    def _visible(self, extents: Extents, slot: Index) -> tuple[Value, Value]:
        keys = extents["keys"]
        after = keys - extents["tokens"] + self._row(extents, slot)[0] + 1
        start = maximum(after - self.window, 0) if self.window else const(0)
        return start, keys if self.ahead is None else minimum(after + self.ahead, keys)

    def _read_queries(self, memory: Memory, extents: Extents) -> Buffer:
        words = self.source.query_words
        head = local_array(F32, self.queries.padded_size)
        queries = local_array(self.source.query_element, self._slots * words)
        for slot in loop(0, ceil_div(self._live_slots(extents), self._tile_rows) * self._tile_rows):
            self.queries.read(memory, *self._row(extents, slot), head, 0)
            self.source.store_query(head, self.scale, queries, slot * words)
        return queries

    def _summarise(
        self, memory: Memory, extents: Extents, queries: Buffer, segment: Value
    ) -> Iterator[tuple[Value, Buffer, Value]]:
        """Gives each slot that may see the segment, and where its summary is."""
        rows, words, live = self._tile_rows, self.summaries.words, self._live_slots(extents)
        weights, summaries = local_array(F32, rows * SEGMENT), local_array(F32, rows * words)
        for slot in loop(0, live, rows):
            start = maximum(segment, self._visible(extents, slot)[0])
            stop = minimum(segment + SEGMENT, self._visible(extents, slot + rows - 1)[1])
            first = slot * self.source.query_words
            tile = Tile(self.isa, rows, workgroup_id(1), start, stop, queries, first, weights)
            with when(start < stop):
                for block in loop(start // POSITIONS * POSITIONS, stop, POSITIONS):
                    self.source.score(memory, tile, block)
                for row in loop(0, rows):
                    self.summaries.clear(summaries, row * words)
                    peak = self._mask(tile, row, *self._visible(extents, slot + row))
                    at = row * words + self.queries.padded_size
                    summaries.store(at, peak)
                    summaries.store(at + 1, self._weigh(memory, tile, row, peak))
                self.source.mix(memory, tile, summaries, words)
                for row in loop(0, minimum(rows, live - slot)):
                    yield slot + row, summaries, row * words

    def _positions(self, tile: Tile) -> Iterator[Value]:
        return loop(
            tile.start // POSITIONS * POSITIONS, ceil_div(tile.stop, POSITIONS) * POSITIONS, _LANES
        )

    def _mask(self, tile: Tile, row: Value, start: Value, stop: Value) -> Value:
        """Hides the scores outside start..stop, and returns the largest of the rest."""
        peak = Var(const(_LOWEST, F32[_LANES]))
        for position in self._positions(tile):
            at = row * SEGMENT + position % SEGMENT
            positions = const(range(_LANES), I32[_LANES]) + position.to(I32)
            visible = positions < stop.to(I32)
            if self.window:
                visible &= positions >= start.to(I32)
            scores = tile.weights.load(at, _LANES)
            if self.softcap:
                scores = soft_cap(scores, self.softcap, exp)
            scores = select(visible, scores, float("-inf"))
            tile.weights.store(at, scores)
            peak.value = maximum(scores, peak.value)
        return reduce(peak.value, maximum)

    def _weigh(self, memory: Memory, tile: Tile, row: Value, peak: Value) -> Value:
        """Turns a row's scores into weights, and returns their sum."""
        total = Var(const(0, F32[_LANES]))
        for position in self._positions(tile):
            at = row * SEGMENT + position % SEGMENT
            weights = exp(tile.weights.load(at, _LANES) - peak)
            total.value += weights
            tile.weights.store(at, self.source.scale_weights(memory, tile, position, weights))
        return reduce(total.value)


class Attend(Attention):
    """Takes any number of tokens, and merges each summary as it is made."""

    def run(self, memory: Memory, extents: Extents) -> None:
        summaries, live = self.summaries, self._live_slots(extents)
        queries = self._read_queries(memory, extents)
        merged = local_array(F32, self._slots * summaries.words)
        for slot in loop(0, live):
            summaries.clear(merged, slot * summaries.words)
        first = self._visible(extents, 0)[0] // SEGMENT * SEGMENT
        for segment in loop(first, self._visible(extents, live - 1)[1], SEGMENT):
            for slot, later, at in self._summarise(memory, extents, queries, segment):
                summaries.merge(merged, slot * summaries.words, later, at)
        for slot in loop(0, live):
            token, head = self._row(extents, slot)
            summaries.finish(
                merged, slot * summaries.words, memory["y"].view(F32), token * self.heads + head
            )


def _segments(keys: Value, window: int) -> tuple[Index, Index]:
    """Returns the first segment that the last position sees, and how many it does."""
    first = maximum(keys - window, 0) // SEGMENT if window else const(0)
    return first, ceil_div(keys, SEGMENT) - first


@dataclass(frozen=True)
class Summarise(Attention):
    """Shares one token's segments among threads."""

    threads: int
    writes: bool = True
    """Whether it first adds the token's key and value to the cache, if there is one."""

    @property
    def _tile_rows(self) -> int:
        return -(-self._group // -(-self._group // super()._tile_rows))

    def _ways(self, extents: Extents) -> Value:
        count = _segments(extents["keys"], self.window)[1]
        return minimum(count, self.threads // gcd(self.threads, self.kv_heads))

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [*super().workgroups(extents), self._ways(extents)]

    def run(self, memory: Memory, extents: Extents) -> None:
        first, count = _segments(extents["keys"], self.window)
        way, ways, words = workgroup_id(2), self._ways(extents), self.summaries.words
        if self.writes and isinstance(self.source, Cache):
            # Workgroups that share a key head all store the same bytes.
            with when((way + 1).eq(ways)):
                self.source.write(memory, const(0), workgroup_id(1), extents["keys"] - 1)
        queries = self._read_queries(memory, extents)
        for index in loop(way * count // ways, (way + 1) * count // ways):
            for slot, made, at in self._summarise(
                memory, extents, queries, (index + first) * SEGMENT
            ):
                place = (index * self.heads + self._row(extents, slot)[1]) * words
                for offset in loop(0, words, _LANES):
                    memory["summaries"].view(F32).store(
                        place + offset, made.load(at + offset, _LANES)
                    )


@dataclass(frozen=True)
class MergeSummaries(Program):
    """Finishes what `Summarise` began. It is too little work to share out."""

    summaries: Summaries
    heads: int
    window: int

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [1]

    def run(self, memory: Memory, extents: Extents) -> None:
        summaries, made = self.summaries, memory["summaries"].view(F32)
        merged = local_array(F32, summaries.words)
        for head in loop(0, self.heads):
            summaries.clear(merged, 0)
            for index in loop(0, _segments(extents["keys"], self.window)[1]):
                summaries.merge(merged, 0, made, (index * self.heads + head) * summaries.words)
            summaries.finish(merged, 0, memory["y"].view(F32), head)
