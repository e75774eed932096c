"""NumPy's evaluation of a graph, with the roundings that a set of kernels makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..export import primitives as p
from ..export.evaluation import evaluate
from ..export.formats import BLOCK, FORMATS, StoredFormat
from ..export.graph import Graph, Rewritten, is_composite, rewrite
from ..export.ops.attend import SDPA
from ..export.ops.layers import LINEAR
from ..export.quantize import WeightPlan
from ..export.quantize.blocks import split_blocks
from ..export.rewrites import as_matrix, inlined
from ..export.shapes import Array, resolve
from ..export.tensor import Node, Tensor
from .kernels.cpu.formats import Quantized, weight_format
from .kernels.cpu.kernel_set import CpuKernels
from .kernels.interface import KernelSet

# The two products of attention, as export/ops/attend.py writes them.
_SCORES, _MIX = p.Dot(2, (4,), (3,)), p.Dot(2, (4,), (2,))


@dataclass(frozen=True)
class Rounding:
    """What `kernels` round to integers besides the weights. Without kernels, that is nothing."""

    plan: WeightPlan
    kernels: KernelSet | None

    def largest_code(self, format: StoredFormat) -> int:
        """Returns that of the activations which meet such weights, or 0 if they stay f32."""
        if self.kernels is None or not FORMATS[format].is_quantised:
            return 0
        if not isinstance(self.kernels, CpuKernels):
            return 127
        stored = weight_format(self.kernels.isa, format)
        assert isinstance(stored, Quantized)
        return (1 << stored.dot.activation.bits - 1) - 1

    def input_code(self, node: Node) -> int:
        """Returns the `largest_code` of a linear layer's input, or 0 for any other node."""
        matrix = as_matrix(node.operands[1]) if is_composite(node.results[0], LINEAR) else None
        return self.largest_code(self.plan.format_of(matrix)) if matrix else 0

    def evaluate(self, graph: Graph, *inputs: Array) -> list[Array]:
        """Returns the outputs of `graph`, which must already read its weights as stored."""
        return evaluate(rewrite(graph, _inline_attention), *inputs, observer=self.observe)

    def observe(self, node: Node, operands: Sequence[Array]) -> Array | None:
        """Returns a node's result from rounded operands, or None if the kernels round none."""
        if largest := self.input_code(node):
            x, weight, *bias = operands
            product: Array = _rounded(x, largest) @ weight.T + sum(bias)
            return product
        # A cache of 16 bits loses too little to matter.
        if node.primitive not in (_SCORES, _MIX) or not self.plan.has_narrow_cache:
            return None
        (a, b), largest = operands, self.largest_code("q8")
        if not largest or b.shape[-1] % BLOCK:
            return None
        if node.primitive == _SCORES:
            a, b = _rounded(_spread(a), largest), _rounded(_spread(b), 127)
        else:
            steps = _steps(b, 127)
            a, b = _rounded(a * steps[:, :, None, None, :, 0], largest), np.rint(b / steps)
        return np.asarray(node.primitive.evaluate(partial(resolve, known={}), a, b))


def codes_before_rounding(x: Array, largest: int) -> Array:
    """Returns the activations in steps of their blocks' scales: [rows, blocks, BLOCK]."""
    blocks = split_blocks(x.reshape(-1, x.shape[-1]))
    return np.asarray(blocks / _steps(blocks, largest))


def _steps(x: Array, largest: int) -> Array:
    return np.asarray(np.maximum(abs(x).max(-1, keepdims=True), 1e-30) / largest)


def _rounded(x: Array, largest: int) -> Array:
    blocks = split_blocks(x.reshape(-1, x.shape[-1]))
    steps = _steps(blocks, largest)
    rows = (np.rint(blocks / steps) * steps).reshape(len(blocks), -1)
    return np.asarray(rows[:, : x.shape[-1]].reshape(x.shape))


def _spread(heads: Array) -> Array:
    """Returns the Hadamard transform of each block, which changes no dot product."""
    lanes = np.arange(BLOCK)
    signs = (-1.0) ** np.bitwise_count(lanes[:, None] & lanes) / BLOCK**0.5
    return np.asarray(heads.reshape(-1, BLOCK) @ signs, np.float32).reshape(heads.shape)


def _inline_attention(node: Node, rewritten: Rewritten) -> Sequence[Tensor] | None:
    return inlined(node, rewritten) if is_composite(node.results[0], SDPA) else None
