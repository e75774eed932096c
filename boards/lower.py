"""Lowering traced graphs to IREE's input for one board: StableHLO, kernels and host code."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

from ..export import primitives as p
from ..export.emit import Emitter, Named, check_entry_name, joined, quote
from ..export.graph import Graph, Scan, parameters_of
from ..export.quantize import WeightPlan
from ..export.rewrites import WeightNames, as_built
from ..export.shapes import Dim, DType, Extent, Product, Quotient, Shape, TensorType, unbound_dim
from ..export.stored import store_matrices
from .cache import WriteRows
from .dispatch import Dispatch, InPlace
from .fuse import use_kernels
from .host import DeviceTensor, allocate, value_type
from .kernels.builder import Var, loop, open_function
from .kernels.interface import KernelSet
from .kernels.values import I32, Index, Type, Value, as_value, fresh_name, op, statement

PARAMETER_SCOPE = "model"

# IREE loses track of which device holds a tensor that a loop carries, and would copy the whole
# cache "to" the device on every step. It drops that copy once told that the two share memory.
_TOPOLOGY = "#hal.device.topology<links = [(@__device_0 -> @__device_0 = {unified_memory = true})]>"

# IREE would inline a weight whose values are all equal, and then fail to schedule it in a loop.
_NEVER_INLINED = "<inlining_policy = #util.inline.never>"


@dataclass(frozen=True)
class Updated:
    """An entry's input that it may overwrite. IREE would copy any other before writing to it."""

    type: TensorType


class Module:
    """The text of one IREE module, and the weights that it refers to."""

    def __init__(
        self, plan: WeightPlan, kernels: KernelSet | None, max_binding_bytes: int | None
    ) -> None:
        self.plan, self.kernels, self.max_binding_bytes = plan, kernels, max_binding_bytes
        self.entries: dict[str, str] = {}
        """Each function's signature."""
        self.parameters: dict[str, p.Parameter] = {}
        self.executables: dict[str, str] = {}
        self.graphs: list[Graph] = []
        self.fused: list[Graph] = []
        """The pieces of the traced graphs that kernels replaced."""
        self._names = WeightNames()
        self._functions: list[str] = []

    def prepare(self, graph: Graph) -> Graph:
        """`graph` with the board's kernels and stored weights, ready for `call`."""
        graph = as_built(self._names.made_distinct(graph))
        if self.kernels:
            graph = use_kernels(graph, self.kernels, self.plan, self.fused)
        graph = store_matrices(graph, self.plan, max_bytes=self.max_binding_bytes)
        self.graphs.append(graph)
        self.parameters = parameters_of(self.graphs)
        return graph

    def call(
        self, graph: Graph, arguments: Sequence[DeviceTensor], dims: Mapping[Dim, Index] = {}
    ) -> list[DeviceTensor]:
        """Inlines a prepared graph. `dims` gives the extents that no argument has as an axis."""
        known, named = dict(dims), []
        for tensor, argument in zip(graph.inputs, arguments, strict=True):
            named.append(Named(argument.value.name, tensor.type))
            for extent, value in zip(tensor.shape, argument.extents, strict=True):
                if isinstance(extent, Dim):
                    known.setdefault(extent, value)
        emitter = _BoardEmitter(self, known)
        return [emitter.on_device(result) for result in emitter.graph(graph, named)]

    def add_function(
        self,
        name: str,
        inputs: Iterable[TensorType | Updated | Type],
        body: Callable[..., Sequence[DeviceTensor | Value]],
        attributes: Mapping[str, str] = {},
    ) -> None:
        """Adds an entry, whose host code `body` writes.

        `body` is given a DeviceTensor for each tensor, and a Value for each scalar.
        """
        check_entry_name(name)
        with open_function() as lines:
            pairs = [_argument(type_) for type_ in inputs]
            results = body(*(argument for _, argument in pairs))
        values = [x.value if isinstance(x, DeviceTensor) else x for x in results]
        given, returned = joined([x.type for _, x in pairs]), joined([x.type for x in values])
        self.entries[name] = f"({given}) -> ({returned})"
        declared = joined([f"{x}: {x.type}" for x, _ in pairs])
        listed = joined([f"{key} = {quote(text)}" for key, text in attributes.items()])
        reflection = f" attributes {{iree.reflection = {{{listed}}}}}" if attributes else ""
        opening = f"func.func @{name}({declared}) -> ({returned}){reflection} {{"
        self._functions += [opening, *lines, f"return {joined(values)} : {returned}", "}"]

    def text(self) -> str:
        weights = [
            f"util.global private {_global(name)} {_NEVER_INLINED} = "
            f'#flow.parameter.named<"{PARAMETER_SCOPE}"::{quote(name)}> : {parameter.type}'
            for name, parameter in self.parameters.items()
        ]
        body = "\n".join([*weights, *self.executables.values(), *self._functions])
        return f"module attributes {{stream.topology = {_TOPOLOGY}}} {{\n{body}\n}}\n"


