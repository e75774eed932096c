"""How much memory prepared graphs bind, hold and read."""

from collections.abc import Iterator, Mapping, Sequence

from ..export import primitives as p
from ..export.errors import SkdeployError, TraceError
from ..export.graph import Composite, Graph, parameters_of
from ..export.quantize import BLOCK
from ..export.shapes import Dim, DType, TensorType, resolve
from ..export.tensor import Node, Tensor
from .dispatch import Dispatch, InPlace
from .profile import Profile

_MIB = 1 << 20


def _bytes(type_: TensorType, extents: Mapping[Dim, int]) -> int:
    """0 for a tensor whose size only its caller decides."""
    try:
        return TensorType([resolve(e, extents) for e in type_.shape], type_.dtype).nbytes
    except TraceError:
        return 0


def _nodes(graphs: Sequence[Graph]) -> Iterator[Node]:
    for graph in graphs:
        for node in graph.nodes:
            yield node
            if isinstance(node.primitive, Composite):
                yield from _nodes([node.primitive.body])


def _scratch(graphs: Sequence[Graph]) -> Iterator[Tensor]:
    """The results that need memory of their own. Elementwise ops fuse into these."""
    for node in _nodes(graphs):
        if isinstance(op := node.primitive, Dispatch):
            pairs = zip(node.results, op.results, strict=True)
            yield from (result for result, spec in pairs if not isinstance(spec, InPlace))
        elif isinstance(op, p.Dot | p.Concatenate | p.Gather):
            yield from node.results


def check_bindings(graphs: Sequence[Graph], extents: Mapping[Dim, int], profile: Profile) -> None:
    """Refuses a tensor that the GPU could not bind. IREE does not check, nor do some drivers."""
    if profile.gpu is None:
        return
    bound = [(f"Weight {name}", weight.type) for name, weight in parameters_of(graphs).items()]
    bound += [("An input or a layer's cache", x.type) for graph in graphs for x in graph.inputs]
    bound += [("A result", x.type) for graph in graphs for x in graph.outputs]
    bound += [("An intermediate result", x.type) for x in _scratch(graphs)]
    limit = profile.gpu.max_binding_bytes
    for what, type_ in bound:
        if (size := _bytes(type_, extents)) > limit:
            raise SkdeployError(
                f"{what}, {type_}, takes up to {size / _MIB:.4g} MiB, but {profile.name} can bind "
                f"{limit / _MIB:.4g} MiB. Raise gpu.max_binding_bytes in the profile if the driver "
                "allows it, or for a cache lower max_position_embeddings in config.json."
            )


def scratch_bytes(graphs: Sequence[Graph], extents: Mapping[Dim, int]) -> int:
    """An estimate: a few results are alive at once, and none is larger than the largest."""
    results = 4 * max((_bytes(x.type, extents) for x in _scratch(graphs)), default=0)
    return results + sum(map(_widened_bytes, graphs))


def _widened_bytes(graph: Graph) -> int:
    """Without kernels, IREE writes quantised matrices out as f32, up to two at a time."""
    converted = [x.operands[0] for x in _nodes([graph]) if isinstance(x.primitive, p.Convert)]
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
