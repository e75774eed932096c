"""What the decoder families' config.json files have in common.

A family subclasses `DecoderSettings` with its own defaults, which are those of transformers.
A setting that would change the numbers and is not implemented is declared as `Unsupported`.
"""

from collections.abc import Mapping
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, Field, model_validator


def _refuse(value: object) -> None:
    if value:
        raise ValueError("this changes the model's output and is not implemented")


Count = Annotated[int, Field(gt=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Unsupported = Annotated[None, BeforeValidator(_refuse)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Activation = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"]
LayerType = Literal["full_attention", "sliding_attention"]


class Settings(BaseModel, frozen=True):
    @model_validator(mode="before")
    @classmethod
    def _read(cls, config: Any) -> Any:
        return cls.respell(dict(config)) if isinstance(config, Mapping) else config

    @classmethod
    def respell(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Turn the other ways to write a setting into the one that the fields declare."""
        optional = {
            key for key, field in cls.model_fields.items() if NoneType in get_args(field.annotation)
        }
        # Elsewhere a null asks for the default.
        return {key: value for key, value in config.items() if value is not None or key in optional}


class Rope(Settings, frozen=True):
    """Rotary position embedding: its base, and how it was stretched for a longer context."""

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: Positive | None = None
    partial_rotary_factor: Fraction | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None

    @classmethod
    def respell(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config.keys() & {"full_attention", "sliding_attention"}:
            raise ValueError("RoPE settings for each type of layer are not implemented here")
        config["rope_type"] = config.get("rope_type") or config.get("type")
        return super().respell(config)

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        needed = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}
        for key in needed.get(self.rope_type, []):
            if getattr(self, key) is None:
                raise ValueError(f"{self.rope_type} scaling needs {key}")
        return self

    def frequencies(self, head_dim: int, theta: float, positions: int) -> NDArray[np.float32]:
        """Radians per position for each pair of a head, in f32 arithmetic as transformers does.

        `theta` and `positions` stand in where these settings give no base or original context.
        """
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        powers = (self.rope_theta or theta) ** exponents.astype(np.float64)
        plain: NDArray[np.float32] = np.reciprocal(powers.astype(np.float32))
        if self.rope_type == "default":
            return plain
        assert self.factor is not None
        stretched = plain / np.float32(self.factor)
        if self.rope_type == "linear":
            return stretched
        # Llama 3 stretches the slow pairs, keeps the fast ones, and blends those between.
        low, high = self.low_freq_factor, self.high_freq_factor
        assert low is not None and high is not None
        turns = plain * np.float32((self.original_max_position_embeddings or positions) / 2 / np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
        return np.asarray((1 - kept) * stretched + kept * plain, np.float32)


def _text_part(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the text model's settings, with those that the whole model decides for it."""
    text = config.get("text_config") or {}
    if not isinstance(text, Mapping):
        raise ValueError("text_config must be an object that holds the text model's settings.")
    shared = config.keys() & {"architectures", "auto_map", "tie_word_embeddings"}
    return {**text, **{key: config[key] for key in shared}, "is_text_part": True}


class DecoderSettings(Settings, frozen=True):
    has_partial_rope: ClassVar[bool] = False
    """Whether the family can turn only a head's first values. The others ignore the setting."""
    multimodal_types: ClassVar[tuple[str, ...]] = ()
    """The model types whose config.json holds this family's settings as its `text_config`."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    rms_norm_eps: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1e-6
    hidden_act: Activation = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool | None = None  # Left out: tied unless a different head is stored.
    architectures: tuple[str, ...] = ()
    auto_map: dict[str, Any] = Field({})
    is_text_part: bool = False  # Not a key of config.json: it says that `text_config` was read.

    # transformers 4 writes the first two, and transformers 5 the third.
    rope_theta: Positive = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    original_max_position_embeddings: Count | None = None  # Wins over the one in those.

    partial_rotary_factor: Fraction = 1.0
    rope_interleaved: Unsupported = None
    rope_traditional: Unsupported = None
    attn_logit_softcapping: Unsupported = None
    final_logit_softcapping: Unsupported = None
    use_bidirectional_attention: Unsupported = None
    dual_chunk_attention_config: Unsupported = None
    per_layer_config: Unsupported = None
    is_causal: Literal[True] = True

    @classmethod
    def respell(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config.get("model_type") in cls.multimodal_types:
            config = _text_part(config)
        config["rope_scaling"] = config.get("rope_scaling") or None
        return super().respell(config)

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads.")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"head_dim must be even for RoPE, and is {self.head_size}.")
        if self.rotary_size != self.head_size and not self.has_partial_rope:
            raise ValueError(
                f"partial_rotary_factor = {self.rotary_size / self.head_size:g}: this family turns "
                "whole heads, and less is not implemented."
            )
        if self.rotary_size % 2 or not self.rotary_size:
            raise ValueError(f"partial_rotary_factor leaves {self.rotary_size} values, not pairs.")
        if "AutoModelForCausalLM" in self.auto_map:
            raise ValueError(
                "auto_map says that the model runs its own code, which is not read. "
                "Remove auto_map if the model is an ordinary one of its model_type."
            )
        for name in self.architectures:
            if "For" in name and not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
                raise ValueError(f"architectures names {name}, which does not generate text.")
        return self

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        """How many of a head's values RoPE turns."""
        rope = self.rope_scaling or self.rope_parameters
        own = rope.partial_rotary_factor if isinstance(rope, Rope) else None
        return int(self.head_size * (own or self.partial_rotary_factor))

    @property
    def attention_scale(self) -> float:
        return float(self.head_size**-0.5)

    def notes(self) -> list[str]:
        """What a build leaves out of the checkpoint, for its user to read."""
        if not self.is_text_part:
            return []
        return ["Only the text part of this checkpoint is built. Images and audio are left out."]

    def window(self, layer: int) -> int:
        """How many positions, its own included, a token attends to in this layer; 0 for all."""
        return 0

    def frequencies(self, layer: int) -> NDArray[np.float32]:
        rope = self.rope_scaling or self.rope_parameters or Rope()
        if original := self.original_max_position_embeddings:
            rope = rope.model_copy(update={"original_max_position_embeddings": original})
        return rope.frequencies(self.rotary_size, self.rope_theta, self.max_position_embeddings)


class SlidingSettings(DecoderSettings, frozen=True):
    """A family in which some layers attend only to a window of recent positions."""

    sliding_window: Count | None = 4096
    layer_types: tuple[LayerType, ...] | None = None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types lists {len(self.layer_types)} layers, "
                f"but num_hidden_layers is {self.num_hidden_layers}."
            )
        listed = range(len(self.layer_types)) if self.layer_types else [0]
        if self.sliding_window is None and any(map(self.slides, listed)):
            raise ValueError("some layers are sliding_attention, but there is no sliding_window.")
        return self

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        return self.layer_types[layer] == "sliding_attention"

    def slides_by_default(self, layer: int) -> bool:
        """The family's rule for configs that have no layer_types."""
        raise NotImplementedError

    def window(self, layer: int) -> int:
        return self.sliding_window if self.sliding_window and self.slides(layer) else 0
