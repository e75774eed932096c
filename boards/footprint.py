"""How much memory prepared graphs bind, hold and read."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..export import primitives as p
from ..export.errors import SkdeployError, TraceError
from ..export.graph import Composite, Graph, parameters_of
from ..export.quantize import BLOCK
from ..export.shapes import Dim, DType, TensorType, resolve
from ..export.tensor import Node, Tensor
from .dispatch import Dispatch, InPlace
from .profile import Profile

_RAISE_THE_LIMIT = "If the driver allows it, raise gpu.max_binding_bytes in the profile."


def _bytes(type_: TensorType, extents: Mapping[Dim, int]) -> int:
    """0 for a tensor whose size only its caller decides."""
    try:
        return TensorType([resolve(e, extents) for e in type_.shape], type_.dtype).nbytes
    except TraceError:
        return 0


def all_nodes(graphs: Sequence[Graph]) -> Iterator[Node]:
    for graph in graphs:
        for node in graph.nodes:
            yield node
            if isinstance(node.primitive, Composite):
                yield from all_nodes([node.primitive.body])


def _scratch(graphs: Sequence[Graph]) -> Iterator[Tensor]:
    """The results that need memory of their own. Elementwise ops fuse into these."""
    for node in all_nodes(graphs):
        if isinstance(op := node.primitive, Dispatch):
            pairs = zip(node.results, op.results, strict=True)
            yield from (result for result, spec in pairs if not isinstance(spec, InPlace))
        elif isinstance(op, p.Dot | p.Concatenate | p.Gather):
            yield from node.results


def check_bindings(graphs: Sequence[Graph], extents: Mapping[Dim, int], profile: Profile) -> None:
    """Refuses a tensor that the GPU could not bind. IREE does not check, nor do some drivers."""
    if problem := _binding_problem(_bound_tensors(graphs), extents, profile):
        raise SkdeployError(f"{problem} {_RAISE_THE_LIMIT}")


def bindable_context(
    graphs: Sequence[Graph],
    extents_at: Callable[[int], Mapping[Dim, int]],
    profile: Profile,
    *,
    shortest: int,
    longest: int,
) -> int:
    """Returns the longest context, from `shortest` to `longest`, whose tensors the GPU can bind.

    `extents_at` gives the graphs' largest extents for a context. A CPU can bind any context.
    """
    tensors = _bound_tensors(graphs)

    def problem_at(context: int) -> str | None:
        return _binding_problem(tensors, extents_at(context), profile)

    # No tensor shrinks as the context grows, so the contexts that fit come first.
    fitting = bisect_left(range(1, longest + 1), True, key=lambda n: problem_at(n) is not None)
    if fitting >= shortest:
        return fitting
    if not fitting:
        raise SkdeployError(f"{problem_at(1)} No context is short enough. {_RAISE_THE_LIMIT}")
    raise SkdeployError(
        f"A context of {shortest:,} positions cannot be bound. {problem_at(shortest)}\n"
        f"The longest that can is --context {fitting}. {_RAISE_THE_LIMIT}"
    )


def _bound_tensors(graphs: Sequence[Graph]) -> list[tuple[str, TensorType]]:
    """Returns each distinct tensor that a dispatch binds, with its name in messages."""
    bound = [(f"Weight {name}", weight.type) for name, weight in parameters_of(graphs).items()]
    bound += [("An input or a layer's cache", x.type) for graph in graphs for x in graph.inputs]
    bound += [("A result", x.type) for graph in graphs for x in graph.outputs]
    bound += [("An intermediate result", x.type) for x in _scratch(graphs)]
    return list(dict.fromkeys(bound))


def _binding_problem(
    tensors: Sequence[tuple[str, TensorType]], extents: Mapping[Dim, int], profile: Profile
) -> str | None:
    """Returns a sentence about the first tensor over the GPU's limit, or None if all fit."""
    if profile.gpu is None:
        return None
    limit = profile.gpu.max_binding_bytes
    for what, type_ in tensors:
        if (size := _bytes(type_, extents)) > limit:
            return (
                f"{what}, {type_}, takes up to {size:,} bytes, "
                f"but {profile.name} can bind {limit:,}."
            )
    return None


def scratch_bytes(graphs: Sequence[Graph], extents: Mapping[Dim, int]) -> int:
    """An estimate: a few results are alive at once, and none is larger than the largest."""
    results = 4 * max((_bytes(x.type, extents) for x in _scratch(graphs)), default=0)
    return results + sum(map(_widened_bytes, graphs))


def _widened_bytes(graph: Graph) -> int:
    """Without kernels, IREE writes quantised matrices out as f32, up to two at a time."""
    converted = [x.operands[0] for x in all_nodes([graph]) if isinstance(x.primitive, p.Convert)]
    codes = [x.shape for x in converted if x.parameter and x.dtype == DType.I8]
    sizes = sorted(4 * BLOCK * shape.fixed(0) * shape.fixed(1) for shape in codes)
    return sum(sizes[-2:])


def streamed_bytes(graphs: Sequence[Graph]) -> int:
    """The size of the weights that are read whole: all but the tables that ids only index."""
    read = {
        x.parameter.name: x.type.nbytes
        for graph in graphs
        for node in graph.nodes
        if not any(
            operand.dtype == DType.I32 and not operand.parameter for operand in node.operands
        )
        for x in node.operands
        if x.parameter
    }
    return sum(read.values())
