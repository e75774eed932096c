"""The known answers that a build stores in its bundle, for the self test."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...export.errors import SkdeployError
from ...export.graph import Graph, trace
from ...export.language import GrowingCache, LanguageModel
from ...export.quantize import WeightPlan
from ...export.shapes import Array, Dim, DType, TensorType, resolve
from ...export.tensor import Tensor
from .known import ANSWERS, centred
from .reference import known_answer
from .staging import Recipe

_PROMPT_TOKENS = 9
"""More than a tile of the prefill kernels, and not a multiple of one."""
_DECODE_STEPS = 2
_EXAMPLE_EXTENT = 16


def forward_graph(model: LanguageModel, tokens: int, start: int = 0) -> Graph:
    """From ids to the logits that follow each of `ids[start:]`."""

    def forward(ids: Tensor) -> Tensor:
        return model.logits(model.hidden(ids, GrowingCache(model.attention, tokens))[start:])

    return trace(forward, TensorType([tokens], DType.I32))


def write_language_answers(
    model: LanguageModel, plan: WeightPlan, context: int, folder: Path, recipe: Recipe | None = None
) -> None:
    """Stores the logits of one prefill and a few decode steps, on ids from all over the table."""
    count = min(_PROMPT_TOKENS + _DECODE_STEPS, context)
    prompt = max(1, count - _DECODE_STEPS)
    # The ends of a vocabulary hold special tokens, whose embeddings may never have been trained.
    ids = (np.linspace(0.05, 0.9, count) * model.vocab_size).astype(np.int32)
    logits = forward_graph(model, count, prompt - 1)
    answer = known_answer(logits, plan, ids, recipe=recipe, adjust=centred)
    if not np.isfinite(answer.outputs[0]).all():
        raise SkdeployError(
            "The model gives NaN or infinite logits even in the NumPy reference, so its weights "
            "are at fault. Use a checkpoint from before training diverged."
        )
    np.savez(
        folder / ANSWERS,
        prompt=ids[:prompt],
        forced=ids[prompt:],
        logits=answer.outputs[0],
        tolerance=answer.tolerance,
    )


def write_function_answers(
    graphs: Mapping[str, Graph],
    examples: Mapping[str, Sequence[Array]],
    plan: WeightPlan,
    folder: Path,
    recipe: Recipe | None = None,
) -> None:
    """Each function's outputs for its example, or else for seeded inputs."""
    if unknown := sorted(examples.keys() - graphs.keys()):
        raise SkdeployError(f"There is an example for {unknown[0]!r}, but no such function.")
    stored: dict[str, Array] = {}
    for name, graph in graphs.items():
        if name not in examples and not _has_plain_types(graph):
            continue
        try:
            inputs = examples[name] if name in examples else _seeded_inputs(graph)
            answer = known_answer(graph, plan, *inputs, recipe=recipe)
        except (ValueError, IndexError) as error:
            raise SkdeployError(
                f"The self test's inputs do not suit {name}{graph.signature}: {error}\n"
                f"Give inputs that do, as examples={{{name!r}: [...]}}."
            ) from error
        stored[f"{name}/tolerance"] = np.array(answer.tolerance)
        stored |= {f"{name}/input/{index}": array for index, array in enumerate(inputs)}
        stored |= {f"{name}/output/{index}": array for index, array in enumerate(answer.outputs)}
    np.savez(folder / ANSWERS, allow_pickle=False, **stored)


def _has_plain_types(graph: Graph) -> bool:
    """Half-precision arithmetic differs too much between devices to have one known answer."""
    tensors = (*graph.inputs, *graph.outputs)
    return not any(tensor.type.dtype in (DType.F16, DType.BF16) for tensor in tensors)


def _seeded_inputs(graph: Graph) -> list[Array]:
    """Normal floats; integers are 0, the one value that is sure to be a valid index."""
    random = np.random.RandomState(0)
    types = [tensor.type for tensor in graph.inputs]
    dims = (extent for type_ in types for extent in type_.shape if isinstance(extent, Dim))
    names = (atom for dim in dims for atom, _ in dim.terms if isinstance(atom, str))
    known = {Dim(name): _EXAMPLE_EXTENT for name in names}
    arrays = []
    for type_ in types:
        shape = [resolve(extent, known) for extent in type_.shape]
        values = random.standard_normal(shape) if type_.dtype.is_float else np.zeros(shape)
        arrays.append(np.asarray(values, type_.dtype.numpy))
    return arrays
