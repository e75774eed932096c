"""The model families, by the `model_type` of their config.json."""

from collections.abc import Callable
from dataclasses import dataclass

from ..checkpoint import Checkpoint
from ..errors import SkdeployError
from ..language import LanguageModel
from . import (
    gemma2,
    gemma3,
    gemma4,
    granite,
    lfm2,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)
from .settings import DecoderSettings


@dataclass(frozen=True)
class Family:
    """A loader whose config.json can be checked before there are any weights."""

    settings: type[DecoderSettings]
    load: Callable[[Checkpoint], LanguageModel]

    def __call__(self, checkpoint: Checkpoint) -> LanguageModel:
        return self.load(checkpoint)


FAMILIES: dict[str, Callable[[Checkpoint], LanguageModel]] = {
    "gemma2": Family(gemma2.Gemma2Settings, gemma2.load),
    "gemma3": Family(gemma3.Gemma3Settings, gemma3.load),
    "gemma3_text": Family(gemma3.Gemma3Settings, gemma3.load),
    "gemma4": Family(gemma4.Gemma4Settings, gemma4.load),
    "gemma4_text": Family(gemma4.Gemma4Settings, gemma4.load),
    "granite": Family(granite.GraniteSettings, granite.load),
    "lfm2": Family(lfm2.Lfm2Settings, lfm2.load),
    "llama": Family(llama.LlamaSettings, llama.load),
    "ministral": Family(mistral.MistralSettings, mistral.load),
    "mistral": Family(mistral.MistralSettings, mistral.load),
    "phi3": Family(phi3.Phi3Settings, phi3.load),
    "qwen2": Family(qwen2.QwenSettings, qwen2.load),
    "qwen3": Family(qwen3.Qwen3Settings, qwen3.load),
    "qwen3_5": Family(qwen3_5.Qwen35Settings, qwen3_5.load),
    "qwen3_5_text": Family(qwen3_5.Qwen35Settings, qwen3_5.load),
    "smollm3": Family(smollm3.SmolLM3Settings, smollm3.load),
}


def load_model(checkpoint: Checkpoint) -> LanguageModel:
    """The checkpoint's language model, with its settings and shapes checked."""
    if checkpoint.model_type not in FAMILIES:
        raise SkdeployError(
            f"{checkpoint.config_path}: model_type {checkpoint.model_type!r} is not a supported "
            f"language model. These are: {', '.join(FAMILIES)}."
        )
    return FAMILIES[checkpoint.model_type](checkpoint)


def settings_schema(model_type: str) -> type[DecoderSettings] | None:
    """Returns what a family's config.json must satisfy, or None if the family declares nothing."""
    family = FAMILIES.get(model_type)
    return family.settings if isinstance(family, Family) else None


def notes_on(checkpoint: Checkpoint) -> list[str]:
    """Returns what a build leaves out of the checkpoint, as sentences for its user."""
    schema = settings_schema(checkpoint.model_type)
    return checkpoint.settings(schema).notes() if schema else []


__all__ = ["FAMILIES", "load_model"]
