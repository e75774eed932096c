"""Rewrites that change no result, and give a graph the form that formats and kernels expect."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from . import ops
from . import primitives as p
from .graph import Composite, Graph, Rewritten, is_composite, rewrite
from .ops.layers import EMBED, LINEAR
from .shapes import DType, Shape
from .tensor import Node, Tensor, apply, apply_many, derive

_OWN_NAMESPACES = ("skdeploy.", "skainet.")


class WeightNames:
    """Names the weights of one module. A second weight called `w` becomes `w#2`."""

    def __init__(self) -> None:
        self._namesakes: dict[str, list[p.Parameter]] = defaultdict(list)

    def made_distinct(self, graph: Graph) -> Graph:
        def rule(node: Node, rewritten: Rewritten) -> Sequence[Tensor] | None:
            if not isinstance(weight := node.primitive, p.Parameter):
                return None
            namesakes = self._namesakes[weight.name]
            if weight not in namesakes:
                namesakes.append(weight)
            earlier = namesakes.index(weight)
            name = f"{weight.name}#{earlier + 1}"
            return [apply(replace(weight, name=name))] if earlier else None

        return rewrite(graph, rule)


def as_built(graph: Graph) -> Graph:
    """Returns `graph` with every product by a matrix of weights as a linear layer over rows."""
    return rewrite(with_linear_layers(rewrite(graph, _inline)), _over_rows)


def _inline(node: Node, rewritten: Rewritten) -> Sequence[Tensor] | None:
    """No board has a kernel for a user's composite, but it may have some for what is inside."""
    op = node.primitive
    if not isinstance(op, Composite) or op.name.startswith(_OWN_NAMESPACES):
        return None
    return inlined(node, rewritten)


def inlined(node: Node, rewritten: Rewritten) -> Sequence[Tensor]:
    """Returns a composite's results as its body computes them. It suits `rewrite` as a rule."""
    assert isinstance(node.primitive, Composite)
    body = rewrite(node.primitive.body, _inline)
    made = {x.node: [rewritten(y)] for x, y in zip(body.inputs, node.operands, strict=True)}
    for inner in body.nodes:
        operands = (made[x.node][x.index] for x in inner.operands)
        made[inner] = [*apply_many(inner.primitive, *operands)]
    return [made[x.node][x.index] for x in body.outputs]


def _over_rows(node: Node, rewritten: Rewritten) -> Sequence[Tensor] | None:
    y = node.results[0]
    if not (is_composite(y, LINEAR) or is_composite(y, EMBED)) or y.ndim == 2:
        return None
    x, matrix, *bias = map(rewritten, node.operands)
    if not as_matrix(matrix):
        return None
    rows = Shape(y.shape[:-1]).size
    if is_composite(y, EMBED):
        return [ops.embed(x.reshape(rows), matrix).reshape(y.shape)]
    return [ops.linear(x.reshape(rows, x.shape[-1]), matrix, *bias).reshape(y.shape)]


def cut_out(y: Tensor, reads: Sequence[Tensor]) -> Graph:
    """Returns the operations from `reads` to `y` as a graph. Weights do not become inputs."""
    made = {x.key: apply(p.Input(x.type)) for x in reads if not x.parameter}
    inputs = tuple(made.values())

    def copy(x: Tensor) -> Tensor:
        if x.key not in made:
            made[x.key] = apply_many(x.node.primitive, *map(copy, x.node.operands))[x.index]
        return made[x.key]

    return Graph(inputs, (copy(y),))


def with_linear_layers(graph: Graph) -> Graph:
    """Returns `graph` with `x @ W`, `W @ x` and their transposed forms as linear layers."""

    def rule(node: Node, rewritten: Rewritten) -> Sequence[Tensor] | None:
        op, operands = node.primitive, [*map(rewritten, node.operands)]
        if is_composite(node.results[0], LINEAR) and not operands[1].parameter:
            matrix = _summed_along_rows(operands[1], 1)
            return None if matrix is None else [ops.linear(operands[0], matrix, *operands[2:])]
        if not isinstance(op, p.Dot) or len(op.left) != 1:
            return None
        (a, b), [left], [right] = operands, op.left, op.right
        if not op.batch and (matrix := _summed_along_rows(b, right)) is not None:
            return [ops.linear(_moved(a, left, -1), matrix)]
        # A product with a stack of matrices broadcasts the weight to each of them.
        is_spread = isinstance(a.node.primitive, p.Broadcast) and a.ndim == op.batch + 2
        source = a.node.operands[0] if is_spread else a
        if source.shape != a.shape[op.batch :]:
            return None
        matrix = _summed_along_rows(source, left - op.batch)
        if matrix is None:
            return None
        return [_moved(ops.linear(_moved(b, right, -1), matrix), -1, op.batch)]

    return rewrite(graph, rule)


def as_matrix(tensor: Tensor) -> p.Parameter | None:
    """Returns the weight that `tensor` is, if it is one that a weight format applies to."""
    return tensor.parameter if tensor.ndim == 2 and tensor.dtype == DType.F32 else None


def _summed_along_rows(tensor: Tensor, axis: int) -> Tensor | None:
    """Returns a matrix of weights with `axis` as its second, or None for any other tensor."""
    if tensor.node.primitive == p.Transpose((1, 0)):
        return _summed_along_rows(tensor.node.operands[0], 1 - axis)
    if not (matrix := as_matrix(tensor)):
        return None
    if axis == 1:
        return tensor
    return derive(tensor, "transposed", lambda w: np.ascontiguousarray(w.T), matrix.shape[::-1])


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(x.shape.axis(destination), order.pop(source))
    return x.transpose(order)
