"""Refusing, before anything is compiled, a model that the board could never load."""

import math
from collections.abc import Sequence
from typing import get_args

from ...boards.checks import megabytes
from ...boards.profile import Profile
from ...export.errors import SkdeployError
from ...export.formats import FORMATS, StoredFormat
from ...export.graph import Graph, parameters_of
from ...export.rewrites import WeightNames, as_built
from .bundle import Manifest, Weights
from .reference import matrices_of
from .staging import Recipe

ADDRESS_SPACE_32 = 1792 << 20
"""Many 32-bit kernels give a process 2 GiB, and its program, stacks and heap take some."""
SHORTEST_CONTEXT = 256
"""A language model must fit with this many positions in its cache, if its context has them."""

_BYTES_PER_WEIGHT = {
    name: traits.bytes_per_weight for name, traits in FORMATS.items() if name in get_args(Weights)
}


def check_graphs_fit(
    graphs: Sequence[Graph], recipe: Recipe, *, positions: int = 0, cache_values: int = 0
) -> None:
    """Judge by shapes alone. `cache_values` counts the numbers in a KV cache of `positions`."""
    names = WeightNames()
    graphs = [as_built(names.made_distinct(graph)) for graph in graphs]
    matrices = matrices_of(graphs)
    converted = sum(math.prod(weight.shape) for weight in matrices.values())
    kept = sum(p.type.nbytes for name, p in parameters_of(graphs).items() if name not in matrices)

    def sizes(weights: StoredFormat) -> tuple[int, int]:
        cache = cache_values * (2 if FORMATS[weights].is_quantised else 4)
        return int(converted * _BYTES_PER_WEIGHT[weights]) + kept, cache

    limit, place = memory_limit(recipe.profile)
    weight_bytes, cache_bytes = sizes(recipe.weights)
    if weight_bytes + cache_bytes <= limit:
        return
    totals = {weights: sum(sizes(weights)) for weights in _BYTES_PER_WEIGHT}
    fitting = [f"{name} ({megabytes(size)})" for name, size in totals.items() if size <= limit]
    largest = {name: limit / _BYTES_PER_WEIGHT[name] / 1e6 for name in _BYTES_PER_WEIGHT}
    advice = (
        f"These --weights would fit: {', '.join(fitting)}."
        if fitting
        else f"Even q4 needs {megabytes(totals['q4'])}. A model of up to about "
        f"{largest['q8']:,.0f} million parameters would fit as q8, or {largest['q4']:,.0f} as q4."
    )
    cache = f" and {megabytes(cache_bytes)} of cache for {positions} positions"
    raise SkdeployError(
        f"The model does not fit {place}: as {recipe.weights} it needs {megabytes(weight_bytes)} "
        f"of weights{cache if cache_bytes else ''}.\n{advice}"
    )


def check_bundle_fits(manifest: Manifest) -> None:
    """Judge again by the real sizes, which include padding, mixed formats and scratch memory."""
    limit, place = memory_limit(manifest.profile)
    needed = manifest.memory_bytes(min(SHORTEST_CONTEXT, manifest.max_positions))
    if needed > limit:
        raise SkdeployError(
            f"The model does not fit {place}: as {manifest.weights} it needs {megabytes(needed)}, "
            f"of which {megabytes(manifest.resident_bytes)} are its module and weights.\n"
            "Use smaller --weights or a smaller model."
        )


def memory_limit(profile: Profile) -> tuple[float, str]:
    limits = [(math.inf, "")]
    if profile.arch == "armv7":
        usable = megabytes(ADDRESS_SPACE_32)
        limits.append((ADDRESS_SPACE_32, f"a 32-bit address space, which has room for {usable}"))
    if profile.memory_mb:
        memory = profile.memory_mb << 20
        limits.append((memory, f"the memory of {profile.name} (memory_mb = {profile.memory_mb})"))
    return min(limits)
