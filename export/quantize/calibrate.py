"""Quantise a language model to a few bits, layer by layer, while it reads a sample of text.

The text goes through twice, side by side: through the exact weights, and through those rounded so
far. Each matrix is fitted to give the exact outputs from the disturbed inputs, and then rounded.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..errors import SkdeployError
from ..evaluation import evaluate
from ..formats import FORMATS
from ..graph import Graph, is_composite, trace
from ..language import LanguageModel
from ..ops.capping import uncapped
from ..ops.layers import EMBED, LINEAR
from ..primitives import Parameter
from ..progress import Progress
from ..shapes import Array, DType, TensorType
from ..tensor import Node, Tensor
from .blocks import Blocks, Floats
from .compensate import Rounder, round_with_search
from .passages import PassageCache
from .plan import WeightPlan, check_range

# A few thousand tokens give only rough correlations, so they are shrunk towards none: a little
# for rounding, and more for fitting, which would otherwise learn the sample.
_ROUNDING_SHRINKAGE = 0.1
_FITTING_SHRINKAGE = 0.5

# No input counts as weaker than this share of the mean. A tied head is also read row by row as
# the embedding, where every column matters.
_FLOOR = 0.01
_TIED_FLOOR = 0.3

# In some layers a passage's first token is hundreds of times the size of the others. No token
# counts as larger than this many medians.
_LARGEST_TOKEN = 5


def calibrate(
    model: LanguageModel, passages: NDArray[np.int32], plan: WeightPlan, progress: Progress
) -> dict[str, Blocks]:
    """Returns blocks for each of the model's matrices. `passages` holds ids, [count, length]."""
    ids = np.concatenate([passages, passages]).ravel()

    def forward(tokens: Tensor) -> Tensor:
        cache = PassageCache(model.attention, 2 * len(passages), passages.shape[1])
        return uncapped(model.logits(model.hidden(tokens, cache)))

    graph = trace(forward, TensorType([len(ids)], DType.I32))
    calibration = _Calibration(graph, plan, progress)
    evaluate(graph, ids, observer=calibration.observe)
    return calibration.blocks


class _Inputs:
    """The statistics of one tensor, shared by the matrices that read it."""

    def __init__(self, exact: Floats, disturbed: Floats, floor: float) -> None:
        norms = np.linalg.norm(exact, axis=1, keepdims=True)
        limit = np.float32(_LARGEST_TOKEN * np.median(norms) or 1)
        weights = 1 / np.maximum(norms, limit)
        self._x, self._drift = disturbed * weights, (exact - disturbed) * weights
        self._moments = self._x.T @ self._x
        self._floor = floor * float(self._moments.diagonal().mean() or 1)
        self.rounder = Rounder(self._moments + np.diag(self._ridge(_ROUNDING_SHRINKAGE)))

    def fit(self, matrix: Floats) -> Floats:
        """Returns the matrix that best turns the disturbed inputs into the exact outputs."""
        change = matrix
        for factor in self._correction:
            change = change @ factor
        return matrix + change

    @cached_property
    def _correction(self) -> list[Floats]:
        """The factors of ridge regression, solved over columns or tokens, whichever are fewer."""
        x, ridge = self._x, self._ridge(_FITTING_SHRINKAGE)
        if x.shape[1] <= len(x):
            return [self._drift.T @ x @ np.linalg.inv(self._moments + np.diag(ridge))]
        scaled = x / ridge
        return [
            self._drift.T,
            np.linalg.inv(scaled @ x.T + np.eye(len(x), dtype=np.float32)),
            scaled,
        ]

    def _ridge(self, shrinkage: float) -> Floats:
        ridge: Floats = shrinkage * self._moments.diagonal() + self._floor
        return ridge


class _Calibration:
    """Quantises each matrix when the evaluation of the graph comes to it."""

    def __init__(self, graph: Graph, plan: WeightPlan, progress: Progress) -> None:
        self.plan = plan
        self.blocks: dict[str, Blocks] = {}
        self.progress = progress
        self.matrices = _weights_of(graph, LINEAR)
        self.tables = _weights_of(graph, EMBED)
        self.total = len({*self.matrices.values(), *self.tables.values()})
        self.head = graph.outputs[0].node
        self.latest: tuple[Node, _Inputs] | None = None

    def observe(self, node: Node, operands: Sequence[Array]) -> Array | None:
        if node in self.tables:
            self._embedding(self.tables[node], operands[1])
        if node not in self.matrices:
            return None
        x, matrix, *bias = operands
        exact, disturbed = np.split(x, 2)
        blocks = self._linear(node, matrix, exact, disturbed)
        if node is self.head:  # Nothing reads the logits, and they would take gigabytes.
            return np.broadcast_to(np.float32(0), node.types[0].shape.static())
        y = np.concatenate([exact @ matrix.T, disturbed @ blocks.dequantize(matrix.shape[1]).T])
        return y + bias[0] if bias else y

    def _embedding(self, parameter: Parameter, table: Floats) -> None:
        format = self.plan.format_of(parameter)
        check_range(parameter, table, format)
        if parameter not in self.matrices.values():
            self._keep(parameter, round_with_search(table, format))

    def _linear(self, node: Node, matrix: Floats, exact: Floats, disturbed: Floats) -> Blocks:
        parameter, source = self.matrices[node], node.operands[0].node
        format = self.plan.format_of(parameter)
        check_range(parameter, matrix, format)
        if not (np.isfinite(exact).all() and np.isfinite(disturbed).all()):
            raise SkdeployError(
                f"The input of {parameter.name} is NaN or infinite on ordinary text, so the "
                "weights before it are damaged. Use a checkpoint from before training diverged."
            )
        tied = parameter in self.tables.values()
        if not self.latest or self.latest[0] is not source:
            floor = _TIED_FLOOR if tied else _FLOOR
            self.latest = None  # Its memory is needed for the next.
            self.latest = source, _Inputs(exact, disturbed, floor)
        inputs = self.latest[1]
        # Fitting a head would change the embedding that is tied to it.
        blocks = inputs.rounder.round(matrix if node is self.head else inputs.fit(matrix), format)
        self._keep(parameter, blocks)
        return blocks

    def _keep(self, parameter: Parameter, blocks: Blocks) -> None:
        self.blocks[parameter.name] = blocks
        step = f"Calibrating {FORMATS[self.plan.format].bits}-bit weights"
        self.progress(step, len(self.blocks), self.total)


def _weights_of(graph: Graph, composite: str) -> dict[Node, Parameter]:
    return {
        node: weight
        for node in graph.nodes
        if is_composite(node.results[0], composite) and (weight := node.operands[1].parameter)
    }
