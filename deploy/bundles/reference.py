"""What a bundle should compute: NumPy on the very weights that the bundle stores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ...boards.compile import kernels_for
from ...boards.profile import load_profile
from ...boards.rounding import Rounding
from ...export.evaluation import evaluate
from ...export.graph import Graph, is_composite
from ...export.ops.layers import EMBED, LINEAR
from ...export.primitives import Parameter
from ...export.quantize import WeightPlan
from ...export.rewrites import WeightNames, as_built
from ...export.shapes import Array
from ...export.stored import with_stored_values
from .known import relative_error
from .staging import Recipe

FLOAT_TOLERANCE = 0.01
"""Leaves room for a GPU's coarse sin and exp. A wrong kernel's error is near 1."""
_QUANTISED_TOLERANCE = (0.02, 0.5)
_FEW_VALUES, _LEAST_FOR_FEW = 256, 0.05
"""The noise of a small output is a poor measure of its kind's."""
_COARSEST = "arm64"
_NOISE_MARGIN = 2.5
"""Good devices were seen at up to 1.2 times the noise; a lost layer of SmolLM2 is at 4."""


@dataclass(frozen=True)
class Answer:
    """A graph's outputs, and the `relative_error` that a good device stays within."""

    outputs: list[Array]
    tolerance: float


def known_answer(
    graph: Graph,
    plan: WeightPlan,
    *inputs: Array,
    recipe: Recipe | None = None,
    adjust: Callable[[Array], Array] = np.asarray,
) -> Answer:
    """Evaluate `graph` on the plan's weights, and pass each output through `adjust`.

    Integer kernels also round their activations, and models differ in how much that disturbs
    them. So the tolerance comes from a second run that rounds as the recipe's kernels do, or
    without one as the coarsest do. That run is no better an answer: boards/probe.py says why.
    """
    rounded = with_stored_values(as_built(WeightNames().made_distinct(graph)), plan)
    outputs = list(map(adjust, evaluate(rounded, *inputs)))
    profile = recipe.profile if recipe else load_profile(_COARSEST)
    kernels = None if recipe and not recipe.kernels else kernels_for(profile, plan)
    if not (plan.is_quantised and kernels):
        return Answer(outputs, FLOAT_TOLERANCE)
    noisy = map(adjust, Rounding(plan, kernels).evaluate(rounded, *inputs))
    pairs = [(a, b) for a, b in zip(outputs, noisy, strict=True) if a.dtype.kind == "f"]
    noise = max((relative_error(*pair) for pair in pairs), default=0.0)
    least = _LEAST_FOR_FEW if any(a.size < _FEW_VALUES for a, _ in pairs) else 0
    return Answer(outputs, max(least, float(np.clip(_NOISE_MARGIN * noise, *_QUANTISED_TOLERANCE))))


def matrices_of(graphs: Iterable[Graph]) -> dict[str, Parameter]:
    """The weights that a plan converts."""
    nodes = (node for graph in graphs for node in graph.nodes)
    users = (n for n in nodes if any(is_composite(n.results[0], op) for op in (LINEAR, EMBED)))
    return {weight.name: weight for node in users if (weight := node.operands[1].parameter)}