def _argument(type_: TensorType | Updated | Type) -> tuple[Value, DeviceTensor | Value]:
    """An entry's argument as it is declared, and as its body sees it."""
    if isinstance(type_, Updated):
        view = Value(fresh_name(), Type("!hal.buffer_view"))
        return view, DeviceTensor.take_over(view, type_.type)
    if isinstance(type_, TensorType):
        value = Value(fresh_name(), value_type(type_))
        return value, DeviceTensor.measure(value, type_)
    scalar = Value(fresh_name(), type_)
    return scalar, scalar


def _global(name: str) -> str:
    return "@" + quote(f"weight.{name}")


def _collapsed_groups(shape: Shape) -> list[list[int]]:
    """Axes grouped so that the two sides of a reshape collapse to one shape."""
    groups: list[list[int]] = []
    units: list[int] = []
    for run in p.static_runs(shape):
        if Shape(shape[axis] for axis in run).volume == 1:
            units = list(run)
        else:
            groups.append(list(run))
        if run.stop < len(shape):
            groups.append([*units, run.stop])
            units = []
    groups[-1] += units
    return groups


class _BoardEmitter(Emitter):
    """Keeps extents on the host, and uses IREE's own ops where StableHLO's do not lower."""

    def __init__(self, module: Module, dims: dict[Dim, Index]) -> None:
        super().__init__()
        self._module, self._dims = module, dims

    def index(self, extent: Extent) -> Index:
        if not isinstance(extent, Dim):
            return extent
        if extent not in self._dims:
            total: Index = extent.offset
            for atom, count in extent.terms:
                if isinstance(atom, Quotient):
                    total += self.index(atom.dividend) // atom.divisor * count
                elif isinstance(atom, Product):
                    total += reduce(mul, map(self.index, atom.factors)) * count
                elif Dim(atom) in self._dims:
                    total += self._dims[Dim(atom)] * count
                else:
                    raise unbound_dim(atom)
            self._dims[extent] = total
        return self._dims[extent]

    def on_device(self, x: Named) -> DeviceTensor:
        extents = tuple(map(self.index, x.type.shape))
        return DeviceTensor(Value(x.name, value_type(x.type)), x.type, extents)

    def write(self, text: str, type_: TensorType) -> Named:
        return Named(op(text, value_type(type_)).name, type_)

    def weight(self, parameter: p.Parameter) -> Named:
        type_ = parameter.type
        return self.shared(f"util.global.load {_global(parameter.name)} : {type_}", type_)

    def size(self, extent: Extent) -> Named:
        return self._from_extents([extent], TensorType((), DType.I32))

    def sizes(self, extents: Sequence[Extent]) -> Named:
        return self._from_extents(extents, TensorType([len(extents)], DType.I32))

    def _from_extents(self, extents: Sequence[Extent], type_: TensorType) -> Named:
        words = [as_value(self.index(extent)).to(I32) for extent in extents]
        return self.write(f"tensor.from_elements {joined(words)} : {type_}", type_)

    def _mixed(self, extents: Sequence[Extent]) -> str:
        return (
            f"[{joined([as_value(self.index(e)) if isinstance(e, Dim) else e for e in extents])}]"
        )

    def dynamic_reshape(self, x: Named, type_: TensorType) -> Named:
        source = x.type.shape
        if not p.keeps_dynamic_axes(source, type_.shape):
            before, after = (self.on_device(Named(x.name, each)).sized for each in (x.type, type_))
            return self.write(f"flow.tensor.reshape {x} : {before} -> {after}", type_)
        groups, regrouped = _collapsed_groups(source), _collapsed_groups(type_.shape)
        if len(groups) < len(source):
            extents = [Shape(source[axis] for axis in group) for group in groups]
            flat = [e.volume if e.is_static else e[e.dynamic_axes[0]] for e in extents]
            middle = TensorType(flat, type_.dtype)
            x = self.write(f"tensor.collapse_shape {x} {groups} : {x.type} into {middle}", middle)
        if len(regrouped) < len(type_.shape):
            shape = f"output_shape {self._mixed(type_.shape)}"
            x = self.write(
                f"tensor.expand_shape {x} {regrouped} {shape} : {x.type} into {type_}", type_
            )
        return x

    def dynamic_slice(self, op: p.Slice, x: Named, type_: TensorType) -> Named:
        bounds = " ".join(map(self._mixed, (op.starts, type_.shape, op.steps)))
        return self.write(f"tensor.extract_slice {x}{bounds} : {x.type} to {type_}", type_)

    def dynamic_concatenate(
        self, op: p.Concatenate, parts: Sequence[Named], type_: TensorType
    ) -> Named:
        signature = f"({joined([x.type for x in parts])}) -> {type_}"
        return self.write(f"tensor.concat dim({op.axis}) {joined(parts)} : {signature}", type_)

    def scan(self, op: Scan, operands: Sequence[Named], stacked: TensorType) -> list[Named]:
        def row_of(x: DeviceTensor, at: Value) -> Named:
            row = x.rows(at, 1).reshape(x.extents[1:])
            return Named(row.value.name, row.type)

        first, *sequences = map(self.on_device, operands)
        blank = allocate([self.index(extent) for extent in stacked.shape], stacked.dtype)
        rows, state = Var(blank.value), Var(first.value)
        for at in loop(0, blank.extents[0]):
            with self.region():
                given = [Named(state.value.name, first.type), *(row_of(x, at) for x in sequences)]
                row, after = map(self.on_device, self.graph(op.body, given))
            made = blank.holding(rows.value).with_rows(at, row.reshape([1, *row.extents]))
            rows.value, state.value = made.value, after.value
        return [Named(rows.value.name, stacked), Named(state.value.name, first.type)]

    def results(
        self, op: p.Primitive, operands: Sequence[Named], types: Sequence[TensorType]
    ) -> list[Named]:
        if isinstance(op, Dispatch):
            return self._dispatch(op, operands, types)
        if isinstance(op, WriteRows):
            buffer, rows = map(self.on_device, operands)
            return [Named(buffer.with_rows(self.index(op.start), rows).value.name, types[0])]
        return super().results(op, operands, types)

    def _dispatch(
        self, op: Dispatch, operands: Sequence[Named], types: Sequence[TensorType]
    ) -> list[Named]:
        name = op.kernel.name
        self._module.executables[name] = op.kernel.mlir
        scalars = [as_value(self.index(scalar)) for scalar in op.scalars]
        results = [Named(fresh_name(), type_) for type_ in types]
        given = ["index"] * len(scalars) + [self.on_device(x).sized for x in operands]
        returned = [
            (f"{operands[spec.operand]} as " if isinstance(spec, InPlace) else "")
            + self.on_device(result).sized
            for spec, result in zip(op.results, results, strict=True)
        ]
        workload = f"[{joined(scalars)}]" if scalars else ""
        statement(
            f"{joined(results)} = flow.dispatch @{name}::@{name}{workload}"
            f"({joined([*scalars, *operands])}) : ({joined(given)}) -> ({joined(returned)})"
        )
        return results
