"""Reading one head of q, k or v, with its norm and rotation."""

from dataclasses import dataclass

from ..builder import Buffer
from ..launch import Memory
from ..values import F32, Index, Value, const, fma
from .rows import inverse_rms
from .vectors import spans

HEAD_LANES = 16


@dataclass(frozen=True)
class Heads:
    """Where a kind of head lies in an operand, and what is done to it."""

    operand: str
    row_width: int
    start: int
    size: int
    norm: tuple[str | None, float] | None = None
    """The operand that holds the norm's weight, if it has one, and its epsilon."""
    pairs: int = 0
    interleaved: bool = False

    @property
    def padded_size(self) -> int:
        return -(-self.size // HEAD_LANES) * HEAD_LANES

    def offset(self, token: Index, head: Index) -> Index:
        return token * self.row_width + self.start + head * self.size

    def read(self, memory: Memory, token: Value, head: Value, into: Buffer, at: Index) -> None:
        """Fill `padded_size` values of `into`."""
        source, start = memory[self.operand].view(F32), self.offset(token, head)

        def read(offset: Index, count: int) -> Value:
            return source.load(start + offset, count)

        factor = inverse_rms(read, self.size, self.norm[1]) if self.norm else None
        if self.padded_size > self.size:
            into.store(at + self.size, const(0, F32[self.padded_size - self.size]))
        for offset, count in spans(self.size, HEAD_LANES):
            values = read(offset, count)
            if factor is not None:
                values *= factor
            if self.norm and self.norm[0]:
                values *= memory[self.norm[0]].view(F32).load(offset, count)
            into.store(at + offset, values)
        self._rotate(memory, token, into, at)

    def _rotate(self, memory: Memory, token: Value, head: Buffer, at: Index) -> None:
        for pair, count in spans(self.pairs, HEAD_LANES):
            angle = token * self.pairs + pair
            cos, sin = (memory[name].view(F32).load(angle, count) for name in ("cos", "sin"))
            if self.interleaved:
                both = head.load(at + pair * 2, 2 * count)
                a, b = (both.shuffle(range(half, 2 * count, 2)) for half in (0, 1))
            else:
                a, b = (head.load(at + pair + half, count) for half in (0, self.pairs))
            a, b = fma(a, cos, -(b * sin)), fma(b, cos, a * sin)
            if self.interleaved:
                order = [lane + half for lane in range(count) for half in (0, count)]
                head.store(at + pair * 2, a.shuffle(order, b))
            else:
                head.store(at + pair, a)
                head.store(at + pair + self.pairs, b)
