"""A module of pure StableHLO: entry functions, then decompositions, then baked weights."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .emit import Emitter, Named, check_entry_name, joined, literal, quote, types_of
from .errors import TraceError
from .graph import Attribute, Composite, Graph, Scan, check_composite_name, parameters_of, trace
from .ops.basic import axis_indices, equal, take, where
from .primitives import Parameter
from .shapes import DType, TensorType
from .tensor import Tensor, constant

COMPOSITE_VERSION = 1

Policy = bool | str | Collection[str]
"""The composites that stay whole: all, none, or those of these names."""


@dataclass(frozen=True)
class Entry:
    """A graph, with a name and a meaning for each of its inputs and outputs, in order."""

    graph: Graph
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    def __post_init__(self) -> None:
        if not (isinstance(self.inputs, Mapping) and isinstance(self.outputs, Mapping)):
            raise TraceError("An Entry's inputs and outputs each map a name to its meaning.")
        given = len(self.inputs), len(self.outputs)
        needed = len(self.graph.inputs), len(self.graph.outputs)
        if given != needed:
            raise TraceError(f"The graph has {needed} inputs and outputs, but {given} are named.")

    @classmethod
    def of(cls, entry: "Entry | Graph") -> "Entry":
        if isinstance(entry, Entry):
            return entry
        if not isinstance(entry, Graph):
            raise TraceError(f"Export the graph that trace gives, not a {type(entry).__name__}.")
        return cls(
            entry,
            {f"input{index}": "" for index in range(len(entry.inputs))},
            {f"output{index}": "" for index in range(len(entry.outputs))},
        )


class ModuleWriter:
    """Unless they are `baked`, an entry takes its weights as arguments, after its inputs."""

    def __init__(self, composites: Policy, *, baked: bool) -> None:
        self._policy = [composites] if isinstance(composites, str) else composites
        for name in () if isinstance(self._policy, bool) else self._policy:
            check_composite_name(name)
        self._baked = baked
        self._decompositions: dict[tuple[str, str, str], str] = {}

    def pieces(self, entries: Mapping[str, Entry]) -> Iterator[str]:
        """The text, with one weight at most in each piece."""
        yield "module {\n"
        for name, entry in entries.items():
            check_entry_name(name)
            yield f"  func.func @{name}{self._entry(entry)}"
        for (_, _, body), symbol in self._decompositions.items():
            yield f"  func.func private {symbol}{body}"
        if self._baked:
            # A function for each, so that entries share one copy.
            for weight in parameters_of(entry.graph for entry in entries.values()).values():
                function = _Function(self, [])
                body = function.text([function.constant(weight.read())])
                yield f"  func.func private {_weight_symbol(weight)}{body}"
        yield "}\n"

    def keeps(self, op: Composite) -> bool:
        return self._policy if isinstance(self._policy, bool) else op.name in self._policy

    def decomposition(self, op: Composite) -> str:
        """The symbol of the private function that says what `op` means."""
        function = _Function(self, [x.type for x in op.body.inputs])
        body = function.text(function.graph(op.body, function.arguments))
        symbol = "@" + quote(f"{op.name}.impl{len(self._decompositions)}")
        return self._decompositions.setdefault((op.name, _dictionary(op.attributes), body), symbol)

    def _entry(self, entry: Entry) -> str:
        weights = {} if self._baked else parameters_of([entry.graph])
        types = [x.type for x in entry.graph.inputs]
        function = _Function(self, types + [weight.type for weight in weights.values()])
        function.passed = dict(zip(weights, function.arguments[len(types) :], strict=True))
        results = function.graph(entry.graph, function.arguments[: len(types)])
        return function.text(results, [*entry.inputs, *weights], list(entry.outputs))


class _Function(Emitter):
    def __init__(self, module: ModuleWriter, types: Sequence[TensorType]) -> None:
        super().__init__()
        self.arguments = [Named(f"%arg{index}", type_) for index, type_ in enumerate(types)]
        self.passed: dict[str, Named] = {}
        self._module = module
        self._lines: list[str] = []

    def write(self, text: str, type_: TensorType) -> Named:
        result = Named(f"%{len(self._lines)}", type_)
        self._lines.append(f"    {result} = {text}\n")
        return result

    def weight(self, parameter: Parameter) -> Named:
        if parameter.name in self.passed:
            return self.passed[parameter.name]
        call = f"func.call {_weight_symbol(parameter)}() : () -> {parameter.type}"
        return self.shared(call, parameter.type)

    def composite(self, op: Composite, operands: Sequence[Named]) -> list[Named]:
        if not self._module.keeps(op):
            return super().composite(op, operands)
        attributes = (
            f" {{composite_attributes = {_dictionary(op.attributes)},"
            f" decomposition = {self._module.decomposition(op)},"
            f" version = {COMPOSITE_VERSION} : i32}}"
        )
        (result,) = op.body.outputs
        return [self.op(f"composite {quote(op.name)}", operands, result.type, attributes)]

    def scan(self, op: Scan, operands: Sequence[Named], stacked: TensorType) -> list[Named]:
        (state, *sequences), name = operands, f"%loop{len(self._lines)}"
        zero, one, count = (self.size(extent) for extent in (0, 1, stacked.shape[0]))
        blank = self._traced(lambda: constant(0, stacked.dtype).broadcast_to(stacked.shape))
        first = [zero, blank, state]
        at, rows, state = carried = [Named(f"{name}_{n}", x.type) for n, x in enumerate(first)]
        bound = joined([f"{x} = {value}" for x, value in zip(carried, first, strict=True)])
        self._lines.append(f"    {name}:3 = stablehlo.while({bound}) : {types_of(first)} cond {{\n")
        with self.region():
            self._return(self.op("compare LT,", [at, count], TensorType((), DType.BOOL)))
        self._lines.append("    } do {\n")
        with self.region():
            row, state = self.graph(
                op.body, [state, *(self._traced(take, x, at) for x in sequences)]
            )
            rows = self._traced(_with_row, rows, at, row)
            self._return(self.op("add", [at, one], at.type), rows, state)
        self._lines.append("    }\n")
        return [Named(f"{name}#1", stacked), Named(f"{name}#2", state.type)]

    def _return(self, *results: Named) -> None:
        self._lines.append(f"    stablehlo.return {joined(results)} : {types_of(results)}\n")

    def _traced(self, function: Callable[..., Tensor], *operands: Named) -> Named:
        return self.graph(trace(function, *(x.type for x in operands)), operands)[0]

    def text(
        self, results: Sequence[Named], inputs: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> str:
        """All that follows the function's name."""
        taken = _labelled([f"{x}: {x.type}" for x in self.arguments], inputs)
        given = _labelled([str(x.type) for x in results], outputs)
        ending = f"    return {joined(results)} : {types_of(results)}\n  }}\n"
        return "".join([f"({taken}) -> ({given}) {{\n", *self._lines, ending])


def _with_row(rows: Tensor, at: Tensor, row: Tensor) -> Tensor:
    """IREE lowers no `dynamic_update_slice` of a dynamic tensor."""
    return where(equal(axis_indices(rows.shape, 0), at), row, rows)


def _labelled(items: Sequence[str], names: Sequence[str]) -> str:
    if not names:
        return joined(items)
    pairs = zip(items, names, strict=True)
    return joined([f"{item} {{skdeploy.name = {quote(name)}}}" for item, name in pairs])


def _weight_symbol(weight: Parameter) -> str:
    # No decomposition's name ends like this, and no entry's holds a dot.
    return "@" + quote(f"{weight.name}.weight_value")


def _dictionary(attributes: Mapping[str, Attribute]) -> str:
    def key(name: str) -> str:
        return name if name.isascii() and name.isidentifier() else quote(name)

    items = [f"{key(name)} = {_attribute(value)}" for name, value in sorted(attributes.items())]
    return f"{{{joined(items)}}}"


def _attribute(value: Attribute) -> str:
    match value:
        case bool():
            return literal(np.array(value))
        case int():
            return f"{value} : i64"
        case float():
            return f"{literal(np.array(value, np.float32))} : f32"
        case str():
            return quote(value)
