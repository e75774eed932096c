"""Phi-3, Phi-3.5 and Phi-4: Llama's block stored as stacked matrices, with LongRoPE."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from ..checkpoint import Checkpoint
from ..tensor import Tensor, derive
from .decoder import Decoder
from .layers import Scope
from .llama import LlamaBlock, plain_block
from .settings import Count, NotNegative, SlidingSettings, Unsupported

_PUBLISHED_CODE = "modeling_phi3.Phi3ForCausalLM"


class Phi3Settings(SlidingSettings, frozen=True):
    has_partial_rope = True

    vocab_size: Count = 32_064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count = 4096
    rms_norm_eps: NotNegative = 1e-5
    sliding_window: Count | None = None
    layer_types: Unsupported = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @classmethod
    def respell(cls, config: dict[str, Any]) -> dict[str, Any]:
        # Microsoft's checkpoints name the code that transformers has since taken in.
        code = config.get("auto_map")
        if isinstance(code, Mapping) and str(code.get("AutoModelForCausalLM")).endswith(
            _PUBLISHED_CODE
        ):
            del config["auto_map"]
        for key in ("rope_scaling", "rope_parameters"):
            rope = config.get(key)
            # The first checkpoints had other names for LongRoPE.
            if isinstance(rope, Mapping) and rope.get("rope_type", rope.get("type")) in (
                "su",
                "yarn",
            ):
                config[key] = {**rope, "rope_type": "longrope"}
        return super().respell(config)

    def slides_by_default(self, layer: int) -> bool:
        return self.sliding_window is not None


@dataclass(frozen=True)
class Unstacked(Scope):
    """Gives the parts of stacked matrices under Llama's names, so that each can have its format."""

    stacks: Mapping[str, Mapping[str, int]]
    """For each stacked matrix, how many rows each part has."""

    def parameter(self, name: str, *shape: int) -> Tensor:
        parent, _, part = self.prefix.rpartition(".")
        for stack, rows in self.stacks.items():
            if part in rows:
                key = f"{parent}.{stack}.{name}"
                whole = self.checkpoint.parameter(key, (sum(rows.values()), *shape[1:]))
                start = sum(rows[x] for x in takewhile(lambda x: x != part, rows))
                return _rows(whole, part, slice(start, start + shape[0]), shape)
        return super().parameter(name, *shape)


def _rows(whole: Tensor, name: str, rows: slice, shape: tuple[int, ...]) -> Tensor:
    return derive(whole, name, lambda matrix: matrix[rows], shape)


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(Phi3Settings)
    queries, keys = (
        settings.head_size * x for x in (settings.num_attention_heads, settings.kv_heads)
    )
    stacks = {
        "qkv_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
        "gate_up_proj": dict.fromkeys(("gate_proj", "up_proj"), settings.intermediate_size),
    }

    def block(scope: Scope, layer: int) -> LlamaBlock:
        return plain_block(settings, Unstacked(checkpoint, scope.prefix, stacks), layer)

    return Decoder(checkpoint, settings, block)
