"""SmolLM3: Llama, but every fourth layer has no position embedding."""

from functools import partial
from typing import Self

from pydantic import model_validator

from ..checkpoint import Checkpoint
from .decoder import Decoder
from .llama import plain_block
from .rope import Rotary
from .settings import Count, Positive, SlidingSettings


class SmolLM3Settings(SlidingSettings, frozen=True):
    vocab_size: Count = 128_256
    hidden_size: Count = 2048
    intermediate_size: Count = 11_008
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32_768
    rope_theta: Positive = 2_000_000.0
    use_sliding_window: bool = False
    sliding_window: Count | None = None
    no_rope_layers: tuple[bool, ...] | None = None  # Despite its name, 1 where a layer has RoPE.
    no_rope_layer_interval: Count = 4

    @model_validator(mode="after")
    def _check_rope_layers(self) -> Self:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(
                f"no_rope_layers lists {len(self.no_rope_layers)} layers, "
                f"but num_hidden_layers is {self.num_hidden_layers}."
            )
        return self

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers:
            return self.no_rope_layers[layer]
        return (layer + 1) % self.no_rope_layer_interval != 0

    def rotary(self, layer: int) -> Rotary | None:
        return super().rotary(layer) if self.has_rope(layer) else None

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and bool(self.sliding_window) and not self.has_rope(layer)


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(SmolLM3Settings)
    return Decoder(checkpoint, settings, partial(plain_block, settings))
