"""The second stage of a two-stage head: finding the best groups of rows, and scoring them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from ....export.quantize.shortlist import GROUP
from ..builder import Buffer, Var, loop, when, workgroup_id
from ..launch import Extents, Memory
from ..values import F32, I32, INDEX, Index, Value, as_value, const, maximum, minimum, select
from .greedy import LOWEST_FLOAT, rank_of
from .project import MatrixVector
from .rows import Rows
from .shader import (
    MOST_THREADS,
    TEAM,
    Shader,
    across_lanes,
    barrier,
    elements,
    shared_array,
    thread_id,
    view,
)
from .tiles import PAIRS, TILE_ROWS

_TILES_PER_GROUP = GROUP // TILE_ROWS


@dataclass(frozen=True)
class RankGroups(Shader):
    """A thread for each group of each token stores the rank of its largest estimate."""

    width: int

    @property
    def groups(self) -> int:
        return -(-self.width // GROUP)

    def grid(self, extents: Extents) -> list[Index]:
        return [-(-self.groups // self.threads), extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        estimates = Rows(memory["estimates"], self.width, self.groups * GROUP)
        group, token = workgroup_id(0) * self.threads + thread_id(), workgroup_id(1)
        with when(group < self.groups):
            quads = [
                estimates.load(token, group * (GROUP // 4) + n, LOWEST_FLOAT)
                for n in range(GROUP // 4)
            ]
            rank = reduce(maximum, map(rank_of, elements(quads)))
            view(memory["ranks"], I32).store(token * self.groups + group, rank)


@dataclass(frozen=True)
class ChooseGroups(Shader):
    """Lists, for each token and in rising order, the `count` groups with the largest ranks."""

    groups: int
    count: int

    @property
    def threads(self) -> int:
        return MOST_THREADS

    def grid(self, extents: Extents) -> list[Index]:
        return [extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        token, counts = workgroup_id(0), shared_array(I32, self.threads)
        # Bit by bit, the largest rank that `count` groups reach. The first sum wraps round to 0.
        found = Var(const(-(2**31), I32))
        for bit in loop(0, 32):
            tried = found.value + (const(1, I32) << (31 - bit).to(I32))
            self._count(memory, counts, tried.__le__)
            found.value = select(self._total(counts) >= self.count, tried, found.value)
        least = found.value
        self._count(memory, counts, least.__lt__)
        place, room = Var(self._before(counts)), self.count - self._total(counts)
        self._count(memory, counts, least.eq)
        earlier_ties = minimum(self._before(counts), room)
        place.value += earlier_ties
        ties = Var(room - earlier_ties)
        for group, rank in self._own_ranks(memory):
            with when((rank > least) | (rank.eq(least) & (ties.value > 0))):
                view(memory["groups"], I32).store(
                    token * self.count + place.value.to(INDEX), group.to(I32)
                )
                place.value += 1
                ties.value -= select(rank.eq(least), const(1, I32), 0)

    def _own_ranks(self, memory: Memory) -> Iterator[tuple[Value, Value]]:
        share = -(-self.groups // self.threads)
        for group in loop(thread_id() * share, minimum((thread_id() + 1) * share, self.groups)):
            yield group, view(memory["ranks"], I32).load(workgroup_id(0) * self.groups + group)

    def _count(self, memory: Memory, counts: Buffer, test: Callable[[Value], Value]) -> None:
        """Each thread stores how many of its ranks pass the test."""
        count = Var(const(0, I32))
        for _, rank in self._own_ranks(memory):
            count.value += select(test(rank), const(1, I32), 0)
        barrier()
        counts.store(thread_id(), count.value)
        barrier()

    def _total(self, counts: Buffer) -> Value:
        column = [counts.load(thread_id() % TEAM + n) for n in range(0, self.threads, TEAM)]
        return across_lanes(sum(column[1:], column[0]))

    def _before(self, counts: Buffer) -> Value:
        total = Var(const(0, I32))
        for thread in loop(0, thread_id()):
            total.value += counts.load(thread)
        return total.value


@dataclass(frozen=True)
class ScoreGroups(MatrixVector):
    """Computes the listed groups' logits that lie in one shard, as the whole product does."""

    count: int

    def grid(self, extents: Extents) -> list[Index]:
        return [-(-self.count * _TILES_PER_GROUP // (self.threads // TEAM)), extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        shard, rows, thread, token = (
            self.shard,
            self.output.columns.count,
            thread_id(),
            workgroup_id(1),
        )
        inputs, pair, slice_ = (
            self.shared_input(memory, token),
            thread % PAIRS,
            thread % TEAM // PAIRS,
        )
        # Spare teams repeat the last tile, so that every lane reaches the shuffles.
        place = minimum(
            workgroup_id(0) * (self.threads // TEAM) + thread // TEAM,
            self.count * _TILES_PER_GROUP - 1,
        )
        group = view(memory["groups"], I32).load(token * self.count + place // _TILES_PER_GROUP)
        tile = group.to(INDEX) * _TILES_PER_GROUP + place % _TILES_PER_GROUP
        own = minimum(maximum(tile - shard.first_tile, 0), shard.tiles - 1)
        [sums] = self.sums(memory, inputs, own, pair, slice_, [as_value(0)])
        # The last shard also has the padding that completes the last group.
        is_own = minimum(tile, (rows - 1) // TILE_ROWS).eq(own + shard.first_tile)
        with when(is_own & slice_.eq(0)):
            for n, total in enumerate(sums):
                logit = select(tile * TILE_ROWS + pair * 2 + n < rows, total, LOWEST_FLOAT)
                view(memory["y"], F32).store(
                    token * (self.count * GROUP) + place * TILE_ROWS + pair * 2 + n, logit
                )
