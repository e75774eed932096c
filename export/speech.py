"""Speech models: loading one, planning its weights, and its portable entry points."""

from collections.abc import Callable, Sequence

import numpy as np

from . import ops
from .checkpoint import Checkpoint
from .errors import SkdeployError
from .evaluation import evaluate
from .graph import Graph, trace
from .language import GrowingCache
from .models.moonshine import Moonshine
from .models.speech_layers import Greedy, generation_settings
from .models.speech_model import SpeechModel
from .models.whisper import Whisper
from .ops.attend import merge_heads, split_heads
from .quantize import WeightFormat, WeightPlan
from .shapes import Array, Dim, DType, TensorType
from .speech_usage import SAMPLE_RATE
from .stablehlo import Entry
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
    generation_settings(checkpoint, Greedy)  # Before any tensor, so that no download precedes it.
    return SPEECH_FAMILIES[checkpoint.model_type](checkpoint)


def plan_speech_weights(model: SpeechModel, format: WeightFormat) -> WeightPlan:
    return WeightPlan(format, formats={x.parameter.name: "f32" for x in model.exact if x.parameter})


def speech_entries(model: SpeechModel) -> dict[str, Entry]:
    """`encode` gives the cross cache, which `prefill` and `with_past` read at every step."""
    layers = model.attention

    def encode(samples: Tensor) -> list[Tensor]:
        encoded = model.encode(samples)
        sizes = [spec.head_dim for spec in layers for _ in "kv"]
        return [encoded, *map(split_heads, model.cross_cache(encoded), sizes)]

    def step(tokens: Tensor, *caches: Tensor) -> list[Tensor]:
        past, cross = caches[: -2 * len(layers)], caches[-2 * len(layers) :]

        def listen(layer: int, q: Tensor) -> Tensor:
            queries = split_heads(q, layers[layer].head_dim)
            return merge_heads(ops.sdpa(queries, *cross[2 * layer : 2 * layer + 2]))

        cache = GrowingCache(layers, tokens.shape[0], past)
        logits = model.logits(model.hidden(tokens, cache, listen)[-1:])
        return [logits, *cache.tensors, ops.greedy(model.restrict(logits, cache.positions[-1:]))]

    past_types, cross_types = (GrowingCache.types(layers, Dim(x)) for x in ("past", "frames"))
    past = GrowingCache.names(layers, "past", "as the last call gave them")
    cross = GrowingCache.names(layers, "cross", "of the audio's frames")
    outputs = {"logits": "Scores of the token that follows the last one."}
    outputs |= GrowingCache.names(layers, "present", "of every position so far")
    outputs["token"] = "The best token that the model's generation settings allow."
    heard = f"1 to {model.usage.max_samples} mono samples at {SAMPLE_RATE} Hz, from -1 to 1."
    start = f"The ids so far, from position 0. Begin with {model.usage.prompt[0]}."
    return {
        "encode": Entry(
            trace(encode, TensorType([Dim("samples")])),
            {"samples": heard},
            {"encoded": "The encoder's output, a row for each frame."} | cross,
        ),
        "prefill": Entry(
            trace(step, TensorType([Dim("tokens")], DType.I32), *cross_types),
            {"tokens": start} | cross,
            outputs,
        ),
        "with_past": Entry(
            trace(step, TensorType([1], DType.I32), *past_types, *cross_types),
            {"tokens": "The id at position `past`."} | past | cross,
            outputs,
        ),
    }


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
