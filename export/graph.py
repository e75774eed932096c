"""Graphs: tracing a function, walking the result and rewriting it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .errors import TraceError
from .primitives import Input, Parameter, Primitive
from .shapes import TensorType
from .tensor import Node, Tensor, apply, apply_many, check_traced

Attribute = bool | int | float | str
Traceable = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced function."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """What the outputs depend on, operands first, without the inputs."""
        ordered: list[Node] = []
        seen = {tensor.node for tensor in self.inputs}
        # A deep model would overflow Python's stack.
        pending = [(tensor.node, False) for tensor in reversed(self.outputs)]
        while pending:
            node, ready = pending.pop()
            if ready:
                ordered.append(node)
            elif node not in seen:
                if isinstance(node.primitive, Input):
                    raise TraceError(
                        "The function uses a tensor from another trace. Pass it as an argument, "
                        "or as an operand of the composite."
                    )
                seen.add(node)
                pending.append((node, True))
                pending += [(operand.node, False) for operand in reversed(node.operands)]
        return ordered

    @property
    def signature(self) -> str:
        inputs, outputs = (
            ", ".join(str(tensor.type) for tensor in side) for side in (self.inputs, self.outputs)
        )
        return f"({inputs}) -> ({outputs})"


def trace(function: Traceable, *inputs: TensorType) -> Graph:
    """Call `function` on symbolic tensors of the given types and record what it computes."""
    for type_ in inputs:
        if not isinstance(type_, TensorType):
            kind = type(type_).__name__
            raise TraceError(f"trace takes a TensorType(shape, dtype) for each input, not {kind}.")
    arguments = tuple(apply(Input(type_)) for type_ in inputs)
    result = function(*arguments)
    outputs = tuple(result) if isinstance(result, Sequence) else (result,)
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise TraceError("A traced function must return a Tensor, or a sequence of them.")
    return Graph(arguments, outputs)


@dataclass(frozen=True, eq=False)
class Composite(Primitive):
    """A named operation that a target may keep whole. `body` says what it means."""

    name: str
    attributes: Mapping[str, Attribute]
    body: Graph

    def infer(self, *operands: TensorType) -> list[TensorType]:
        return [output.type for output in self.body.outputs]


def check_composite_name(name: str) -> None:
    if not re.fullmatch(r"[a-zA-Z]\w*(\.[\w$]+)+", name, re.ASCII):
        raise TraceError(
            f"{name!r} cannot name a composite. StableHLO needs a namespace, and only letters, "
            "digits and _, as in 'vendor.my_op'."
        )


def _plain(attribute: object) -> Attribute:
    value = attribute.item() if isinstance(attribute, np.generic) else attribute
    if not isinstance(value, Attribute):
        raise TraceError(f"A composite's attribute is a bool, int, float or str, not {value!r}.")
    return value


def composite(
    name: str, definition: Callable[..., Tensor], /, *operands: Tensor, **attributes: Attribute
) -> Tensor:
    """`definition(*operands)`, recorded as one operation with a name such as `vendor.op`."""
    check_composite_name(name)
    check_traced(*operands)
    attributes = {key: _plain(value) for key, value in attributes.items()}
    body = trace(definition, *(operand.type for operand in operands))
    if len(body.outputs) != 1:
        raise TraceError(f"Composite {name} must give one tensor, not {len(body.outputs)}.")
    if any(isinstance(node.primitive, Parameter) for node in body.nodes):
        raise TraceError(f"Composite {name} uses a weight that is not among its operands.")
    return apply(Composite(name, attributes, body), *operands)


@dataclass(frozen=True, eq=False)
class Scan(Primitive):
    """Runs `body(state, *rows) -> (row, state)` for each row of the operands after the first."""

    body: Graph

    def infer(self, *operands: TensorType) -> list[TensorType]:
        row, state = (output.type for output in self.body.outputs)
        return [TensorType([operands[1].shape[0], *row.shape], row.dtype), state]


def scan(
    step: Callable[..., tuple[Tensor, Tensor]], state: Tensor, *sequences: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the rows that `step` makes, stacked, and its last state. `step` uses no weights."""
    if sequences[0].shape[0] == 1:
        row, state = step(state, *(x[0] for x in sequences))
        return row[None], state
    body = trace(step, state.type, *(TensorType(x.shape[1:], x.dtype) for x in sequences))
    rows, state = apply_many(Scan(body), state, *sequences)
    return rows, state


def is_composite(tensor: Tensor, name: str) -> bool:
    primitive = tensor.node.primitive
    return isinstance(primitive, Composite) and primitive.name == name


def attributes_of(tensor: Tensor) -> Mapping[str, Attribute]:
    primitive = tensor.node.primitive
    return primitive.attributes if isinstance(primitive, Composite) else {}


Rewritten = Callable[[Tensor], Tensor]
Rule = Callable[[Node, Rewritten], Sequence[Tensor] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """`graph` with each node replaced by what `rule` gives for it; None keeps the node.

    The rule sees the original node, and a function that maps earlier tensors into the new graph.
    """
    replaced: dict[Node, Sequence[Tensor]] = {tensor.node: [tensor] for tensor in graph.inputs}

    def rewritten(tensor: Tensor) -> Tensor:
        return replaced[tensor.node][tensor.index]

    for node in graph.nodes:
        replaced[node] = rule(node, rewritten) or apply_many(
            node.primitive, *map(rewritten, node.operands)
        )
    return Graph(graph.inputs, tuple(map(rewritten, graph.outputs)))


def parameters_of(graphs: Iterable[Graph]) -> dict[str, Parameter]:
    """Every weight of the graphs by name, in the order of first use."""
    found: dict[str, Parameter] = {}
    for graph in graphs:
        for node in graph.nodes:
            weight = node.primitive
            if isinstance(weight, Parameter) and found.setdefault(weight.name, weight) != weight:
                raise TraceError(f"Two different weights are named {weight.name!r}.")
    return found
