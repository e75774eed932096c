"""All that differs between instruction sets: register counts, and integer dot products."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import ClassVar

from ..builder import Buffer
from ..values import F16, F32, I8, I16, I32, Index, Type, Value, const, intrinsic, op
from .vectors import join, split

Registers = Sequence[Value]


def _pin(value: Value, constraint: str) -> Value:
    operands = f'"", "={constraint},0" {value} : ({value.type}) -> {value.type}'
    return op(f"llvm.inline_asm has_side_effects {operands}", value.type)


class Dot(ABC):
    """Multiplies `rows` rows by `step` columns of activations at a time."""

    rows: ClassVar[int]
    step = 4
    group = 4
    """How many of a row's columns lie side by side in memory, and go into one instruction."""
    activation: Type = I8
    unsigned = False
    """Whether the instruction takes 8-bit weights as unsigned."""
    is_seeded = False
    """Whether sums start from a prepared value, which `Quantized` explains."""
    sums: Type

    def widen(self, codes: Value) -> Value:
        return codes

    @abstractmethod
    def inputs(self, words: Buffer, block: Index) -> Iterator[Registers]:
        """For each step in turn, each group of its activations, repeated for every row."""

    @abstractmethod
    def add(self, sums: Value, weights: Registers, inputs: Registers) -> Value: ...

    def finish(self, sums: Value) -> Value:
        """One i32 for each row."""
        return sums


class X86(Dot):
    def inputs(self, words: Buffer, block: Index) -> Iterator[Registers]:
        for step in count():
            yield [words.load(block + step).splat(self.rows).bitcast(self.activation)]


@dataclass(frozen=True)
class Avx512(X86):
    rows = 16
    sums = I32[16]
    unsigned = True

    def add(self, sums: Value, weights: Registers, inputs: Registers) -> Value:
        return intrinsic("llvm.x86.avx512.vpdpbusd.512", self.sums, sums, *weights, *inputs)


def _pmaddwd(*operands: Value) -> Value:
    return intrinsic("llvm.x86.avx2.pmadd.wd", I32[8], *operands)


@dataclass(frozen=True)
class Avx2Words(X86):
    """AVX2 has no signed byte product. 16-bit activations cost no more than working round that."""

    rows = 8
    step = group = 2
    activation = I16
    sums = I32[8]

    def widen(self, codes: Value) -> Value:
        return codes.to(I16)

    def add(self, sums: Value, weights: Registers, inputs: Registers) -> Value:
        return sums + _pmaddwd(*weights, *inputs)


@dataclass(frozen=True)
class Avx2Nibbles(X86):
    """A lane sums 16 products of at most 15 * 127, which 16 bits hold."""

    rows = 8
    sums = I16[16]

    def add(self, sums: Value, weights: Registers, inputs: Registers) -> Value:
        return sums + intrinsic("llvm.x86.avx2.pmadd.ub.sw", self.sums, *weights, *inputs)

    def finish(self, sums: Value) -> Value:
        return _pmaddwd(sums, const(1, self.sums))


@dataclass(frozen=True)
class Neon:
    """LLVM's names for the same instructions in the two ARM states."""

    sdot: str
    multiply: str
    add_pairs: str
    accumulate_pairs: str | None


_AARCH64 = Neon("aarch64.neon.sdot", "aarch64.neon.smull", "aarch64.neon.saddlp", None)
_ARMV7 = Neon("arm.neon.sdot", "arm.neon.vmulls", "arm.neon.vpaddls", "arm.neon.vpadals")


@dataclass(frozen=True)
class NeonDot(Dot):
    names: Neon
    rows = 4
    sums = I32[4]

    def inputs(self, words: Buffer, block: Index) -> Iterator[Registers]:
        for start in count(0, 4):
            quads = words.load(block + start, 4)
            yield from ([quads.shuffle([step] * 4).bitcast(I8)] for step in range(4))

    def add(self, sums: Value, weights: Registers, inputs: Registers) -> Value:
        return intrinsic(f"llvm.{self.names.sdot}", self.sums, sums, *weights, *inputs)


class SeededNeonDot(NeonDot):
    is_seeded = True

    def inputs(self, words: Buffer, block: Index) -> Iterator[Registers]:
        for quads in split(words.load(block, 8), 4):
            yield from ([quads.shuffle([step] * 4).bitcast(I8)] for step in range(4))


@dataclass(frozen=True)
class NeonNibbles(Dot):
    """Widening multiply-adds. A lane sums 16 products of at most 15 * 127, which 16 bits hold."""

    names: Neon
    rows = 8
    group = 2
    sums = I16[16]

    def inputs(self, words: Buffer, block: Index) -> Iterator[Registers]:
        for start in count(0, 2):
            pairs = words.load(block + start, 2).bitcast(I16)
            for step in (0, 2):
                groups = [pairs.shuffle([pair] * 8).bitcast(I8) for pair in (step, step + 1)]
                # LLVM uses smlal2 only if it cannot see that a register's halves are equal.
                yield [_pin(each, "w") for each in groups] if self.names is _AARCH64 else groups

    def _products(self, weights: Value, inputs: Value) -> Value:
        halves = zip(split(weights, 8), split(inputs, 8), strict=True)
        return join([intrinsic(f"llvm.{self.names.multiply}", I16[8], *half) for half in halves])

    def add(self, sums: Value, weights: Registers, inputs: Registers) -> Value:
        return sum(map(self._products, weights, inputs), sums)

    def finish(self, sums: Value) -> Value:
        return join([intrinsic(f"llvm.{self.names.add_pairs}", I32[4], x) for x in split(sums, 8)])


