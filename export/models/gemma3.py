"""Gemma 3 and FunctionGemma: Gemma 2 with mostly sliding layers, and head norms but no caps."""

import math

from pydantic import Field

from ..checkpoint import Checkpoint
from .decoder import Decoder
from .gemma2 import GemmaBlock, GemmaNorm, GemmaSettings
from .layers import Scope, SelfAttention
from .settings import Count, LayerType, Positive, Rope


class Gemma3Settings(GemmaSettings, frozen=True):
    multimodal_types = ("gemma3",)

    vocab_size: Count = 262_208
    max_position_embeddings: Count = 131_072
    sliding_window_pattern: Count = 6

    # Global and sliding layers each have their own RoPE.
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    rope_parameters: dict[LayerType, Rope | None] = Field({})  # type: ignore[assignment]

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope(self, slides: bool) -> Rope:
        given = self.rope_parameters.get("sliding_attention" if slides else "full_attention")
        given = given or Rope()
        if self.rope_scaling and not slides:
            given = given.model_copy(update=self.rope_scaling.model_dump(exclude_unset=True))
        return given.with_defaults(
            rope_theta=self.rope_local_base_freq if slides else self.rope_theta,
            partial_rotary_factor=self.partial_rotary_factor,
        )


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(Gemma3Settings)

    def block(scope: Scope, layer: int) -> GemmaBlock:
        self_attn = SelfAttention(scope / "self_attn", settings, layer, qk_norm=GemmaNorm)
        return GemmaBlock(scope, settings, self_attn)

    scale = math.sqrt(settings.hidden_size)
    return Decoder(checkpoint, settings, block, norm=GemmaNorm, embedding_scale=scale)
