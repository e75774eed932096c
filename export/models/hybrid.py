"""What the families share in which only some layers attend, and the others are recurrent."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ..language import KVCache
from ..tensor import Tensor, derive
from .layers import Scope
from .settings import DecoderSettings

Taps = Annotated[int, Field(ge=2, le=32)]
"""A kernel keeps a convolution's last inputs in registers."""


class HybridSettings(DecoderSettings, frozen=True):
    layer_types: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types lists {len(self.layer_types)} layers, "
                f"but num_hidden_layers is {self.num_hidden_layers}."
            )
        return self

    def has_cache(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.attends_by_default(layer)
        return self.layer_types[layer] == "full_attention"

    def attends_by_default(self, layer: int) -> bool:
        """The family's rule for configs that have no layer_types."""
        raise NotImplementedError


class CausalConvolution:
    """Each channel's weighted sum of its own last `taps` inputs."""

    def __init__(self, scope: Scope, channels: int, taps: int, *, bias: bool) -> None:
        stored = scope.parameter("weight", channels, 1, taps)
        self.name = scope.prefix.removeprefix("model.")
        self.weight = derive(stored, "by_tap", lambda w: w[:, 0].T.copy(), (taps, channels))
        self.bias = scope.parameter("bias", channels) if bias else None

    def __call__(self, x: Tensor, cache: KVCache) -> Tensor:
        return cache.convolve(self.name, x, self.weight, self.bias)
