"""What a compute shader has that a CPU kernel lacks: threads, shuffles and SPIR-V instructions."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..builder import Binding, Buffer, local_array, loop, workgroup_id
from ..launch import Extents, Program
from ..values import (
    F32,
    I32,
    INDEX,
    Index,
    Type,
    Value,
    as_value,
    const,
    fresh_name,
    minimum,
    op,
    statement,
    vector,
)

TEAM = 16
"""Lanes that exchange values: one Valhall subgroup, or an aligned part of a wider one."""

# The least that Vulkan lets a driver offer.
MOST_THREADS = 128
MOST_WORKGROUPS = 65535
SHARED_BYTES = 16 << 10


@dataclass(frozen=True)
class Shader(Program):
    """A kernel over a grid of tasks, each done by one workgroup."""

    subgroup: int

    @property
    def threads(self) -> int:
        return self.subgroup

    @property
    def translation(self) -> str:
        # A driver with another subgroup size then refuses the module, instead of miscomputing.
        return (
            "pipeline = #iree_gpu.spirv_pipeline<BaseLowering> "
            f"workgroup_size = [{self.threads}, 1, 1] subgroup_size = {self.subgroup}"
        )

    @abstractmethod
    def grid(self, extents: Extents) -> Sequence[Index]:
        """How many tasks there are along each axis."""

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [minimum(count, MOST_WORKGROUPS) for count in self.grid(extents)]

    def tasks(self, axis: int, extents: Extents) -> Iterator[Value]:
        """This workgroup's tasks: one, unless the axis is longer than a dispatch may be."""
        count = self.grid(extents)[axis]
        if isinstance(count, int) and count <= MOST_WORKGROUPS:
            return iter([workgroup_id(axis)])
        return loop(workgroup_id(axis), count, MOST_WORKGROUPS)


def thread_id() -> Value:
    return op("gpu.thread_id x", INDEX)


def view(binding: Binding, element: Type) -> Buffer:
    """`binding` as an array. Elements of 4 lanes are read and written 128 bits at a time.

    IREE may add an offset to a binding. Its SPIR-V lowering needs a strided type when it has, and
    refuses that type when the offset is a constant 0. So pass a 0 that it finds only later.
    """
    name, memref = fresh_name(), f"memref<?x{element}, strided<[1], offset: ?>>"
    subspan = f"stream.binding.subspan {binding.name}[{thread_id() // 4096}] : !stream.binding"
    statement(f"{name} = {subspan} -> {memref}{{{as_value(2**27)}}}")
    return Buffer(name, element, memref)


def shared_array(element: Type, size: int) -> Buffer:
    return local_array(element, size, "#gpu.address_space<workgroup>")


def barrier() -> None:
    statement("gpu.barrier")


def elements(vectors: Sequence[Value]) -> list[Value]:
    return [each[lane] for each in vectors for lane in range(each.type.lanes)]


def quads(scalars: Sequence[Value]) -> list[Value]:
    return [vector(scalars[start : start + 4]) for start in range(0, len(scalars), 4)]


def exchange(value: Value, mask: int) -> Value:
    """The value of the lane whose number differs from this one's by the bits of `mask`."""
    operands = f"{value}, {const(mask, I32)} : {value.type}, i32"
    return op(f"spirv.GroupNonUniformShuffleXor <Subgroup> {operands}", value.type)


def lane_masks(count: int, stride: int = 1) -> list[int]:
    return [stride << step for step in range(count.bit_length() - 1)]


def across_lanes(
    value: Value,
    count: int = TEAM,
    stride: int = 1,
    combine: Callable[[Value, Value], Value] = operator.add,
) -> Value:
    """Combines `count` lanes, `stride` apart, and gives each the result.

    A subgroup reduction would leave the order, and so the rounding, to the driver. Call this only
    where the whole workgroup arrives: elsewhere Vulkan does not promise that lanes run together.
    """
    for mask in lane_masks(count, stride):
        value = combine(value, exchange(value, mask))
    return value


def dot_bytes(left: Value, right: Value) -> Value:
    """The dot product of the four signed bytes in each of two words."""
    return op(f"spirv.SDot {left}, {right}, <PackedVectorFormat4x8Bit> : i32 -> i32", I32)


def unpack_halves(word: Value) -> Value:
    return op(f"spirv.GL.UnpackHalf2x16 {word} : i32 -> vector<2xf32>", F32[2])


# IREE would expand the math dialect's forms of these two into dozens of instructions.
def exp(x: Value) -> Value:
    return op(f"spirv.GL.Exp {x} : {x.type}", x.type)


def round_even(x: Value) -> Value:
    return op(f"spirv.GL.RoundEven {x} : {x.type}", x.type)
