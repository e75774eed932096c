"""Reads the shaders out of a Vulkan vmfb, and finds their loops."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

_MAGIC = (0x07230203).to_bytes(4, "little")
_HEADER_WORDS = 5
_STORAGE_BUFFER, _WORKGROUP = 12, 4


class Op(IntEnum):
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_POINTER = 32
    VARIABLE = 59
    LOAD = 61
    ACCESS_CHAIN = 65
    VECTOR_SHUFFLE = 79
    COMPOSITE_CONSTRUCT = 80
    COMPOSITE_EXTRACT = 81
    COMPOSITE_INSERT = 82
    CONVERT_S_TO_F = 111
    BITCAST = 124
    F_MUL = 133
    PHI = 245
    LOOP_MERGE = 246
    SELECTION_MERGE = 247
    LABEL = 248
    S_DOT = 4450


_MARKERS = {Op.PHI, Op.LOOP_MERGE, Op.SELECTION_MERGE, Op.LABEL}
# On a GPU whose registers are scalars, these only rename them.
_MOVES = {Op.BITCAST, *range(Op.VECTOR_SHUFFLE, Op.COMPOSITE_INSERT + 1)}


@dataclass(frozen=True)
class Instruction:
    op: int
    operands: list[int]
    """For an instruction with a result, its type and its id come first."""


class Shader:
    def __init__(self, name: str, words: list[int]) -> None:
        self.name, self.words, self.instructions = name, words, list(_instructions(words))
        self._lanes_and_bits: dict[int, tuple[int, int]] = {}
        self._storage: dict[int, int] = {}
        for each in self.instructions:
            self._declare(each.op, *each.operands)

    def _declare(self, op: int, first: int = 0, second: int = 0, third: int = 0, *_: int) -> None:
        if op in (Op.TYPE_BOOL, Op.TYPE_INT, Op.TYPE_FLOAT):
            self._lanes_and_bits[first] = 1, second
        elif op == Op.TYPE_VECTOR:
            self._lanes_and_bits[first] = third, third * self._lanes_and_bits[second][1]
        elif op == Op.TYPE_POINTER:
            self._storage[first] = second
        elif op in (Op.VARIABLE, Op.ACCESS_CHAIN):
            self._storage[second] = self._storage[first]

    def lanes(self, instruction: Instruction) -> int:
        type_ = instruction.operands[0] if instruction.operands else 0
        return self._lanes_and_bits.get(type_, (1, 0))[0]

    def load_bits(self, instructions: list[Instruction], *, shared: bool = False) -> list[int]:
        """The width of each load from a buffer, or else from a workgroup's shared memory."""
        storage = _WORKGROUP if shared else _STORAGE_BUFFER
        return [
            self._lanes_and_bits[each.operands[0]][1]
            for each in instructions
            if each.op == Op.LOAD and self._storage[each.operands[2]] == storage
        ]

    def scalar_operations(self, instructions: list[Instruction]) -> int:
        """Arithmetic counts once for each lane of a vector, a load once, and a move not at all."""
        work = [each for each in instructions if each.op not in _MOVES]
        return sum(1 if each.op == Op.LOAD else self.lanes(each) for each in work)

    def loop_around(self, op: Op) -> list[Instruction]:
        """The innermost loop that holds `op`, or all the code if it is in none; empty without."""
        labels = {x.operands[0]: at for at, x in enumerate(self.instructions) if x.op == Op.LABEL}
        regions = [self.instructions[min(labels.values()) :]]
        for at, each in enumerate(self.instructions):
            if each.op == Op.LOOP_MERGE:
                header = max(place for place in labels.values() if place < at)
                regions.append(self.instructions[header : labels[each.operands[0]]])
        holding = [region for region in regions if count(region, op)]
        return [each for each in min(holding, key=len, default=[]) if each.op not in _MARKERS]


def count(instructions: list[Instruction], op: Op) -> int:
    return sum(each.op == op for each in instructions)


def _instructions(words: list[int]) -> Iterator[Instruction]:
    at = _HEADER_WORDS
    while at < len(words):
        length, op = divmod(words[at], 1 << 16)
        yield Instruction(op, words[at + 1 : at + length])
        at += length


def shaders(vmfb: Path) -> list[Shader]:
    """A vmfb is a ZIP archive with a FlatBuffer for each shader, whose words follow their count."""
    found = []
    with zipfile.ZipFile(vmfb) as archive:
        for name in archive.namelist():
            if name.endswith("_spirv_fb.fb"):
                data = archive.read(name)
                start = data.index(_MAGIC)
                length = int.from_bytes(data[start - 4 : start], "little")
                found.append(Shader(name, np.frombuffer(data, "<u4", length, start).tolist()))
    return found
