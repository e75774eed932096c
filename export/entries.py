"""A model's portable entry points, and exporting a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from .arguments import checked
from .graph import trace
from .language import GrowingCache, LanguageModel, recurrent_layers
from .models import load_model
from .opening import open_supported
from .portable import Exported, check_output, write_export
from .progress import Progress, silent
from .quantize import WeightFormat, plan_weights
from .shapes import Dim, DType, TensorType
from .speech import is_speech, load_speech_model, plan_speech_weights, speech_entries
from .stablehlo import Entry, Policy
from .tensor import Tensor


def language_entries(model: LanguageModel) -> dict[str, Entry]:
    """`prefill` takes a whole prompt, and `with_past` one more token and the caches."""

    layers, recurrent = model.attention, recurrent_layers(model.attention, model.hidden)

    def step(tokens: Tensor, *past: Tensor) -> Sequence[Tensor]:
        cache = GrowingCache(layers, tokens.shape[0], past[: 2 * len(layers)])
        cache.carried.update(zip(recurrent, past[2 * len(layers) :], strict=False))
        logits = model.logits(model.hidden(tokens, cache)[-1:])
        return [logits, *cache.tensors, *(cache.carried[name] for name in recurrent)]

    def names(prefix: str, meaning: str) -> dict[str, str]:
        return GrowingCache.names(layers, prefix, meaning) | {
            f"{prefix}.{name}": f"The recurrent values of {name}, {meaning}." for name in recurrent
        }

    outputs = {"logits": "Scores of the token that follows the last one."}
    outputs |= names("present", "of every position so far")
    past = names("past", "as the last call gave them")
    past_types = GrowingCache.types(layers, Dim("past"))
    past_types += [TensorType(spec.state_shape()) for spec in recurrent.values()]
    return {
        "prefill": Entry(
            trace(step, TensorType([Dim("tokens")], DType.I32)),
            {"tokens": "The prompt's ids, from position 0; at least one."},
            outputs,
        ),
        "with_past": Entry(
            trace(step, TensorType([1], DType.I32), *past_types),
            {"tokens": "The id at position `past`."} | past,
            outputs,
        ),
    }


@checked
def export_model(
    model: str | Path,
    output: str | Path,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | Path | None = None,
    composites: Policy = False,
    weights: WeightFormat = "q8",
    external_weights: bool | None = None,
    progress: Progress = silent,
) -> Exported:
    """`export_functions` for a checkpoint, given as a folder or a Hugging Face id.

    `revision`, `subfolder` and an adapter's `base` are as in `build`.
    """
    check_output(output)
    checkpoint = open_supported(model, revision, subfolder, base, progress)
    if is_speech(checkpoint):
        listener = load_speech_model(checkpoint)
        entries, plan = speech_entries(listener), plan_speech_weights(listener, weights)
    else:
        decoder = load_model(checkpoint)
        plan = plan_weights(decoder, checkpoint, weights, progress=progress)
        entries = language_entries(decoder)
    return write_export(entries, plan, output, composites, external_weights, progress)
