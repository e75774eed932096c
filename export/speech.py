"""Speech models: loading one, planning its weights, and its portable entry points."""

from collections.abc import Callable, Sequence

import numpy as np

from . import ops
from .checkpoint import Checkpoint
from .errors import SkdeployError
from .evaluate import evaluate
from .graph import Graph, trace
from .language import GrowingCache
from .models.moonshine import Moonshine
from .models.speech_model import SpeechModel
from .models.whisper import Whisper
from .quantize import WeightFormat, WeightPlan
from .shapes import Array, Dim, DType, TensorType
from .tensor import Tensor

SPEECH_FAMILIES: dict[str, Callable[[Checkpoint], SpeechModel]] = {
    "moonshine_streaming": Moonshine,
    "whisper": Whisper,
}


def is_speech(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type in SPEECH_FAMILIES


def load_speech_model(checkpoint: Checkpoint) -> SpeechModel:
    """The checkpoint's speech model, with its settings and shapes checked."""
    if not is_speech(checkpoint):
        raise SkdeployError(
            f"{checkpoint.config_path}: model_type {checkpoint.model_type!r} is not a supported "
            f"speech model. These are: {', '.join(SPEECH_FAMILIES)}."
        )
    return SPEECH_FAMILIES[checkpoint.model_type](checkpoint)


def plan_speech_weights(model: SpeechModel, format: WeightFormat) -> WeightPlan:
    return WeightPlan(format, formats={x.parameter.name: "f32" for x in model.exact if x.parameter})


def forward_graph(model: SpeechModel, ids: Sequence[int], start: int = 0) -> Graph:
    """From samples to the logits that follow each of `ids[start:]`."""

    def forward(samples: Tensor) -> Tensor:
        listen = model.listen_to(model.cross_cache(model.encode(samples)))
        cache = GrowingCache(model.attention, len(ids))
        hidden = model.hidden(ops.constant(ids, DType.I32), cache, listen)
        return model.logits(hidden[start:])

    return trace(forward, TensorType([Dim("samples")]))


def allowed_tokens(model: SpeechModel, start: int, count: int) -> Array:
    """bool[count, vocabulary]: the tokens that may follow each position from `start`."""
    zeros = np.zeros((count, model.vocab_size), np.float32)
    graph = trace(lambda x: model.restrict(x, ops.arange(count) + start), TensorType(zeros.shape))
    return np.asarray(evaluate(graph, zeros)[0] == 0)
