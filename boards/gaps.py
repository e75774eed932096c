"""Finding the large operations of prepared graphs that no kernel took."""

import math
from collections.abc import Iterator, Sequence

from ..export import primitives as p
from ..export.graph import Composite, Graph
from ..export.shapes import Dim
from ..export.tensor import Node, Tensor

_LARGE = 1 << 18
"""A count of multiplications: that of one token by a matrix of 512 by 512."""
_TYPICAL_EXTENT = 64


def large_operations(graphs: Sequence[Graph]) -> list[str]:
    """Returns a sentence about each kind of them, the costliest first."""
    nodes = (node for graph in graphs for node in graph.nodes)
    found: dict[str, str] = {}
    for node in sorted(nodes, key=_multiplications, reverse=True):
        if _multiplications(node) < _LARGE:
            break
        name = node.primitive.name if isinstance(node.primitive, Composite) else "A matrix product"
        shapes = " and ".join(str(x.shape) for x in node.operands[:2])
        weights = ", ".join(dict.fromkeys(_stored_matrices(node.operands)))
        advice = f" It reads {weights}; only ops.linear or @ on a whole f32 matrix has one."
        # Layers, prefill and decode repeat an operation, with other weights and leading extents.
        kind = f"{name} {node.operands[0].shape[-1:]} {node.operands[-1].shape[-2:]}"
        found.setdefault(
            kind, f"{name} of {shapes} has no kernel, and will be slow.{advice if weights else ''}"
        )
    return list(found.values())


def _multiplications(node: Node) -> int:
    op = node.primitive
    if isinstance(op, Composite):
        return sum(map(_multiplications, op.body.nodes))
    if not isinstance(op, p.Dot):
        return 0
    extents = [*node.types[0].shape, *(node.operands[0].shape[axis] for axis in op.left)]
    return math.prod(_TYPICAL_EXTENT if isinstance(e, Dim) else e for e in extents)


def _stored_matrices(tensors: Sequence[Tensor]) -> Iterator[str]:
    """Yields the names of the weights that `tensors` are, or are only rearranged from."""
    for x in tensors:
        if x.parameter and x.ndim > 1:
            yield x.parameter.name
        elif isinstance(
            x.node.primitive, p.Broadcast | p.Convert | p.Reshape | p.Slice | p.Transpose
        ):
            yield from _stored_matrices(x.node.operands)
