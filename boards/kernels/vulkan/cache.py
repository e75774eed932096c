"""The KV cache, and the kernel that norms and rotates new heads and writes them to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....export.language import AttentionSpec
from ..builder import Binding, Var, loop, when, workgroup_id
from ..interface import PREFILL_CHUNK, CacheLayout
from ..launch import Extents, Memory
from ..maths import inverse_step, magnitude_bits
from ..values import F32, I32, Index, Value, const, fma, maximum, minimum, select
from .formats import Block
from .rows import Rows, inverse_deviation, quad_count
from .shader import TEAM, Shader, across_lanes, elements, quads, round_even, thread_id, view

OCTET = 8
"""The values of a head that a lane takes at a time: one 128-bit load from a narrow cache."""

_LARGEST_CODE = 32767

Column = Callable[[Value], Value]


@dataclass(frozen=True)
class Cache:
    """A row for each position: every head's key, then every head's value. `head` counts both.

    When `narrow`, they are 16-bit integers padded with zeros to whole octets, and the row ends with
    an f32 scale for each. Unlike f16, that cannot overflow.
    """

    spec: AttentionSpec
    narrow: bool

    @property
    def _heads(self) -> int:
        return 2 * self.spec.kv_heads

    @property
    def _octets(self) -> int:
        return -(-self.spec.head_dim // OCTET)

    @property
    def layout(self) -> CacheLayout:
        words = self._heads * self.spec.head_dim
        if self.narrow:
            words = 4 * (self._heads * self._octets + quad_count(self._heads))
        # A ring keeps the window of a chunk's first token while its last is written.
        ring = self.spec.window + PREFILL_CHUNK if self.spec.window else None
        return CacheLayout(words, fixed_rows=ring, is_exact=True)

    def _row(self, position: Value) -> Value:
        ring = self.layout.fixed_rows
        return position % ring if ring else position

    def slot(self, position: Value, head: Value) -> Value:
        """Where a head is, seeing an f32 cache as a list of heads."""
        return self._row(position) * self._heads + head

    def _first_octet(self, position: Value, head: Value) -> Value:
        return self._row(position) * (self.layout.row_words // 4) + head * self._octets

    def _scale(self, position: Value, head: Value) -> Value:
        return self._row(position) * self.layout.row_words + 4 * self._heads * self._octets + head

    def read_narrow(
        self, binding: Binding, position: Value, head: Value, octets: Sequence[Value]
    ) -> Block:
        """Past the head's end, it repeats the last octet."""
        stored, first = view(binding, I32[4]), self._first_octet(position, head)
        words = elements([stored.load(first + minimum(at, self._octets - 1)) for at in octets])
        codes = [code.to(F32) for word in words for code in ((word << 16) >> 16, word >> 16)]
        return Block(quads(codes), view(binding, F32).load(self._scale(position, head)))

    def write(
        self, binding: Binding, position: Value, head: Value, column: Column, threads: int
    ) -> None:
        size, floats = self.spec.head_dim, view(binding, F32)
        if not self.narrow:
            for at in loop(thread_id(), size, threads):
                floats.store(self.slot(position, head) * size + at, column(at))
            return
        largest = _largest_magnitude(column, size)
        with when(thread_id().eq(0)):
            floats.store(self._scale(position, head), largest * (1 / _LARGEST_CODE))
        factor = inverse_step(largest, _LARGEST_CODE)

        def code(at: Value) -> Value:
            return select(at < size, round_even(column(minimum(at, size - 1)) * factor).to(I32), 0)

        for word in loop(thread_id(), 4 * self._octets, threads):
            both = (code(word * 2) & 0xFFFF) | (code(word * 2 + 1) << 16)
            view(binding, I32).store(4 * self._first_octet(position, head) + word, both)


def _largest_magnitude(column: Column, size: int) -> Value:
    """NaN if any value is."""
    bits = Var(const(0, I32))
    for at in loop(thread_id() % TEAM, size, TEAM):
        bits.value = maximum(bits.value, magnitude_bits(column(at)))
    return across_lanes(bits.value, combine=maximum).bitcast(F32)


@dataclass(frozen=True)
class WriteHeads(Shader):
    """A workgroup for each head of each token of qkv: q goes to `q`, k and v to the cache."""

    cache: Cache
    q_eps: float | None
    k_eps: float | None
    pairs: int
    interleaved: bool
    v_eps: float | None = None
    """The norm of the values has no weight."""
    writes: bool = True
    """Without it, qkv holds only q."""

    @property
    def _heads(self) -> int:
        return self.cache.spec.heads + (2 * self.cache.spec.kv_heads if self.writes else 0)

    def grid(self, extents: Extents) -> list[Index]:
        return [self._heads, extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        spec, head = self.cache.spec, workgroup_id(0)
        first_value = spec.heads + spec.kv_heads
        for token in self.tasks(1, extents):
            source = token * self._heads + head
            with when(head < spec.heads):
                query = self._rotated(memory, token, self._normed(memory, source, "q", self.q_eps))
                start = (token * spec.heads + head) * spec.head_dim
                for at in loop(thread_id(), spec.head_dim, self.threads):
                    view(memory["q"], F32).store(start + at, query(at))
            if not self.writes:
                continue
            with when(head >= spec.heads):
                place = memory["cache"], extents["past"] + token, head - spec.heads
                with when(head < first_value):
                    key = self._rotated(
                        memory, token, self._normed(memory, source, "k", self.k_eps)
                    )
                    self.cache.write(*place, key, self.threads)
                with when(head >= first_value):
                    value = self._normed(memory, source, "v", self.v_eps)
                    self.cache.write(*place, value, self.threads)

    def _normed(self, memory: Memory, head: Value, name: str, eps: float | None) -> Column:
        size, qkv = self.cache.spec.head_dim, view(memory["qkv"], F32)
        if eps is None:
            return lambda at: qkv.load(head * size + at)
        factor = inverse_deviation(Rows(memory["qkv"], size), head, size, eps)
        if name == "v":
            return lambda at: qkv.load(head * size + at) * factor
        weight = view(memory[f"{name}_norm"], F32)
        return lambda at: qkv.load(head * size + at) * factor * weight.load(at)

    def _rotated(self, memory: Memory, token: Value, column: Column) -> Column:
        pairs = self.pairs

        def turned(at: Value) -> Value:
            inside, own = minimum(at, 2 * pairs - 1), column(at)
            if self.interleaved:
                pair, leads, partner = inside // 2, (inside % 2).eq(0), inside ^ 1
            else:
                pair, leads = inside % pairs, inside < pairs
                partner = select(leads, pair + pairs, pair)
            cos, sin = (
                view(memory[name], F32).load(token * pairs + pair) for name in ("cos", "sin")
            )
            rotated = fma(column(partner), select(leads, -sin, sin), own * cos)
            return select(at < 2 * pairs, rotated, own)

        return turned if pairs else column
