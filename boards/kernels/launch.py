"""From a kernel's description and named tensors to a dispatch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ...export.shapes import Extent, TensorType
from ...export.tensor import Tensor
from ..dispatch import InPlace, Kernel, dispatch
from .builder import CPU_PIPELINE, Binding, build_kernel
from .values import Index, Value, const

Memory = Mapping[str, Binding]
Extents = Mapping[str, Value]


class Program(ABC):
    """A kernel. Subclasses are frozen dataclasses, so that equal ones are written only once."""

    @property
    def translation(self) -> str:
        return CPU_PIPELINE

    @abstractmethod
    def workgroups(self, extents: Extents) -> Sequence[Index]: ...

    @abstractmethod
    def run(self, memory: Memory, extents: Extents) -> None:
        """One workgroup's work."""

    def launch(
        self,
        operands: Mapping[str, Tensor | None],
        results: Mapping[str, TensorType | None],
        **extents: Extent,
    ) -> tuple[Tensor, ...]:
        """An operand of None is left out. A result of None is that operand, written in place."""
        tensors = {name: tensor for name, tensor in operands.items() if tensor is not None}
        names = (*tensors, *(name for name, type in results.items() if type))
        static = tuple((name, size) for name, size in extents.items() if isinstance(size, int))
        dynamic = {name: size for name, size in extents.items() if not isinstance(size, int)}
        return dispatch(
            _write(self, names, static, tuple(dynamic)),
            list(dynamic.values()),
            list(tensors.values()),
            [type or InPlace(names.index(name)) for name, type in results.items()],
        )


@lru_cache(maxsize=128)
def _write(
    program: Program,
    names: tuple[str, ...],
    static: tuple[tuple[str, int], ...],
    dynamic: tuple[str, ...],
) -> Kernel:
    def extents(scalars: Sequence[Value]) -> Extents:
        return {name: const(size) for name, size in static} | dict(
            zip(dynamic, scalars, strict=True)
        )

    def body(*arguments: Value | Binding) -> None:
        bindings = [each for each in arguments if isinstance(each, Binding)]
        scalars = [each for each in arguments if isinstance(each, Value)]
        program.run(dict(zip(names, bindings, strict=True)), extents(scalars))

    return build_kernel(
        type(program).__name__.lower(),
        body,
        lambda *scalars: program.workgroups(extents(scalars)),
        scalars=len(dynamic),
        bindings=len(names),
        translation=program.translation,
    )
