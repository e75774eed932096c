"""The recurrent layers on a GPU, whose threads each take one column."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd

from ....export.recurrent import ConvolutionSpec, DeltaSpec
from ..builder import Binding, Buffer, Var, ceil_div, when
from ..launch import Extents, Memory
from ..recurrent import DeltaLayout, DeltaRule, DeltaWorker, Worker, convolve
from ..values import F32, Index, Value, minimum
from .shader import TEAM, Shader, across_lanes, thread_id, view

# More would not stay in a Mali thread's registers.
_MOST_ROWS = 32


class _Thread(Worker):
    def view(self, binding: Binding) -> Buffer:
        return view(binding, F32)


@dataclass(frozen=True)
class Convolve(Shader):
    spec: ConvolutionSpec

    def grid(self, extents: Extents) -> Sequence[Index]:
        return [ceil_div(self.spec.channels, self.threads)]

    def run(self, memory: Memory, extents: Extents) -> None:
        for task in self.tasks(0, extents):
            channel = task * self.threads + thread_id()
            with when(channel < self.spec.channels):
                convolve(self.spec, _Thread(), channel, memory, extents)


class _DeltaThread(_Thread, DeltaWorker):
    """Neighbouring threads share a column's rows.

    Threads past the last column repeat it, so that all come to each exchange. They have slots of
    their own, and store the same results.
    """

    def __init__(self, layout: DeltaLayout, block: Value) -> None:
        spec, self._sharing = layout.spec, layout.spec.key_dim // layout.rows
        column = minimum(
            (block * layout.width + thread_id()) // self._sharing, spec.values_width - 1
        )
        self.head, self.column = column // spec.value_dim, column % spec.value_dim
        self.start = block * layout.block_words + thread_id()
        self._first_row = thread_id() % self._sharing * layout.rows
        self._matrix = [Var(self.zero()) for _ in range(layout.rows)]

    def rows(self) -> Iterable[tuple[Index, Index]]:
        return [(slot, self._first_row + slot) for slot in range(len(self._matrix))]

    def get(self, slot: Index) -> Value:
        assert isinstance(slot, int)
        return self._matrix[slot].value

    def set(self, slot: Index, value: Value) -> None:
        assert isinstance(slot, int)
        self._matrix[slot].value = value

    def total(self, part: Value) -> Value:
        return across_lanes(part, self._sharing)


@dataclass(frozen=True)
class GatedDelta(Shader):
    spec: DeltaSpec

    @property
    def layout(self) -> DeltaLayout:
        spec, sharing = self.spec, 1
        while spec.key_dim > sharing * _MOST_ROWS and sharing < gcd(spec.key_dim, TEAM):
            sharing *= 2
        blocks = -(-spec.values_width * sharing // self.threads)
        return DeltaLayout(spec, spec.key_dim // sharing, self.threads, blocks)

    def grid(self, extents: Extents) -> Sequence[Index]:
        return [self.layout.blocks]

    def run(self, memory: Memory, extents: Extents) -> None:
        for block in self.tasks(0, extents):
            thread = _DeltaThread(self.layout, block)
            DeltaRule(self.layout, thread, memory).run(extents["past"], extents["tokens"])
