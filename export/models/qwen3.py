"""Qwen3: Llama's block, with a norm over each query and key head."""

from ..checkpoint import Checkpoint
from .decoder import Decoder
from .layers import RMSNorm, Scope, SelfAttention
from .llama import LlamaBlock
from .qwen2 import QwenSettings
from .settings import Count


class Qwen3Settings(QwenSettings, frozen=True):
    head_dim: Count = 128


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(Qwen3Settings)

    def block(scope: Scope, layer: int) -> LlamaBlock:
        self_attn = SelfAttention(scope / "self_attn", settings, layer, qk_norm=RMSNorm)
        return LlamaBlock(scope, settings, self_attn)

    return Decoder(checkpoint, settings, block)
