"""Writes a kernel, given as a Python function over Values, as a `stream.executable`.

def row_sums(rows: Value, x: Binding, y: Binding) -> None:
    inputs, row = x.view(F32), workgroup_id(0)
    total = Var(const(0, F32))
    for column in loop(0, 64):
        total.value += inputs.load(row * 64 + column)
    y.view(F32).store(row, total.value)

kernel = build_kernel("row_sums", row_sums, lambda rows: [rows], scalars=1, bindings=2)
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ..dispatch import Kernel
from .values import (
    FUNCTION,
    INDEX,
    Function,
    Index,
    Type,
    Value,
    as_value,
    fresh_name,
    op,
    statement,
)

CPU_PIPELINE = "pipeline = #iree_cpu.pipeline<Default>"

_UNBOUNDED = 2**31 - 1
_VARIABLES: ContextVar[list["Var"]] = ContextVar("variables")


class Var:
    """A value that loops and branches may replace. It lives until its region closes."""

    def __init__(self, value: Value) -> None:
        self.value = value
        _VARIABLES.get().append(self)


@contextmanager
def _region() -> Iterator[list[str]]:
    regions, variables = FUNCTION.get().regions, _VARIABLES.get()
    outer = len(variables)
    regions.append([])
    yield regions[-1]
    regions.pop()
    del variables[outer:]


def _names(values: Sequence[Value]) -> str:
    return ", ".join(map(str, values))


def _types(values: Sequence[Value]) -> str:
    return ", ".join(str(value.type) for value in values)


def _typed(values: Sequence[Value]) -> str:
    return f"{_names(values)} : {_types(values)}" if values else ""


def _block(lines: Sequence[str], last: str) -> str:
    return "{\n" + "\n".join([*lines, last]) + "\n}"


def _values(variables: Sequence[Var]) -> list[Value]:
    return [variable.value for variable in variables]


def _rename(variables: Sequence[Var]) -> list[Value]:
    for variable in variables:
        variable.value = Value(fresh_name(), variable.value.type)
    return _values(variables)


def _assign(variables: Sequence[Var], text: str) -> None:
    statement(f"{_names(_rename(variables))} = {text}" if variables else text)


def _bind(arguments: Sequence[Value], initial: Sequence[Value]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in zip(arguments, initial, strict=True))


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """A loop on the device; its Python body runs once. Never `break` out of it.

    It carries every live Var, and the compiler drops those that do not change.
    """
    bounds = f"{as_value(start)} to {as_value(stop)} step {as_value(step)}"
    carried = list(_VARIABLES.get())
    initial, arguments = _values(carried), _rename(carried)
    counter = Value(fresh_name(), INDEX)
    with _region() as body:
        yield counter
    state = f"iter_args({_bind(arguments, initial)}) -> ({_types(initial)})" if carried else ""
    block = _block(body, f"scf.yield {_typed(_values(carried))}")
    _assign(carried, f"scf.for {counter} = {bounds} {state} {block}")


@contextmanager
def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Repeat the body while a condition on the live Vars holds."""
    carried = list(_VARIABLES.get())
    initial, tested = _values(carried), _rename(carried)
    with _region() as test:
        again = condition()
    arguments = ", ".join(f"{value}: {value.type}" for value in _rename(carried))
    with _region() as body:
        yield
    before = _block(test, f"scf.condition({again}) {_typed(tested)}")
    after = _block([f"^body({arguments}):", *body], f"scf.yield {_typed(_values(carried))}")
    signature = f"({_types(initial)}) -> ({_types(initial)})"
    _assign(carried, f"scf.while ({_bind(tested, initial)}) : {signature} {before} do {after}")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Run the body only if the condition holds. Otherwise every Var keeps its value."""
    before = {variable: variable.value for variable in _VARIABLES.get()}
    with _region() as body:
        yield
    changed = [variable for variable, value in before.items() if variable.value is not value]
    kept = [before[variable] for variable in changed]
    taken = _block(body, f"scf.yield {_typed(_values(changed))}")
    skipped = _block([], f"scf.yield {_typed(kept)}")
    _assign(changed, f"scf.if {condition} -> ({_types(kept)}) {taken} else {skipped}")


@dataclass(frozen=True)
class Buffer:
    """A flat array. Offsets count elements."""

    name: str
    element: Type
    memref: str

    def load(self, offset: Index, lanes: int = 0) -> Value:
        """One element, or a vector of `lanes` consecutive ones."""
        type = self.element[lanes or self.element.lanes]
        at = f"{self.name}[{as_value(offset)}] : {self.memref}"
        return op(f"vector.load {at}, {type}" if lanes else f"memref.load {at}", type)

    def store(self, offset: Index, value: Value) -> None:
        at = f"{value}, {self.name}[{as_value(offset)}] : {self.memref}"
        whole = value.type == self.element
        statement(f"memref.store {at}" if whole else f"vector.store {at}, {value.type}")

    def prefetch(self, offset: Index, level: int = 1) -> None:
        """Ask a CPU to fetch into that level of its cache. The offset may lie outside."""
        at = f"{self.name}[{as_value(offset)}]"
        statement(f"memref.prefetch {at}, read, locality<{4 - level}>, data : {self.memref}")


@dataclass(frozen=True)
class Binding:
    """One tensor of a dispatch, as untyped memory."""

    name: str

    def view(self, element: Type, size: Index = _UNBOUNDED) -> Buffer:
        """See it as an array of `element`, which may be a vector type. Views may overlap."""
        name, memref = fresh_name(), f"memref<?x{element}>"
        subspan = f"stream.binding.subspan {self.name}[{as_value(0)}] : !stream.binding"
        statement(f"{name} = {subspan} -> {memref}{{{as_value(size)}}}")
        return Buffer(name, element, memref)


def local_array(element: Type, size: int, space: str = "") -> Buffer:
    """An uninitialised array on the stack, or in a memory space such as a GPU workgroup's."""
    name = fresh_name()
    if space:
        memref = f"memref<{size}x{element}, {space}>"
        allocation = f"memref.alloc() : {memref}"
    else:
        memref = f"memref<{size}x{element}>"
        allocation = f"memref.alloca() alignment = 64 : {memref}"
    # At the top of the function, so that no loop repeats it.
    FUNCTION.get().regions[0].insert(0, f"{name} = {allocation}")
    return Buffer(name, element, memref)


