"""Running a graph with NumPy: the reference that compiled modules are checked against."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .errors import TraceError
from .graph import Composite, Graph, Scan
from .primitives import Resolver
from .shapes import Array, Dim, TensorType, resolve
from .tensor import Node

Observer = Callable[[Node, Sequence[Array]], Array | None]
"""Sees each node and its operands' values. A result that it returns stands in for the node's."""


def bind_dims(types: Sequence[TensorType], arrays: Sequence[Array]) -> dict[Dim, int]:
    """The dynamic extents that `arrays` give to `types`. Refuses arrays that do not fit."""
    if len(arrays) != len(types):
        raise TraceError(f"The function takes {len(types)} inputs, not {len(arrays)}.")
    known: dict[Dim, int] = {}
    for position, (type_, array) in enumerate(zip(types, arrays, strict=True)):
        before = dict(known)
        expected = tuple(
            known.setdefault(extent, actual) if isinstance(extent, Dim) else extent
            for extent, actual in zip(type_.shape, array.shape, strict=False)
        )
        if (len(type_.shape), expected, type_.dtype.numpy) != (
            array.ndim,
            array.shape,
            array.dtype,
        ):
            earlier = [f", where {e} is {before[e]}" for e in before if e in type_.shape]
            raise TraceError(
                f"Input {position} must be {type_.dtype.numpy}{type_.shape}{''.join(earlier)}, "
                f"not {array.dtype}{list(array.shape)}."
            )
    return known


def evaluate(graph: Graph, *inputs: Array, observer: Observer | None = None) -> list[Array]:
    """The graph's outputs. Weights are read as they are used, and not kept."""
    arrays = [np.asarray(each) for each in inputs]
    known = bind_dims([tensor.type for tensor in graph.inputs], arrays)
    with np.errstate(all="ignore"):
        return _run(graph, arrays, partial(resolve, known=known), observer)


def _run(
    graph: Graph, inputs: Sequence[Array], size: Resolver, observer: Observer | None = None
) -> list[Array]:
    values = {tensor.node: [array] for tensor, array in zip(graph.inputs, inputs, strict=True)}
    last_use: dict[Node, Node | None] = {x.node: n for n in graph.nodes for x in n.operands}
    last_use |= {tensor.node: None for tensor in graph.outputs}

    def compute(node: Node) -> list[Array]:
        for type_ in node.types:
            if any(size(extent) < 0 for extent in type_.shape):
                raise TraceError(f"These inputs would make an extent of {type_.shape} negative.")
        # Reading weights only here keeps one layer's worth in memory, not the whole model.
        operands = [
            x.parameter.read() if x.parameter else values[x.node][x.index] for x in node.operands
        ]
        result: Array | list[Array] | None = observer(node, operands) if observer else None
        if result is None and isinstance(node.primitive, Composite):
            result = _run(node.primitive.body, operands, size)
        elif result is None and isinstance(node.primitive, Scan):
            result = _scan(node.primitive.body, operands, size)
        elif result is None:
            result = node.primitive.evaluate(size, *operands)
        arrays = result if isinstance(result, list) else [result]
        return [np.asarray(a, t.dtype.numpy) for a, t in zip(arrays, node.types, strict=True)]

    for node in graph.nodes:
        if not node.results[0].parameter or last_use[node] is None:
            values[node] = compute(node)
        for operand in node.operands:
            if last_use[operand.node] is node:
                values.pop(operand.node, None)
    return [values[tensor.node][tensor.index] for tensor in graph.outputs]


def _scan(body: Graph, operands: Sequence[Array], size: Resolver) -> list[Array]:
    (state, *sequences), made = operands, []
    for rows in zip(*sequences, strict=True):
        row, state = _run(body, [state, *rows], size)
        made.append(row)
    return [np.stack(made), state]
