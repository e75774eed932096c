"""All that differs between instruction sets: register counts, and integer dot products."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import count

from ..builder import Buffer
from ..values import F16, F32, I8, I16, I32, Index, Type, Value, const, intrinsic, op
from .vectors import join, split


class Dot(ABC):
    """Multiplies one register's worth of rows by `step` columns of activations at a time."""

    step = 4
    group = 4
    """How many of a row's columns lie side by side in memory."""
    activation: Type = I8
    sums: Type

    def weights(self, codes: Value, rows: int) -> list[Value]:
        """Share one step's codes out among registers of `rows` rows."""
        return split(codes, rows * self.step)

    @abstractmethod
    def inputs(self, words: Buffer, block: Index) -> Iterator[Value]:
        """Each step's activations in turn, repeated for each row."""

    @abstractmethod
    def add(self, sums: Value, weights: Value, inputs: Value) -> Value: ...

    def finish(self, sums: Value) -> Value:
        """One i32 for each row."""
        return sums


def _pmaddwd(left: Value, right: Value) -> Value:
    return intrinsic("llvm.x86.avx2.pmadd.wd", I32[8], left, right)


class Avx2Words(Dot):
    """AVX2 has no signed byte product. 16-bit activations cost no more than working round that."""

    step = group = 2
    activation = I16
    sums = I32[8]

    def weights(self, codes: Value, rows: int) -> list[Value]:
        return [part.to(I16) for part in super().weights(codes, rows)]

    def inputs(self, words: Buffer, block: Index) -> Iterator[Value]:
        return (words.load(block + step).splat(8).bitcast(I16) for step in count())

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return sums + _pmaddwd(weights, inputs)


class Avx2Nibbles(Dot):
    """A lane sums 16 products of at most 15 * 127, which 16 bits hold."""

    sums = I16[16]

    def inputs(self, words: Buffer, block: Index) -> Iterator[Value]:
        return (words.load(block + step).splat(8).bitcast(I8) for step in count())

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return sums + intrinsic("llvm.x86.avx2.pmadd.ub.sw", self.sums, weights, inputs)

    def finish(self, sums: Value) -> Value:
        return _pmaddwd(sums, const(1, self.sums))


@dataclass(frozen=True)
class NeonDot(Dot):
    """The `sdot` instruction."""

    sdot: str
    sums = I32[4]

    def inputs(self, words: Buffer, block: Index) -> Iterator[Value]:
        for start in count(0, 4):
            quads = words.load(block + start, 4)
            yield from (quads.shuffle([step] * 4).bitcast(I8) for step in range(4))

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return intrinsic(self.sdot, self.sums, sums, weights, inputs)


@dataclass(frozen=True)
class NeonNibbles(Dot):
    """Widening multiply-adds. A lane sums 16 products of at most 15 * 127, which 16 bits hold."""

    multiply: str
    add_pairs: str
    group = 2
    sums = I16[8]

    def weights(self, codes: Value, rows: int) -> list[Value]:
        first, second = (split(half, rows * 2) for half in split(codes, codes.type.lanes // 2))
        return [join(pair) for pair in zip(first, second, strict=True)]

    def inputs(self, words: Buffer, block: Index) -> Iterator[Value]:
        for start in count(0, 4):
            pairs = words.load(block + start, 4).bitcast(I16)
            yield from (pairs.shuffle([n] * 4 + [n + 1] * 4).bitcast(I8) for n in range(0, 8, 2))

    def _products(self, weights: Value, inputs: Value) -> list[Value]:
        halves = zip(split(weights, 8), split(inputs, 8), strict=True)
        return [intrinsic(self.multiply, I16[8], *operands) for operands in halves]

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        first, second = self._products(weights, inputs)
        return sums + first + second

    def finish(self, sums: Value) -> Value:
        return intrinsic(self.add_pairs, I32[4], sums)


class NeonBytes(NeonNibbles):
    """16 bits hold only two products of 127 * 127, so each step widens its sums."""

    sums = I32[4]

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        first, second = self._products(weights, inputs)
        return sums + super().finish(first + second)

    def finish(self, sums: Value) -> Value:
        return sums


def _widen_halves(bits: Value) -> Value:
    return bits.bitcast(F16).to(F32)


def _widen_halves_armv7(bits: Value) -> Value:
    # Left to itself, LLVM converts one lane at a time.
    return join([intrinsic("llvm.arm.neon.vcvthf2fp", F32[4], part) for part in split(bits, 4)])


@dataclass(frozen=True)
class InstructionSet:
    lanes: int
    """The f32 lanes of a register."""
    accumulators: int
    """The registers that an inner loop may fill with sums."""
    tokens: int
    """The tokens that a matrix product multiplies by each load of weights."""
    streams: int
    """The places in a matrix that a matrix-vector product reads at once."""
    register: str
    """The assembler constraint for a vector register."""
    q8: Dot
    q4: Dot
    widen_halves: Callable[[Value], Value] = _widen_halves
    """From the bits of f16 values, as i16, to f32."""

    def pin(self, value: Value) -> Value:
        """The same value, in a register here and now.

        Without this LLVM reorders a block's integer sums until they no longer fit in registers.
        """
        operands = f'"", "={self.register},0" {value} : ({value.type}) -> {value.type}'
        return op(f"llvm.inline_asm has_side_effects {operands}", value.type)


def instruction_set(arch: str, features: Collection[str]) -> InstructionSet | None:
    """The best set for a CPU, or None if there are no kernels for it."""
    if arch == "x86_64":
        usable = {"avx2", "fma", "f16c"} <= set(features)
        return InstructionSet(8, 12, int(os.environ.get('TK',4)), int(os.environ.get('ST',4)), 'x', Avx2Words(), Avx2Nibbles()) if usable else None
    if arch == "aarch64":
        q8, q4 = _neon("llvm.aarch64.neon", "smull", "saddlp", features)
        return InstructionSet(4, 24, 4, 2, 'w', q8, q4)
    if "neon" in features:
        q8, q4 = _neon("llvm.arm.neon", "vmulls", "vpaddls", features)
        return InstructionSet(4, 8, 2, 1, 'w', q8, q4, _widen_halves_armv7)
    return None


def _neon(prefix: str, multiply: str, add_pairs: str, features: Collection[str]) -> tuple[Dot, Dot]:
    if "dotprod" in features:
        return NeonDot(f"{prefix}.sdot"), NeonDot(f"{prefix}.sdot")
    names = f"{prefix}.{multiply}", f"{prefix}.{add_pairs}"
    return NeonBytes(*names), NeonNibbles(*names)
