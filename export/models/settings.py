"""What the decoder families' config.json files have in common.

A family subclasses `DecoderSettings` with its own defaults, which are those of transformers.
A setting that would change the numbers and is not implemented is declared as `Unsupported`.
"""

import math
from collections.abc import Mapping
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from ..language import AttentionSpec
from . import rope
from .rope import Frequencies, Rotary


def _refuse(value: object) -> None:
    if value:
        raise ValueError("this changes the model's output and is not implemented")


Count = Annotated[int, Field(gt=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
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

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    rope_theta: Positive | None = None
    partial_rotary_factor: Fraction = 1.0
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    attention_factor: Positive | None = None

    # Llama 3
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None

    # YaRN
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: NotNegative = 0.0
    mscale_all_dim: NotNegative = 0.0
    truncate: bool = True

    # LongRoPE
    short_factor: tuple[Positive, ...] | None = None
    long_factor: tuple[Positive, ...] | None = None

    @classmethod
    def respell(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config.keys() & {"full_attention", "sliding_attention"}:
            raise ValueError("RoPE settings for each type of layer are not implemented here")
        config["rope_type"] = config.get("rope_type") or config.get("type")
        return super().respell(config)

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        needed = {
            "linear": ["factor"],
            "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
            "longrope": ["short_factor", "long_factor"],
        }
        for key in needed.get(self.rope_type, []):
            if getattr(self, key) is None:
                raise ValueError(f"{self.rope_type} scaling needs {key}")
        return self

    def with_defaults(self, **defaults: object) -> Self:
        """Returns these settings, with `defaults` for those that they leave out."""
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        return self.model_copy(update=defaults | given)

    def check_fits(self, head_dim: int, *, may_be_partial: bool) -> None:
        fraction, size = self.partial_rotary_factor, self._turned(head_dim)
        if size != head_dim and not may_be_partial:
            raise ValueError(
                f"partial_rotary_factor = {fraction}: this family turns whole heads, and less is "
                "not implemented."
            )
        if size % 2 or not size:
            raise ValueError(f"partial_rotary_factor = {fraction} leaves {size} values, not pairs.")
        if self.rope_type == "yarn" and self.rope_theta == 1:
            raise ValueError("yarn scaling needs a rope_theta other than 1.")
        if self.rope_type == "longrope":
            if {len(self.short_factor or ()), len(self.long_factor or ())} != {size // 2}:
                raise ValueError(
                    f"short_factor and long_factor must each list {size // 2} numbers."
                )
            if self.original_max_position_embeddings == 1:
                raise ValueError("longrope needs an original_max_position_embeddings above 1.")

    def reach(self, positions: int) -> int:
        """Returns how many positions `rotary` is right for, given max_position_embeddings."""
        original = self.original_max_position_embeddings or positions
        if self.rope_type == "longrope" and self.short_factor != self.long_factor:
            # One position more changes every position's angles, and so the whole cache.
            return min(original, positions)
        if self.rope_type == "yarn" and self.original_max_position_embeddings:
            # Qwen tells its users to add YaRN and leave max_position_embeddings as it is.
            return max(positions, min(int(original * (self.factor or 1)), 2**31 - 1))
        return positions

    def rotary(self, head_dim: int, positions: int) -> Rotary:
        """Returns how these settings turn a head, given max_position_embeddings."""
        assert self.rope_theta is not None
        frequencies = self.frequencies(self._turned(head_dim), self.rope_theta, positions)
        return Rotary(tuple(frequencies.tolist()), self._magnitude(positions))

    def frequencies(self, size: int, theta: float, positions: int) -> Frequencies:
        """Radians per position for each pair of `size` values.

        `theta` and `positions` stand in where these settings give no base or original context.
        """
        theta = self.rope_theta or theta
        original = self.original_max_position_embeddings or positions
        periods = rope.periods(size, theta)
        plain: Frequencies = np.reciprocal(periods)
        match self.rope_type:
            case "default":
                return plain
            case "linear":
                return plain / np.float32(self.factor)
            case "proportional":
                # Pairs keep the places and speeds that they have in a whole head, or stand still.
                plain[int(self.partial_rotary_factor * size // 2) :] = 0
                return plain / np.float32(self.factor or 1)
            case "longrope":
                stretched: Frequencies = np.asarray(self.short_factor, np.float32) * periods
                return np.float32(1) / stretched
            case "llama3":
                assert self.factor and self.low_freq_factor and self.high_freq_factor
                turns = self.low_freq_factor, self.high_freq_factor
                return rope.llama3(plain, self.factor, original, *turns)
            case "yarn":
                factor, turns = (
                    self.factor or positions / original,
                    (self.beta_slow, self.beta_fast),
                )
                return rope.yarn(periods, theta, factor, original, *turns, truncate=self.truncate)

    def _turned(self, head_dim: int) -> int:
        if self.rope_type == "proportional":
            return head_dim
        return int(head_dim * self.partial_rotary_factor)

    def _magnitude(self, positions: int) -> float:
        """YaRN and LongRoPE sharpen attention, to make up for its longer reach."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        original = self.original_max_position_embeddings or positions
        growth = math.log(max(self.factor or positions / original, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + growth / math.log(original)) if growth else 1.0
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * growth) / (1 + 0.1 * self.mscale_all_dim * growth)
        return 1 + 0.1 * growth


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
    rms_norm_eps: NotNegative = 1e-6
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
        for slides in (False, True):
            self.rope(slides).check_fits(self.head_size, may_be_partial=self.has_partial_rope)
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
    def attention_scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def max_positions(self) -> int:
        """The longest sequence for which the model that is built gives the checkpoint's tokens."""
        return min(self.rope(x).reach(self.max_position_embeddings) for x in (False, True))

    def notes(self) -> list[str]:
        """What a build leaves out of the checkpoint, for its user to read."""
        notes = []
        if self.is_text_part:
            notes.append("Only the text part is built: images, audio and video are left out.")
        if self.max_positions < self.max_position_embeddings:
            notes.append(
                f"The context is limited to {self.max_positions:,} positions, past which LongRoPE "
                "changes the angles of every position. For a model that always has the long "
                "context's angles, copy long_factor over short_factor in config.json."
            )
        return notes

    def slides(self, layer: int) -> bool:
        return False

    def window(self, layer: int) -> int:
        """How many positions, its own included, a token attends to in this layer; 0 for all."""
        return 0

    def attention(self, layer: int) -> AttentionSpec:
        heads = self.num_attention_heads, self.kv_heads, self.head_size
        return AttentionSpec(*heads, self.window(layer), self.attention_scale)

    def has_cache(self, layer: int) -> bool:
        """Whether the layer keeps keys and values of its own."""
        return True

    def cache_index(self, layer: int) -> int:
        """The layer's place among those that have a cache, by which `KVCache` knows it."""
        return sum(map(self.has_cache, range(layer)))

    def caches(self) -> list[AttentionSpec]:
        """The attention of each layer that keeps keys and values."""
        return [self.attention(x) for x in range(self.num_hidden_layers) if self.has_cache(x)]

    def rope(self, slides: bool) -> Rope:
        """The RoPE settings of a sliding or a full layer, gathered from wherever they are given."""
        given = self.rope_scaling or self.rope_parameters or Rope()
        if original := self.original_max_position_embeddings:
            given = given.model_copy(update={"original_max_position_embeddings": original})
        return given.with_defaults(
            rope_theta=self.rope_theta, partial_rotary_factor=self.partial_rotary_factor
        )

    def rotary(self, layer: int) -> Rotary | None:
        """How the layer turns its queries and keys; None if it does not."""
        head_dim = self.attention(layer).head_dim
        return self.rope(self.slides(layer)).rotary(head_dim, self.max_position_embeddings)


class LayeredSettings(DecoderSettings, frozen=True):
    """A family whose layers are of several types."""

    layer_types: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types lists {len(self.layer_types)} layers, "
                f"but num_hidden_layers is {self.num_hidden_layers}."
            )
        return self


class SlidingSettings(LayeredSettings, frozen=True):
    """A family in which some layers attend only to a window of recent positions."""

    sliding_window: Count | None = 4096
    layer_types: tuple[LayerType, ...] | None = None

    @model_validator(mode="after")
    def _check_window(self) -> Self:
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
        # A window that no sequence outgrows would only make the cache a ring that cannot rewind.
        window = self.sliding_window if self.sliding_window and self.slides(layer) else 0
        return window if window < self.max_positions else 0
