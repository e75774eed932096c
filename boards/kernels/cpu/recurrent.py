"""The recurrent layers on a CPU, whose workers take a cache line of columns at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd

from ....export.recurrent import ConvolutionSpec, DeltaSpec
from ..builder import Binding, Buffer, ceil_div, local_array, loop, workgroup_id
from ..launch import Extents, Memory, Program
from ..recurrent import DeltaLayout, DeltaRule, DeltaWorker, Worker, convolve
from ..values import F32, Index, Value, minimum

_LANES = 16
_CHANNELS_PER_WORKGROUP = 1024


class _Core(Worker):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes

    def view(self, binding: Binding) -> Buffer:
        return binding.view(F32)


@dataclass(frozen=True)
class Convolve(Program):
    spec: ConvolutionSpec

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [ceil_div(self.spec.channels, _CHANNELS_PER_WORKGROUP)]

    def run(self, memory: Memory, extents: Extents) -> None:
        core = _Core(gcd(self.spec.channels, _LANES))
        first = workgroup_id(0) * _CHANNELS_PER_WORKGROUP
        last = minimum(first + _CHANNELS_PER_WORKGROUP, self.spec.channels)
        for channel in loop(first, last, core.lanes):
            convolve(self.spec, core, channel, memory, extents)


class _DeltaCore(_Core, DeltaWorker):
    def __init__(self, layout: DeltaLayout, head: Value, column: Value) -> None:
        super().__init__(layout.width)
        self._layout, self.head, self.column = layout, head, column
        self.start = (head * layout.spec.value_dim + column) // self.lanes * layout.block_words
        self._matrix = local_array(F32, layout.rows * self.lanes)

    def rows(self) -> Iterable[tuple[Index, Index]]:
        return ((row, row) for row in loop(0, self._layout.rows))

    def get(self, slot: Index) -> Value:
        return self._matrix.load(slot * self.lanes, self.lanes)

    def set(self, slot: Index, value: Value) -> None:
        self._matrix.store(slot * self.lanes, value)

    def fetch_ahead(self, state: Buffer, slot: Index) -> None:
        state.prefetch(self.start + self._layout.block_words + slot * self.lanes)


@dataclass(frozen=True)
class GatedDelta(Program):
    """A workgroup for each head."""

    spec: DeltaSpec

    @property
    def layout(self) -> DeltaLayout:
        lanes = gcd(self.spec.value_dim, _LANES)
        return DeltaLayout(self.spec, self.spec.key_dim, lanes, self.spec.values_width // lanes)

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [self.spec.heads]

    def run(self, memory: Memory, extents: Extents) -> None:
        layout = self.layout
        for column in loop(0, self.spec.value_dim, layout.width):
            core = _DeltaCore(layout, workgroup_id(0), column)
            DeltaRule(layout, core, memory).run(extents["past"], extents["tokens"])
