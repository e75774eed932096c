"""What a bundle should compute: NumPy on the very weights that the bundle stores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ...export.evaluation import evaluate
from ...export.formats import FORMATS
from ...export.graph import Graph, Rewritten, is_composite, rewrite
from ...export.ops.layers import EMBED, LINEAR
from ...export.primitives import Parameter
from ...export.quantize import Blocks, WeightPlan
from ...export.quantize.blocks import round_to_blocks
from ...export.rewrites import WeightNames, as_built
from ...export.shapes import Array
from ...export.tensor import Node, Tensor, apply
from .known import relative_error

FLOAT_TOLERANCE = 0.01
"""Leaves room for a GPU's coarse sin and exp. A wrong kernel's error is near 1."""
_QUANTISED_TOLERANCE = (0.05, 0.5)
_NOISE_MARGIN = 2.5
"""Good devices were seen at up to 1.2 times the noise; a lost layer of SmolLM2 is at 4."""


@dataclass(frozen=True)
class Answer:
    """A graph's outputs, and the `relative_error` that a good device stays within."""

    outputs: list[Array]
    tolerance: float


def known_answer(
    graph: Graph, plan: WeightPlan, *inputs: Array, adjust: Callable[[Array], Array] = np.asarray
) -> Answer:
    """Evaluate `graph` on the plan's weights, and pass each output through `adjust`.

    Integer kernels also round their activations, and models differ in how much that disturbs
    them. So the tolerance comes from a second run that rounds activations in the same way.
    """
    rounded = _with_rounded_weights(as_built(WeightNames().made_distinct(graph)), plan)
    outputs = list(map(adjust, evaluate(rounded, *inputs)))
    if not plan.is_quantised:
        return Answer(outputs, FLOAT_TOLERANCE)
    noisy = map(adjust, evaluate(rounded, *inputs, observer=partial(_linear_on_int8, plan)))
    pairs = [(a, b) for a, b in zip(outputs, noisy, strict=True) if a.dtype.kind == "f"]
    noise = max((relative_error(*pair) for pair in pairs), default=0.0)
    return Answer(outputs, float(np.clip(_NOISE_MARGIN * noise, *_QUANTISED_TOLERANCE)))


def matrices_of(graphs: Iterable[Graph]) -> dict[str, Parameter]:
    """The weights that a plan converts."""
    nodes = (node for graph in graphs for node in graph.nodes)
    users = (n for n in nodes if any(is_composite(n.results[0], op) for op in (LINEAR, EMBED)))
    return {weight.name: weight for node in users if (weight := node.operands[1].parameter)}


def _with_rounded_weights(graph: Graph, plan: WeightPlan) -> Graph:
    matrices = matrices_of([graph])

    @cache
    def blocks(name: str) -> Blocks:
        return plan.blocks(matrices[name])

    def load(name: str) -> Array:
        weight = matrices[name]
        if FORMATS[plan.format_of(weight)].is_quantised:
            return blocks(name).dequantize(weight.shape[1])
        return plan.floats(weight).astype(np.float32, copy=False)

    def rule(node: Node, rewritten: Rewritten) -> list[Tensor] | None:
        weight = node.primitive
        if isinstance(weight, Parameter) and weight.name in matrices:
            return [apply(replace(weight, load=partial(load, weight.name)))]
        return None

    return rewrite(graph, rule)


def _linear_on_int8(plan: WeightPlan, node: Node, operands: Sequence[Array]) -> Array | None:
    matrix = node.operands[1].parameter if is_composite(node.results[0], LINEAR) else None
    # A plan keeps a matrix in floats where rounding would hurt most, so that would dominate.
    if matrix is None or not FORMATS[plan.format_of(matrix)].is_quantised:
        return None
    x, weight, *bias = operands
    width = x.shape[-1]
    rounded = round_to_blocks(x.reshape(-1, width), "q8").dequantize(width).reshape(x.shape)
    result: Array = rounded @ weight.T + sum(bias)
    return result
