"""Calling a hand-written kernel from a traced graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..export.primitives import Primitive
from ..export.shapes import Extent, TensorType
from ..export.tensor import Tensor, apply_many


@dataclass(frozen=True)
class Kernel:
    """A `stream.executable` called `name` that exports one function of the same name.

    The function takes the scalars as `index`, then a binding for each operand, then one for each
    result that is not written in place. The scalars are the workload too.
    """

    name: str
    mlir: str


@dataclass(frozen=True)
class InPlace:
    """A result that is the operand at this position, after the kernel has written to it."""

    operand: int


@dataclass(frozen=True, eq=False)
class Dispatch(Primitive):
    kernel: Kernel
    scalars: tuple[Extent, ...]
    results: tuple[TensorType | InPlace, ...]

    def infer(self, *operands: TensorType) -> list[TensorType]:
        return [operands[r.operand] if isinstance(r, InPlace) else r for r in self.results]


def dispatch(
    kernel: Kernel,
    scalars: Sequence[Extent],
    operands: Sequence[Tensor],
    results: Sequence[TensorType | InPlace],
) -> tuple[Tensor, ...]:
    """Runs `kernel`. A scalar may be any sum or quotient of the graph's dynamic extents."""
    return apply_many(Dispatch(kernel, tuple(scalars), tuple(results)), *operands)
