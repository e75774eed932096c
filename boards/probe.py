"""The entry `probe`, which runs each quantised projection's kernels once, on known inputs.

    probe() -> (actual: Nxf32, expected: Nxf32, sizes: Kxi32)

A model's logits cannot be checked finely. A difference in the last bit moves an activation to the
next integer, which moves more in the next layer, and after a few layers two good devices differ by
all the noise of rounding. One kernel, on inputs that lie clear of every tie, has one right answer.
"""

from bisect import bisect_left
from functools import partial
from itertools import accumulate

import numpy as np

from ..export import primitives as p
from ..export.evaluation import evaluate
from ..export.graph import Composite, Graph, trace
from ..export.shapes import Array, Dim, DType, Extent, TensorType, named_dims, resolve
from ..export.stored import with_stored_values
from ..export.tensor import Node, weight
from .host import DeviceTensor, allocate
from .kernels.values import as_value
from .lower import Module
from .rounding import Rounding, codes_before_rounding

PROBE = "probe"

_ROWS = 5
"""For a kernel that takes any number: more than a tile of tokens, and not a multiple of one."""
_WIDEST = 1 << 14
"""This leaves out a real output head, whose answers would take megabytes."""
_TIE_MARGIN = 2e-4
"""In steps. A few roundings of f32 move a code of 127 by a quarter of this."""
_MOST_DRAWS = 1000
_LARGEST_DIM = 1 << 20


def probe_cases(module: Module) -> list[tuple[Graph, list[Array]]]:
    """Returns a piece of the model for each kernel that rounds its input, and inputs for it."""
    rounding = Rounding(module.plan, module.kernels)
    kinds: dict[object, Graph] = {}
    for piece in module.fused:
        if any(map(rounding.input_code, piece.nodes)) and _is_small(piece):
            kinds.setdefault(_kind(piece, rounding), piece)
    drawn = [(piece, _clear_of_ties(piece, rounding)) for piece in kinds.values()]
    return [(piece, inputs) for piece, inputs in drawn if inputs]


def add_probe(module: Module) -> None:
    """Adds the entry for the graphs that the module has so far, unless it would test nothing."""
    if not (cases := probe_cases(module)):
        return
    rounding = Rounding(module.plan, module.kernels)
    expected = [
        rounding.evaluate(with_stored_values(piece, module.plan), *inputs)[0].ravel()
        for piece, inputs in cases
    ]
    sizes = [values.size for values in expected]

    def stored(name: str, values: Array) -> DeviceTensor:
        return module.call(module.prepare(trace(lambda: weight(f"{PROBE}.{name}", values))), [])[0]

    def probe() -> list[DeviceTensor]:
        actual = allocate([sum(sizes)])
        for number, ((piece, inputs), end) in enumerate(zip(cases, accumulate(sizes), strict=True)):
            arguments = [
                _as_type(stored(f"{number}.{at}", values), x.type)
                for at, (x, values) in enumerate(zip(piece.inputs, inputs, strict=True))
            ]
            dims = _dims_behind(piece.outputs[0].shape[0])
            known = {dim: as_value(value) for dim, value in dims.items()}
            [y] = module.call(module.prepare(piece), arguments, known)
            actual = actual.with_rows(end - sizes[number], y.reshape([sizes[number]]))
        answers = {"expected": np.concatenate(expected), "sizes": np.array(sizes, np.int32)}
        return [actual, *(stored(name, values) for name, values in answers.items())]

    module.add_function(PROBE, [], probe)


def _count(extent: Extent) -> int:
    return _ROWS if isinstance(extent, Dim) else extent


def _dims_behind(rows: Extent) -> dict[Dim, int]:
    """Returns values that give `_ROWS` rows, such as the samples for that many frames, or none.

    A kernel may size its buffers from these, and not from the rows.
    """
    zeros = dict.fromkeys(named_dims(rows), 0)

    def rows_at(dim: Dim, value: int) -> int:
        return resolve(rows, zeros | {dim: value})

    for dim in zeros:
        value = bisect_left(range(_LARGEST_DIM), _ROWS, key=partial(rows_at, dim))
        if rows_at(dim, value) == _ROWS:
            return zeros | {dim: value}
    return {}


def _is_small(piece: Graph) -> bool:
    """Whether its inputs are a few rows each. An encoder of fixed length takes too many."""
    rows = piece.outputs[0].shape[0]
    are_few = bool(_dims_behind(rows)) if isinstance(rows, Dim) else rows <= _ROWS
    return are_few and all(
        x.dtype == DType.F32 and x.shape[:-1] == (rows,) and _count(x.shape[-1]) <= _WIDEST
        for x in (*piece.inputs, *piece.outputs)
    )


def _kind(piece: Graph, rounding: Rounding) -> object:
    """Returns what the layers that share their kernels have in common."""

    def describe(node: Node) -> object:
        op = node.primitive
        if isinstance(op, p.Parameter):
            return rounding.plan.format_of(op)
        return (op.name, *op.attributes.items()) if isinstance(op, Composite) else op

    return tuple((describe(node), *map(str, node.types)) for node in piece.nodes)


def _clear_of_ties(piece: Graph, rounding: Rounding) -> list[Array]:
    """Returns seeded inputs that every good device rounds alike, or none if it finds none."""
    # A code of 16 bits that goes the other way changes too little to matter.
    rounded = (node.operands[0] for node in piece.nodes if rounding.input_code(node) == 127)
    before = Graph(piece.inputs, tuple({x.key: x for x in rounded}.values()))
    random = np.random.RandomState(0)
    inputs = [np.empty([*map(_count, x.shape)], np.float32) for x in piece.inputs]
    is_near = np.ones(_count(piece.outputs[0].shape[0]), bool)
    for _ in range(_MOST_DRAWS):
        for values in inputs:
            values[is_near] = random.standard_normal(values[is_near].shape)
        is_near[:] = False
        for x in evaluate(before, *inputs):
            is_near |= (abs(codes_before_rounding(x, 127) % 1 - 0.5) < _TIE_MARGIN).any((1, 2))
        if not is_near.any():
            return inputs
    return []


def _as_type(tensor: DeviceTensor, type_: TensorType) -> DeviceTensor:
    """Returns `tensor` with the type's dynamic axes, so that it meets the model's own kernels."""
    pairs = zip(tensor.extents, type_.shape, strict=True)
    return tensor.reshape([as_value(n) if isinstance(e, Dim) else n for n, e in pairs])
