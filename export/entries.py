"""A model's portable entry points, and exporting a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from .checkpoint import Checkpoint
from .graph import trace
from .language import GrowingCache, LanguageModel
from .models import load_model
from .portable import Exported, check_output, write_export
from .progress import Progress, silent
from .quantize import WeightFormat, plan_weights
from .shapes import Dim, DType, TensorType
from .speech import is_speech, load_speech_model, plan_speech_weights, speech_entries
from .stablehlo import Entry, Policy
from .tensor import Tensor


def language_entries(model: LanguageModel) -> dict[str, Entry]:
    """`prefill` takes a whole prompt, and `with_past` one more token and the caches."""

    def step(tokens: Tensor, *past: Tensor) -> Sequence[Tensor]:
        cache = GrowingCache(model.attention, tokens.shape[0], past)
        return [model.logits(model.hidden(tokens, cache)[-1:]), *cache.tensors]

    layers = model.attention
    outputs = {"logits": "Scores of the token that follows the last one."}
    outputs |= GrowingCache.names(layers, "present", "of every position so far")
    past = GrowingCache.names(layers, "past", "as the last call gave them")
    return {
        "prefill": Entry(
            trace(step, TensorType([Dim("tokens")], DType.I32)),
            {"tokens": "The prompt's ids, from position 0; at least one."},
            outputs,
        ),
        "with_past": Entry(
            trace(step, TensorType([1], DType.I32), *GrowingCache.types(layers, Dim("past"))),
            {"tokens": "The id at position `past`."} | past,
            outputs,
        ),
    }


def export_model(
    model: str | Path,
    output: str | Path,
    *,
    composites: Policy = False,
    weights: WeightFormat = "q8",
    external_weights: bool | None = None,
    progress: Progress = silent,
) -> Exported:
    """`export_functions` for a checkpoint, given as a folder or a Hugging Face id."""
    check_output(output)
    progress(f"Reading {model}", 0, 0)
    checkpoint = Checkpoint.open(model, progress=progress)
    if is_speech(checkpoint):
        listener = load_speech_model(checkpoint)
        entries, plan = speech_entries(listener), plan_speech_weights(listener, weights)
    else:
        decoder = load_model(checkpoint)
        plan = plan_weights(decoder, checkpoint, weights, progress=progress)
        entries = language_entries(decoder)
    return write_export(entries, plan, output, composites, external_weights, progress)
