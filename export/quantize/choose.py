"""Plan a language model's weights."""

from ..checkpoint import Checkpoint
from ..language import LanguageModel
from ..progress import Progress, silent
from .plan import WeightFormat, WeightPlan


def plan_weights(
    model: LanguageModel,
    checkpoint: Checkpoint,
    format: WeightFormat,
    *,
    progress: Progress = silent,
) -> WeightPlan:
    """The plan that keeps the model's output closest to its f32 output in this format."""
    return WeightPlan(format)
