"""What a build spends a board's spare memory on, and which approximations it measures."""

import math

from ...boards.compile import kernels_for
from ...export.checkpoint import Checkpoint
from ...export.formats import FORMATS
from ...export.language import LanguageModel
from ...export.progress import Progress
from ...export.quantize import WeightPlan, plan_weights
from ...export.quantize.choose import sensitive_matrices
from ...export.quantize.narrow_cache import plan_narrow_cache
from ...export.quantize.passages import HeldOut
from ...export.quantize.shortlist import estimate_bytes, head_matrix, plan_shortlist, saves_enough
from .answers import forward_graph
from .bundle import NARROW_CACHE, SHORTLIST
from .fit import memory_limit
from .reference import matrices_of
from .staging import Recipe

_SPARE_SHARE = 0.5
"""Of the memory that the plain weights leave. The rest is for the cache and the system."""


def plan_language_model(
    model: LanguageModel, checkpoint: Checkpoint, recipe: Recipe, progress: Progress
) -> WeightPlan:
    traits = FORMATS[recipe.weights]
    if not (recipe.kernels and kernels_for(recipe.profile, WeightPlan(recipe.weights))):
        return plan_weights(model, checkpoint, recipe.weights, progress=progress)
    weights = sum(math.prod(x.shape) for x in matrices_of([forward_graph(model, 1)]).values())
    spare = _SPARE_SHARE * (memory_limit(recipe.profile)[0] - weights * traits.bytes_per_weight)

    wider = sensitive_matrices(model)
    growth = FORMATS[traits.wider or recipe.weights].bytes_per_weight - traits.bytes_per_weight
    if (added := growth * sum(math.prod(x.shape) for x in wider)) > spare:
        wider, added = [], 0
    plan = plan_weights(model, checkpoint, recipe.weights, wider=wider, progress=progress)

    text, table = HeldOut(model, checkpoint), None if recipe.exact_head else head_matrix(model)
    if table and added + estimate_bytes(table) <= spare and saves_enough(table, plan, weights):
        plan = plan_shortlist(plan, table, weights, text, progress=progress)
    return plan if recipe.profile.gpu else plan_narrow_cache(plan, text, progress=progress)


def plan_details(plan: WeightPlan) -> dict[str, object]:
    """Returns what the manifest records of a plan's approximations."""
    details: dict[str, object] = {NARROW_CACHE: True} if plan.has_narrow_cache else {}
    if shortlist := plan.shortlist:
        measured = {"tested_steps": shortlist.tested_steps, "worst_rank": shortlist.worst_rank}
        details[SHORTLIST] = {"groups": shortlist.groups, **measured}
    return details
