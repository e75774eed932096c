"""Replacing a graph's composites, and the cheap operations around them, by kernels."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..export import primitives as p
from ..export.graph import Graph, Rewritten, attributes_of, is_composite, rewrite
from ..export.ops import attend, layers
from ..export.quantize import WeightPlan
from ..export.rewrites import as_matrix, cut_out
from ..export.shapes import Array, DType
from ..export.tensor import Node, Tensor, apply
from .kernels.interface import Activation, Attention, KernelSet, Norm, Projection


@dataclass(frozen=True)
class _Match:
    """A kernel call, and the tensors of the original graph that it reads."""

    reads: Sequence[Tensor | None]
    call: Callable[[Rewritten], Tensor | None]


def use_kernels(
    graph: Graph, kernels: KernelSet, plan: WeightPlan, fused: list[Graph] | None = None
) -> Graph:
    """Returns `graph` with kernels, and adds to `fused` each piece of it that they replaced."""
    matcher = _Matcher(graph, kernels, plan)
    # From the outputs back, so that the widest pattern wins and what it absorbs is not matched.
    matches: dict[Node, _Match] = {}
    needed = {tensor.node for tensor in graph.outputs}
    for node in reversed(graph.nodes):
        if node in needed:
            if match := matcher.match(node.results[0]):
                matches[node] = match
            needed.update(
                x.node for x in (match.reads if match else node.operands) if x is not None
            )

    def rule(node: Node, rewritten: Rewritten) -> Sequence[Tensor] | None:
        result = matches[node].call(rewritten) if node in matches else None
        if result is not None and fused is not None:
            reads = [x for x in matches[node].reads if x is not None]
            fused.append(cut_out(node.results[0], reads))
        return None if result is None else [result]

    return rewrite(graph, rule)


def _is(tensor: Tensor, name: str) -> bool:
    return tensor.node.primitive == p.Elementwise(name)


def _is_rows(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.dtype == DType.F32 and isinstance(tensor.shape[1], int)


def _optional(rewritten: Rewritten, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else rewritten(tensor)


def _activation(tensor: Tensor) -> Activation | None:
    if is_composite(tensor, layers.GELU):
        return "gelu_tanh" if attributes_of(tensor)["approximate"] else "gelu"
    return "silu" if is_composite(tensor, layers.SILU) else None


def _norm(tensor: Tensor) -> Norm | None:
    is_rms = is_composite(tensor, layers.RMS_NORM)
    if not (is_rms or is_composite(tensor, layers.LAYER_NORM)) or not _is_rows(tensor):
        return None
    _, weight, *bias = tensor.node.operands
    eps = float(attributes_of(tensor)["epsilon"])
    return Norm("rms" if is_rms else "layer", weight, bias[0] if bias else None, eps)


def _rewrite_norm(norm: Norm, rewritten: Rewritten) -> Norm:
    return replace(norm, weight=rewritten(norm.weight), bias=_optional(rewritten, norm.bias))


def _stack_biases(parts: Sequence[Projection]) -> Tensor | None:
    biases = [None if part.bias is None else part.bias.parameter for part in parts]
    if not any(biases):
        return None

    def load() -> Array:
        zeros = [np.zeros(part.width, np.float32) for part in parts]
        return np.concatenate([b.read() if b else z for b, z in zip(biases, zeros, strict=True)])

    name = "+".join(
        b.name if b else f"{part.width} zeros" for b, part in zip(biases, parts, strict=True)
    )
    digest = "".join(bias.digest for bias in biases if bias)
    return apply(p.Parameter(name, (sum(part.width for part in parts),), load, digest=digest))


class _Matcher:
    def __init__(self, graph: Graph, kernels: KernelSet, plan: WeightPlan) -> None:
        self._kernels, self._plan = kernels, plan
        self._uses = Counter(x.node for node in graph.nodes for x in node.operands)
        self._uses.update(x.node for x in graph.outputs)

    def match(self, y: Tensor) -> _Match | None:
        kernels, operands = self._kernels, y.node.operands
        if is_composite(y, layers.GREEDY) and _is_rows(operands[0]):
            return _Match(operands, lambda new: kernels.greedy(new(operands[0])))
        if y.node.primitive == p.Gather(1) and _is_rows(operands[0]):
            return _Match(operands, lambda new: kernels.take_rows(*map(new, operands)))
        if not _is_rows(y):
            return None
        if is_composite(y, layers.EMBED) and (table := as_matrix(operands[1])):
            return _Match(operands, lambda new: kernels.embed(new(operands[0]), table))
        if is_composite(y, attend.ATTENTION):
            return _Match(operands, lambda new: kernels.attention(_attention(y, new)))
        if _is(y, "add"):
            for term, residual in (operands[::-1], operands):
                if self._uses[term.node] == 1 and (match := self._with_residual(term, residual)):
                    return match
        return self._with_residual(y, None)

    def _with_residual(self, y: Tensor, residual: Tensor | None) -> _Match | None:
        if projection := self._projection(y):
            return self._project(projection, residual)
        if norm := _norm(y):
            x = y.node.operands[0]
            return _Match(
                [*y.node.operands, residual],
                lambda new: self._kernels.norm(
                    new(x), _rewrite_norm(norm, new), _optional(new, residual)
                ),
            )
        return None

    def _project(self, op: Projection, residual: Tensor | None) -> _Match:
        norm = _norm(op.x)
        reads = op.x.node.operands if norm else (op.x,)
        # A stacked bias is a new weight, not a tensor of the graph.
        bias_is_weight = op.bias is not None and op.bias.parameter is not None

        def call(new: Rewritten) -> Tensor | None:
            return self._kernels.project(
                replace(
                    op,
                    x=new(reads[0]),
                    norm=norm and _rewrite_norm(norm, new),
                    bias=op.bias if bias_is_weight else _optional(new, op.bias),
                    residual=_optional(new, residual),
                )
            )

        return _Match([*reads, op.bias, residual], call)

    def _projection(self, y: Tensor) -> Projection | None:
        operands = y.node.operands
        if activation := _activation(y):
            inner = self._stacked(operands)
            return inner and replace(inner, activation=activation)
        if _is(y, "multiply"):
            for gate, up in (operands, operands[::-1]):
                activation = _activation(gate) if self._uses[gate.node] == 1 else None
                inner = self._stacked([gate.node.operands[0], up]) if activation else None
                if inner and len(inner.runs(self._plan)) == 1:
                    return replace(inner, activation=activation, gated=True)
        if y.node.primitive == p.Concatenate(1):
            return self._stacked(operands)
        return self._linear(y)

    def _linear(self, y: Tensor) -> Projection | None:
        if not is_composite(y, layers.LINEAR):
            return None
        x, weight, *bias = y.node.operands
        matrix = as_matrix(weight)
        return Projection(x, (matrix,), bias=bias[0] if bias else None) if matrix else None

    def _stacked(self, tensors: Sequence[Tensor]) -> Projection | None:
        """One projection for linear layers that read the same input and feed nothing else."""
        parts = [part for y in tensors if self._uses[y.node] == 1 and (part := self._linear(y))]
        if len(parts) < len(tensors):
            return None
        if len(parts) == 1:
            return parts[0]
        matrices = tuple(part.matrices[0] for part in parts)
        if len({part.x.key for part in parts}) > 1 or any(
            part.bias is not None and not part.bias.parameter for part in parts
        ):
            return None
        return Projection(parts[0].x, matrices, bias=_stack_biases(parts))


def _attention(y: Tensor, rewritten: Rewritten) -> Attention:
    q, k, v = map(rewritten, y.node.operands)
    given = attributes_of(y)
    return Attention(
        *(q, k, v),
        head_dim=int(given["headDim"]),
        scale=float(given["scale"]),
        causal=bool(given["causal"]),
        window=int(given["window"]),
        right_context=int(given["rightContext"]),
    )
