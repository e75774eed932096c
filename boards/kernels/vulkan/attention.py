"""Attention with a running softmax, so that no scores are stored and memory does not grow.

A workgroup takes one head of one query. It splits into streams of a few lanes: each stream takes
every nth key, and each of its lanes up to 16 values of the head, or 32 of a very large one. Streams
count from the query's first visible key, so the sums do not depend on how a sequence was cut into
chunks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..builder import Var, loop, workgroup_id
from ..launch import Extents, Memory
from ..maths import soft_cap
from ..values import F32, Index, Value, as_value, const, fma, maximum, minimum, select
from .cache import OCTET, Cache
from .formats import Block
from .rows import Rows, quad_count
from .shader import (
    MOST_THREADS,
    TEAM,
    Shader,
    across_lanes,
    barrier,
    elements,
    exp,
    shared_array,
    thread_id,
)

_LANE_OCTETS = 2
_BAND = TEAM * _LANE_OCTETS * OCTET
"""The values of a head that shared memory holds at once for every stream."""
LARGEST_HEAD = 2 * _BAND

_STREAMS = 16
# Finite, because drivers need not honour infinities.
_LOWEST = -1e30


@dataclass(frozen=True)
class _Softmax:
    """A lane's share of a weighted sum, relative to the largest score so far."""

    largest: Var
    total: Var
    sums: Sequence[Var]

    @classmethod
    def empty(cls, quads: int) -> "_Softmax":
        sums = [Var(const(0, F32[4])) for _ in range(quads)]
        return cls(Var(const(_LOWEST, F32)), Var(const(0, F32)), sums)

    def add(self, score: Value, count: Value, values: Block) -> None:
        """Adds `values` at a weight of e^score. They stand for `count` keys with that score."""
        largest = maximum(score, self.largest.value)
        kept, weight = exp(self.largest.value - largest), exp(score - largest)
        self.largest.value = largest
        self.total.value = fma(count, weight, self.total.value * kept)
        factor = values.scaled(weight)
        for sum_, quad in zip(self.sums, values.vectors, strict=True):
            sum_.value = fma(quad, factor, sum_.value * kept)


@dataclass(frozen=True)
class Attend(Shader):
    """Over `cache` if there is one, or else over the rows of `k` and `v`."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int
    ahead: int | None
    """How many later positions a query sees; None means all."""
    cache: Cache | None
    softcap: float = 0

    @property
    def lanes(self) -> int:
        """In a stream: a power of two."""
        return min(TEAM, 1 << ((self.head_dim - 1) // (_LANE_OCTETS * OCTET)).bit_length())

    @property
    def bands(self) -> int:
        return -(-self.head_dim // _BAND)

    @property
    def reach(self) -> int:
        return self.bands * self.lanes * _LANE_OCTETS * OCTET

    @property
    def threads(self) -> int:
        return max(self.subgroup, min(_STREAMS * self.lanes, MOST_THREADS))

    @property
    def streams(self) -> int:
        return self.threads // self.lanes

    def grid(self, extents: Extents) -> list[Index]:
        return [self.heads, extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        head = workgroup_id(0)
        for token in self.tasks(1, extents):
            first, end = self._visible(token, extents)
            row = token * self.heads + head
            partial = self._stream(memory, row, head // (self.heads // self.kv_heads), first, end)
            self._merge(memory, row, partial, first < end)

    def _visible(self, token: Value, extents: Extents) -> tuple[Value, Value]:
        # The query stands at keys - tokens + token, which may be negative.
        tokens, keys = extents["tokens"], extents["keys"]
        first, end, after = as_value(0), keys, keys + token + 1
        if self.window:
            first = maximum(after, tokens + self.window) - (tokens + self.window)
        if self.ahead is not None:
            end = minimum(maximum(after + self.ahead, tokens) - tokens, keys)
        return first, end

    def _octets(self) -> list[Value]:
        """This lane's. Neighbouring lanes load neighbouring memory."""
        count = self.bands * _LANE_OCTETS
        return [thread_id() % self.lanes + each * self.lanes for each in range(count)]

    def _quads(self) -> list[Value]:
        return [octet * 2 + half for octet in self._octets() for half in range(2)]

    def _read(self, memory: Memory, name: str, row: Value) -> list[Value]:
        rows = Rows(memory[name], self.head_dim, self.reach)
        return [rows.load(row, quad) for quad in self._quads()]

    def _read_head(self, memory: Memory, name: str, position: Value, head: Value) -> Block:
        """This lane's part of a key ("k") or a value ("v")."""
        if self.cache is None:
            return Block(self._read(memory, name, position * self.kv_heads + head))
        head += self.kv_heads if name == "v" else 0
        if self.cache.narrow:
            # What it gives past the head's end is harmless: q is zero there and y is not written.
            return self.cache.read_narrow(memory["cache"], position, head, self._octets())
        return Block(self._read(memory, "cache", self.cache.slot(position, head)))

    def _stream(
        self, memory: Memory, row: Value, head: Value, first: Value, end: Value
    ) -> _Softmax:
        query = elements([quad * self.scale for quad in self._read(memory, "q", row)])
        softmax = _Softmax.empty(2 * _LANE_OCTETS * self.bands)
        for start in loop(first, end, self.streams):
            wanted = start + thread_id() // self.lanes
            position, score = minimum(wanted, end - 1), const(0, F32)
            key = self._read_head(memory, "k", position, head)
            for left, right in zip(query, elements(key.vectors), strict=True):
                score = fma(left, right, score)
            score = key.scaled(across_lanes(score, self.lanes))
            if self.softcap:
                score = soft_cap(score, self.softcap, exp)
            # Far enough below any other score to weigh nothing, even in an empty stream.
            score = select(wanted < end, score, 2 * _LOWEST)
            softmax.add(score, const(1, F32), self._read_head(memory, "v", position, head))
        return softmax

    def _merge(self, memory: Memory, row: Value, partial: _Softmax, sees_keys: Value) -> None:
        """Combines the streams through shared memory, once for each query."""
        thread, quads, own = thread_id(), self.reach // self.bands // 4, 2 * _LANE_OCTETS
        largest, totals = (shared_array(F32, self.threads) for _ in range(2))
        sums = shared_array(F32[4], self.streams * quads)
        largest.store(thread, partial.largest.value)
        totals.store(thread, partial.total.value)
        for band in range(self.bands):
            for quad, sum_ in zip(self._quads()[:own], partial.sums[band * own :], strict=False):
                sums.store(thread // self.lanes * quads + quad, sum_.value)
            barrier()
            count = min(quads, quad_count(self.head_dim) - band * quads)
            for quad in loop(thread, count, self.threads):
                whole = _Softmax.empty(1)
                for stream in loop(0, self.streams):
                    leader = stream * self.lanes
                    values = Block([sums.load(stream * quads + quad)])
                    whole.add(largest.load(leader), totals.load(leader), values)
                mixed = select(sees_keys, whole.sums[0].value / whole.total.value, 0.0)
                Rows(memory["y"], self.head_dim).store(row, quad + band * quads, mixed)
            barrier()
