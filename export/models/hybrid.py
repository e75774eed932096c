"""What the families share in which only some layers attend, and the others are recurrent."""

from typing import Annotated

from pydantic import Field

from ..language import KVCache
from ..tensor import Tensor, derive
from .layers import Scope
from .settings import LayeredSettings

Taps = Annotated[int, Field(ge=2, le=32)]
"""A kernel keeps a convolution's last inputs in registers."""


class HybridSettings(LayeredSettings, frozen=True):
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
