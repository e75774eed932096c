"""The model families, by the `model_type` of their config.json."""

from collections.abc import Callable

from ..checkpoint import Checkpoint
from ..errors import SkdeployError
from ..language import LanguageModel
from . import gemma3, llama, qwen2, qwen3

FAMILIES: dict[str, Callable[[Checkpoint], LanguageModel]] = {
    "gemma3_text": gemma3.load,
    "llama": llama.load,
    "qwen2": qwen2.load,
    "qwen3": qwen3.load,
}


def load_model(checkpoint: Checkpoint) -> LanguageModel:
    """The checkpoint's language model, with its settings and shapes checked."""
    if checkpoint.model_type not in FAMILIES:
        raise SkdeployError(
            f"{checkpoint.config_path}: model_type {checkpoint.model_type!r} is not a supported "
            f"language model. These are: {', '.join(FAMILIES)}."
        )
    return FAMILIES[checkpoint.model_type](checkpoint)


__all__ = ["FAMILIES", "load_model"]