def workgroup_id(axis: int) -> Value:
    return op(f"stream.dispatch.workgroup.id[{axis}] : index", INDEX)


def ceil_div(count: Index, size: int) -> Index:
    return (count + (size - 1)) // size


@contextmanager
def open_function() -> Iterator[list[str]]:
    function = Function()
    opened, variables = FUNCTION.set(function), _VARIABLES.set([])
    try:
        yield function.regions[0]
    finally:
        FUNCTION.reset(opened)
        _VARIABLES.reset(variables)


def build_kernel(
    name: str,
    body: Callable[..., None],
    workgroups: Callable[..., Sequence[Index]],
    *,
    scalars: int,
    bindings: int,
    translation: str = CPU_PIPELINE,
) -> Kernel:
    """Trace `body(*scalars, *bindings)` and `workgroups(*scalars)`, which gives up to 3 counts.

    The name gets a hash of the text, so equal kernels share one executable.
    """
    indices = [Value(f"%scalar{n}", INDEX) for n in range(scalars)]
    buffers = [Binding(f"%binding{n}") for n in range(bindings)]
    with open_function() as counting:
        counts = [as_value(count) for count in [*workgroups(*indices), 1, 1][:3]]
    with open_function() as lines:
        body(*indices, *buffers)
    workload = [f"{index}: index" for index in indices]
    arguments = ", ".join(workload + [f"{buffer.name}: !stream.binding" for buffer in buffers])
    export = f"workgroups({', '.join(workload)}) -> (index, index, index) " + _block(
        counting, f"stream.return {_typed(counts)}"
    )
    attributes = f"translation_info = #iree_codegen.translation_info<{translation}>"
    function = f"({arguments}) attributes {{{attributes}}} {_block(lines, 'return')}"
    name += "_" + hashlib.sha256((export + function).encode()).hexdigest()[:8]
    return Kernel(
        name,
        f"stream.executable private @{name} {{\n"
        f"stream.executable.export public @{name} {export}\n"
        f"builtin.module {{\nfunc.func @{name}{function}\n}}\n}}\n",
    )
