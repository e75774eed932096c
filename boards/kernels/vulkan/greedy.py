"""The greedy choice, in two dispatches: the best of each run of logits, then the best of those."""

from dataclasses import dataclass

from ....export.quantize.shortlist import GROUP
from ..builder import Var, loop, when, workgroup_id
from ..launch import Extents, Memory
from ..maths import magnitude_bits
from ..values import I32, INDEX, Index, Value, const, maximum, minimum, select
from .rows import Rows, quad_count
from .shader import TEAM, Shader, exchange, lane_masks, thread_id, view

RUN = 1024
"""Logits in a run."""

_INFINITY_BITS = 0x7F800000
_I32_MAX = 2**31 - 1
LOWEST_FLOAT = -3.4028234663852886e38


def rank_of(logit: Value) -> Value:
    """Returns an integer that sorts as the logit does. A driver may assume that no float is NaN."""
    magnitude = magnitude_bits(logit)
    return select(logit.bitcast(I32) < 0, -magnitude, magnitude)


class _Best:
    """The largest rank so far, and its first index."""

    def __init__(self) -> None:
        self.rank, self.index = Var(const(-_I32_MAX, I32)), Var(const(_I32_MAX, I32))

    def offer(self, rank: Value, index: Value) -> None:
        wins = (rank > self.rank.value) | (rank.eq(self.rank.value) & (index < self.index.value))
        self.rank.value = select(wins, rank, self.rank.value)
        self.index.value = select(wins, index, self.index.value)

    def offer_logit(self, logit: Value, index: Value) -> None:
        rank, finite = rank_of(logit), magnitude_bits(logit) < _INFINITY_BITS
        self.offer(select(finite, rank, _I32_MAX), select(finite, index, -1))

    def share(self) -> None:
        for mask in lane_masks(TEAM):
            self.offer(exchange(self.rank.value, mask), exchange(self.index.value, mask))


@dataclass(frozen=True)
class BestOfRuns(Shader):
    vocabulary: int

    @property
    def runs(self) -> int:
        return -(-self.vocabulary // RUN)

    def grid(self, extents: Extents) -> list[Index]:
        return [-(-self.runs // (self.threads // TEAM)), extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        logits, lane = Rows(memory["logits"], self.vocabulary), thread_id() % TEAM
        token = workgroup_id(1)
        for group in self.tasks(0, extents):
            run, best = group * (self.threads // TEAM) + thread_id() // TEAM, _Best()
            end = minimum((run + 1) * (RUN // 4), quad_count(self.vocabulary))
            for quad in loop(run * (RUN // 4) + lane, end, TEAM):
                values = logits.load(token, quad, LOWEST_FLOAT)
                for each in range(4):
                    best.offer_logit(values[each], (quad * 4 + each).to(I32))
            best.share()
            with when(lane.eq(0) & (run < self.runs)):
                candidates, at = view(memory["candidates"], I32), (token * self.runs + run) * 2
                candidates.store(at, best.rank.value)
                candidates.store(at + 1, best.index.value)


@dataclass(frozen=True)
class BestOfAll(Shader):
    """With `listed`, the logits are those of that many groups, in the operand `groups`."""

    runs: int
    listed: int = 0

    def grid(self, extents: Extents) -> list[Index]:
        return [extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        candidates, best, token = view(memory["candidates"], I32), _Best(), workgroup_id(0)
        for run in loop(token * self.runs + thread_id() % TEAM, (token + 1) * self.runs, TEAM):
            best.offer(candidates.load(run * 2), candidates.load(run * 2 + 1))
        best.share()
        index = best.index.value
        if self.listed:
            place = token * self.listed + maximum(index, 0).to(INDEX) // GROUP
            row = view(memory["groups"], I32).load(place) * GROUP + index % GROUP
            index = select(index < 0, index, row)
        with when(thread_id().eq(0)):
            view(memory["token"], I32).store(token, index)
