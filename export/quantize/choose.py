"""Plan a language model's weights."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ..checkpoint import Checkpoint
from ..formats import FORMATS, WeightFormat
from ..graph import is_composite, trace
from ..language import LanguageModel
from ..ops.capping import uncapped
from ..ops.layers import LINEAR
from ..primitives import Parameter
from ..progress import Progress, silent
from ..shapes import DType, TensorType
from ..tensor import Tensor
from .calibrate import calibrate
from .passages import PassageCache, read_passages, read_tokenizer
from .plan import WeightPlan

_MOST_PASSAGES = 10


def plan_weights(
    model: LanguageModel,
    checkpoint: Checkpoint,
    format: WeightFormat,
    *,
    wider: Collection[Parameter] = (),
    progress: Progress = silent,
) -> WeightPlan:
    """The plan that keeps the model closest to f32 in this format. Calibrating takes time.

    The matrices in `wider` get more bits, if the format has a wider one.
    """
    plain = WeightPlan(format)
    if not FORMATS[format].is_calibrated:
        return plain
    tokenizer = read_tokenizer(checkpoint)
    passages = read_passages("calibration.txt", _MOST_PASSAGES, tokenizer, model, with_noise=True)
    plan = replace(plain, formats={x.name: FORMATS[format].wider or format for x in wider})
    return replace(plan, calibrated=calibrate(model, passages, plan, progress))


def sensitive_matrices(model: LanguageModel) -> list[Parameter]:
    """Returns the head and attention's value projections, where a bit removes the most error."""
    made: list[Tensor] = []

    class Watching(PassageCache):
        def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            made.append(v)
            return super().attend(layer, q, k, v, **options)

    def forward(ids: Tensor) -> Tensor:
        return uncapped(model.logits(model.hidden(ids, Watching(model.attention, 1, 1))))

    outputs = trace(forward, TensorType([1], DType.I32)).outputs
    linear = (y.node.operands[1] for y in (*outputs, *made) if is_composite(y, LINEAR))
    return [weight.parameter for weight in linear if weight.parameter]
