"""Qwen2 and Qwen2.5: Llama's block, with biases on the queries, keys and values."""

from typing import Any

from ..checkpoint import Checkpoint
from .decoder import Decoder
from .layers import Scope, SelfAttention
from .llama import LlamaBlock
from .settings import Count, SlidingSettings


class QwenSettings(SlidingSettings, frozen=True):
    vocab_size: Count = 151_936
    hidden_size: Count = 4096
    intermediate_size: Count = 22_016
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32_768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    @classmethod
    def respell(cls, config: dict[str, Any]) -> dict[str, Any]:
        if not config.get("use_sliding_window"):
            config["sliding_window"] = None
        return super().respell(config)

    def slides_by_default(self, layer: int) -> bool:
        return self.sliding_window is not None and layer >= self.max_window_layers


def load(checkpoint: Checkpoint) -> Decoder:
    # Qwen2 has no attention_bias setting: its output projection never has a bias.
    settings = checkpoint.settings(QwenSettings).model_copy(update={"attention_bias": False})

    def block(scope: Scope, layer: int) -> LlamaBlock:
        self_attn = SelfAttention(scope / "self_attn", settings, layer, qkv_bias=True)
        return LlamaBlock(scope, settings, self_attn)

    return Decoder(checkpoint, settings, block)
