"""Attention with a running softmax, so that its scratch memory does not grow with the position.

Segments start at fixed positions and a hidden position adds exactly zero, so a query gets the
same bits whichever others share its tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..builder import Buffer, Var, ceil_div, local_array, loop, when, workgroup_id
from ..launch import Extents, Memory, Program
from ..values import F32, I32, Index, Value, const, maximum, minimum, select
from .heads import HEAD_LANES, Heads
from .isa import InstructionSet
from .keyvalues import POSITIONS, SEGMENT, Cache, KeyValues, Tile
from .vectors import exp, reduce, spans

LARGEST_HEAD = 512

_LOWEST = -3e38
_LANES = 16
_TILE_ROWS = 6
_TILES_PER_WORKGROUP = 4
_QUERY_VALUES_PER_WORKGROUP = _TILE_ROWS * LARGEST_HEAD


@dataclass(frozen=True)
class Scratch:
    """A workgroup's state, with a row for each of its queries."""

    queries: Buffer
    mixed: Buffer
    peaks: Buffer
    totals: Buffer


@dataclass(frozen=True)
class Attend(Program):
    """Takes the extents `tokens` and `keys`. Query i stands at position keys - tokens + i."""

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
    single_token_threads: int | None = None
    """Set for one token, whose heads are shared out and whose key and value are still to write."""

    @property
    def _most_rows(self) -> int:
        return min(_TILE_ROWS, self.isa.accumulators // 2)

    @property
    def _share(self) -> int:
        """The heads of a workgroup. All read one key head, so more of them save memory traffic."""
        group = self.heads // self.kv_heads
        if self.single_token_threads is None:
            return group
        most = max(1, min(self._most_rows, self.heads // self.single_token_threads))
        return max(share for share in range(1, most + 1) if group % share == 0)

    @property
    def _tile_rows(self) -> int:
        return self._share if self.single_token_threads else self._most_rows

    @property
    def _slots(self) -> int:
        """The queries of a workgroup: its heads of one token, then of the next."""
        fit = _QUERY_VALUES_PER_WORKGROUP // (self._tile_rows * self.queries.padded_size)
        return self._tile_rows * (
            1 if self.single_token_threads else min(_TILES_PER_WORKGROUP, fit)
        )

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [ceil_div(extents["tokens"] * self._share, self._slots), self.heads // self._share]

    def _row(self, extents: Extents, slot: Index) -> tuple[Value, Value]:
        """A slot's token and head. Slots past the last query repeat it."""
        row = minimum(workgroup_id(0) * self._slots + slot, extents["tokens"] * self._share - 1)
        return row // self._share, workgroup_id(1) * self._share + row % self._share

    def _visible(self, extents: Extents, slot: Index) -> tuple[Value, Value]:
        keys = extents["keys"]
        after = keys - extents["tokens"] + self._row(extents, slot)[0] + 1
        start = maximum(after - self.window, 0) if self.window else const(0)
        return start, keys if self.ahead is None else minimum(after + self.ahead, keys)

    def run(self, memory: Memory, extents: Extents) -> None:
        kv_head = workgroup_id(1) * self._share // (self.heads // self.kv_heads)
        if self.single_token_threads and isinstance(self.source, Cache):
            # Workgroups that share a key head all store the same bytes.
            self.source.write(memory, const(0), kv_head, extents["keys"] - 1)
        scratch, rows = self._start(memory, extents), self._tile_rows
        weights = local_array(F32, rows * SEGMENT)
        live = minimum(extents["tokens"] * self._share - workgroup_id(0) * self._slots, self._slots)
        first_segment = self._visible(extents, 0)[0] // SEGMENT * SEGMENT
        for segment in loop(first_segment, self._visible(extents, live - 1)[1], SEGMENT):
            for slot in loop(0, live, rows):
                start = maximum(segment, self._visible(extents, slot)[0])
                stop = minimum(segment + SEGMENT, self._visible(extents, slot + rows - 1)[1])
                first = slot * self.queries.padded_size
                tile = Tile(self.isa, rows, kv_head, start, stop, scratch.queries, first, weights)
                with when(start < stop):
                    for block in loop(start // POSITIONS * POSITIONS, stop, POSITIONS):
                        self.source.score(memory, tile, block)
                    for row in loop(0, rows):
                        peak = self._mask(tile, row, *self._visible(extents, slot + row))
                        self._weigh(memory, tile, scratch, row, slot + row, peak)
                    self.source.mix(memory, tile, scratch.mixed)
        for slot in loop(0, live):
            self._finish(memory, extents, scratch, slot)

    def _start(self, memory: Memory, extents: Extents) -> Scratch:
        size = self.queries.padded_size
        scratch = Scratch(*(local_array(F32, self._slots * n) for n in (size, size, 1, _LANES)))
        for slot in loop(0, self._slots):
            self.queries.read(memory, *self._row(extents, slot), scratch.queries, slot * size)
            for at in loop(slot * size, (slot + 1) * size, HEAD_LANES):
                scratch.queries.store(at, scratch.queries.load(at, HEAD_LANES) * self.scale)
                scratch.mixed.store(at, const(0, F32[HEAD_LANES]))
            scratch.peaks.store(slot, const(_LOWEST, F32))
            scratch.totals.store(slot * _LANES, const(0, F32[_LANES]))
        return scratch

    def _mask(self, tile: Tile, row: Value, start: Value, stop: Value) -> Value:
        """Hide the scores outside start..stop, and give the largest of the rest."""
        peak = Var(const(_LOWEST, F32[_LANES]))
        for position in loop(tile.start // _LANES * _LANES, tile.stop, _LANES):
            at = row * SEGMENT + position % SEGMENT
            positions = const(range(_LANES), I32[_LANES]) + position.to(I32)
            visible = positions < stop.to(I32)
            if self.window:
                visible &= positions >= start.to(I32)
            scores = select(visible, tile.weights.load(at, _LANES), float("-inf"))
            tile.weights.store(at, scores)
            peak.value = maximum(scores, peak.value)
        return reduce(peak.value, maximum)

    def _weigh(
        self, memory: Memory, tile: Tile, scratch: Scratch, row: Value, slot: Value, peak: Value
    ) -> None:
        """Turn a row's scores into weights, and shrink what earlier segments gave to match."""
        size, earlier = self.queries.padded_size, scratch.peaks.load(slot)
        total = Var(scratch.totals.load(slot * _LANES, _LANES))
        with when(peak > earlier):
            shrink = exp((earlier - peak).splat(4))[0]
            total.value *= shrink
            for at in loop(slot * size, (slot + 1) * size, HEAD_LANES):
                scratch.mixed.store(at, scratch.mixed.load(at, HEAD_LANES) * shrink)
        peak = maximum(peak, earlier)
        scratch.peaks.store(slot, peak)
        for position in loop(tile.start // _LANES * _LANES, tile.stop, _LANES):
            at = row * SEGMENT + position % SEGMENT
            weights = exp(tile.weights.load(at, _LANES) - peak)
            total.value += weights
            tile.weights.store(at, self.source.scale_weights(memory, tile, position, weights))
        scratch.totals.store(slot * _LANES, total.value)

    def _finish(self, memory: Memory, extents: Extents, scratch: Scratch, slot: Value) -> None:
        token, head = self._row(extents, slot)
        # The largest weight is 1, so a smaller total means that the query saw no key.
        factor = 1.0 / maximum(0.5, reduce(scratch.totals.load(slot * _LANES, _LANES)))
        for offset, count in spans(self.queries.size, HEAD_LANES):
            values = scratch.mixed.load(slot * self.queries.padded_size + offset, count)
            at = (token * self.heads + head) * self.queries.size + offset
            memory["y"].view(F32).store(at, values * factor)
