"""Mistral: Llama with a sliding window, in every layer or, for Ministral, in those listed."""

from functools import partial
from typing import Literal

from ..checkpoint import Checkpoint
from .decoder import Decoder
from .llama import plain_block
from .settings import Count, SlidingSettings


class MistralSettings(SlidingSettings, frozen=True):
    vocab_size: Count = 32_000
    hidden_size: Count = 4096
    intermediate_size: Count = 14_336
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def slides_by_default(self, layer: int) -> bool:
        return self.sliding_window is not None


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(MistralSettings)
    return Decoder(checkpoint, settings, partial(plain_block, settings))
