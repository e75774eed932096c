"""The weight formats, in one table. Importing this does not load the tracer."""

from dataclasses import dataclass
from typing import Literal

WeightFormat = Literal["q8", "q6", "q4", "bf16", "f16", "f32"]
"""Those that a model can be built in."""
StoredFormat = Literal[WeightFormat, "q2"]

BLOCK = 32
"""How many of a row's quantised weights share one f16 scale."""


@dataclass(frozen=True)
class Traits:
    bits: int
    codes: range = range(0)
    """The integers that a scale multiplies; none for a format of floats."""
    is_calibrated: bool = False
    """Whether rounding each weight to the nearest code would lose too much."""
    wider: WeightFormat | None = None
    """The format for the few matrices that this one would hurt most."""
    cache_kl: float = 0
    """The most KL that 8-bit keys and values may add to a model's in this format."""

    @property
    def is_quantised(self) -> bool:
        return bool(self.codes)

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + (2 / BLOCK if self.is_quantised else 0)


FORMATS: dict[StoredFormat, Traits] = {
    "f32": Traits(32),
    "bf16": Traits(16),
    "f16": Traits(16),
    "q8": Traits(8, range(-127, 128), cache_kl=0.001),
    "q6": Traits(6, range(-32, 32), is_calibrated=True, cache_kl=0.002),
    "q4": Traits(4, range(-8, 8), is_calibrated=True, wider="q6", cache_kl=0.01),
    # Only for the estimate of a two-stage head.
    "q2": Traits(2, range(-3, 4, 2)),
}
