"""Llama 1 to 3 and the models that share their architecture, such as SmolLM2 and TinyLlama."""

from functools import partial

from ..checkpoint import Checkpoint
from ..language import KVCache
from ..ops import Rotation
from ..tensor import Tensor
from .decoder import Decoder
from .layers import GatedMLP, RMSNorm, Scope, SelfAttention
from .settings import Count, DecoderSettings, Unsupported


class LlamaSettings(DecoderSettings, frozen=True):
    vocab_size: Count = 32_000
    hidden_size: Count = 4096
    intermediate_size: Count = 11_008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    max_position_embeddings: Count = 2048
    sliding_window: Unsupported = None


class LlamaBlock:
    def __init__(self, scope: Scope, settings: DecoderSettings, self_attn: SelfAttention) -> None:
        width, eps = settings.hidden_size, settings.rms_norm_eps
        self.input_layernorm = RMSNorm(scope / "input_layernorm", width, eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", width, eps)
        self.mlp = GatedMLP(scope / "mlp", settings)

    def __call__(self, x: Tensor, cache: KVCache, rotation: Rotation | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cache, rotation)
        return x + self.mlp(self.post_attention_layernorm(x))


def plain_block(settings: DecoderSettings, scope: Scope, layer: int) -> LlamaBlock:
    return LlamaBlock(scope, settings, SelfAttention(scope / "self_attn", settings, layer))


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(LlamaSettings)
    return Decoder(checkpoint, settings, partial(plain_block, settings))