class NeonBytes(NeonNibbles):
    """16 bits hold only two products of 127 * 127, so each step widens its sums."""

    sums = I32[8]

    def add(self, sums: Value, weights: Registers, inputs: Registers) -> Value:
        first, second = map(self._products, weights, inputs)
        if name := self.names.accumulate_pairs:
            halves = zip(split(sums, 4), split(first + second, 8), strict=True)
            return join([intrinsic(f"llvm.{name}", I32[4], *half) for half in halves])
        return sums + super().finish(first + second)

    def finish(self, sums: Value) -> Value:
        return sums


def _widen_halves(bits: Value) -> Value:
    return bits.bitcast(F16).to(F32)


def _widen_halves_armv7(bits: Value) -> Value:
    # Left to itself, LLVM converts one lane at a time.
    return join([intrinsic("llvm.arm.neon.vcvthf2fp", F32[4], part) for part in split(bits, 4)])


@dataclass(frozen=True)
class Streaming:
    """How to keep memory busy while reading what is used once."""

    ahead: int
    """How many bytes ahead to ask for."""
    level: int
    """The cache level to ask them into."""
    streams: int = 1
    """How many places a thread reads at once. Each gets a hardware prefetcher of its own."""


@dataclass(frozen=True)
class PanelShape:
    """The sums that a product over unpacked weights keeps in registers."""

    rows: int
    tokens: int
    prefetches: int
    """How many it issues for each block."""
    uses_i8mm: bool = False


@dataclass(frozen=True)
class InstructionSet:
    q8: Dot
    q4: Dot
    lanes: int
    """The f32 lanes of a register."""
    register: str
    """The assembler constraint for a vector register."""
    accumulators: int
    """The registers that attention may fill with sums."""
    tokens: int
    """The tokens that a matrix product multiplies by each load of weights."""
    tiles: int
    """The tiles that it multiplies by each load of activations."""
    queries: int
    """The queries that attention multiplies by each load of 8-bit keys or values."""
    streaming: Streaming
    """How a matrix-vector product reads its weights."""
    prefetch_level: int
    """The cache level into which the other kernels ask for what they will read."""
    panel: PanelShape | None = None
    """Set if it pays to unpack quantised weights once for all of a chunk's tokens."""
    widen_halves: Callable[[Value], Value] = _widen_halves
    """From the bits of f16 values, as i16, to f32."""

    def pin(self, value: Value) -> Value:
        """The same value, in a register here and now.

        Without this LLVM reorders an unrolled loop until its sums no longer fit in registers.
        """
        parts = split(value, 32 * self.lanes // value.type.bits)
        return join([_pin(part, self.register) for part in parts])


# An x86 core can wait on more lines in its second cache than in its first. Small ARM cores run in
# order, and stall on anything that is not in the first.
_X86_STREAMING, _ARM_STREAMING = Streaming(512, level=2, streams=4), Streaming(384, level=1)
# Zen 5 reads one stream half as fast again as it reads several.
_ZEN5_STREAMING = Streaming(4096, level=1)
ZEN5 = "znver5"


def _x86(features: set[str], cpu: str) -> InstructionSet | None:
    streaming = _ZEN5_STREAMING if cpu == ZEN5 else _X86_STREAMING
    x86 = partial(InstructionSet, queries=6, streaming=streaming, prefetch_level=2)
    if {"avx512f", "avx512bw", "avx512vl", "avx512vnni"} <= features:
        return x86(Avx512(), Avx512(), 16, "v", accumulators=24, tokens=4, tiles=3)
    if {"avx2", "fma", "f16c"} <= features:
        dots, panel = (Avx2Words(), Avx2Nibbles()), PanelShape(16, 4, 5)
        return x86(*dots, 8, "x", accumulators=12, tokens=3, tiles=1, panel=panel)
    return None


def instruction_set(arch: str, features: Collection[str], cpu: str = "") -> InstructionSet | None:
    """The best set for a CPU, or None if there are no kernels for it."""
    if arch == "x86_64":
        return _x86(set(features), cpu)
    arm = partial(
        InstructionSet, lanes=4, register="w", tiles=1, streaming=_ARM_STREAMING, prefetch_level=1
    )
    if arch != "aarch64":
        q8, q4 = (NeonDot, NeonDot) if "dotprod" in features else (NeonBytes, NeonNibbles)
        armv7 = partial(arm, accumulators=8, tokens=1, queries=1, widen_halves=_widen_halves_armv7)
        return armv7(q8(_ARMV7), q4(_ARMV7))
    aarch64 = partial(arm, accumulators=24, tokens=2, queries=4)
    if "dotprod" not in features:
        return aarch64(NeonBytes(_AARCH64), NeonNibbles(_AARCH64))
    panel = PanelShape(16, 2, 2, uses_i8mm=True) if "i8mm" in features else PanelShape(8, 4, 1)
    return aarch64(SeededNeonDot(_AARCH64), SeededNeonDot(_AARCH64), panel=panel)
