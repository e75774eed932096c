"""Which format each matrix is stored in, and its numbers in that format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..errors import SkdeployError
from ..formats import FORMATS, StoredFormat, WeightFormat
from ..primitives import Parameter
from .blocks import Blocks, Floats, round_to_blocks

_FLOAT_TYPES: dict[str, Any] = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
_LARGEST_SCALE = float(np.finfo(np.float16).max) / 2  # Calibration may enlarge a scale.


@dataclass(frozen=True)
class Shortlist:
    """The first stage of a two-stage output head. shortlist.py explains its matrices."""

    coarse: Parameter
    basis: Parameter
    correction: Parameter
    groups: int
    """How many groups of rows the real head then scores."""
    tested_steps: int
    worst_rank: int
    """The most groups that were ever put before the right one, in those held-out steps."""


@dataclass(frozen=True)
class WeightPlan:
    """Rounds every matrix to `format`, except those that `plan_weights` has chosen better for."""

    format: WeightFormat
    formats: Mapping[str, StoredFormat] = field(default_factory=dict, kw_only=True)
    calibrated: Mapping[str, Blocks] = field(default_factory=dict, kw_only=True, repr=False)
    shortlist: Shortlist | None = field(default=None, kw_only=True)
    has_narrow_cache: bool = field(default=False, kw_only=True)
    """Whether kernels may keep keys and values in 8 bits."""

    def __post_init__(self) -> None:
        if self.format not in get_args(WeightFormat):
            known = ", ".join(get_args(WeightFormat))
            raise SkdeployError(f"There is no weight format {self.format!r}. Use one of {known}.")

    @property
    def is_quantised(self) -> bool:
        return FORMATS[self.format].is_quantised

    def format_of(self, parameter: Parameter) -> StoredFormat:
        return self.formats.get(parameter.name, self.format)

    def blocks(self, parameter: Parameter) -> Blocks:
        """Returns the matrix in its quantised format."""
        format = self.format_of(parameter)
        if not FORMATS[format].is_quantised:
            raise ValueError(f"{parameter.name} is {format}, which has no blocks")
        if parameter.name in self.calibrated:
            return self.calibrated[parameter.name]
        return round_to_blocks(_read(parameter, format), format)

    def floats(self, parameter: Parameter) -> NDArray[Any]:
        """The matrix as bf16, f16 or f32."""
        format = self.format_of(parameter)
        if format not in _FLOAT_TYPES:
            raise ValueError(f"{parameter.name} is {format}, which is stored in blocks")
        return _read(parameter, format).astype(_FLOAT_TYPES[format], copy=False)


def _read(parameter: Parameter, format: StoredFormat) -> Floats:
    values = parameter.read()
    check_range(parameter, values, format)
    return values


def check_range(parameter: Parameter, values: Floats, format: StoredFormat) -> None:
    """Refuses weights that are not finite, or too large for the format."""
    largest = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    if not np.isfinite(largest):
        raise SkdeployError(
            f"{parameter.name} holds NaN or infinite weights. Use a checkpoint from before "
            "training diverged."
        )
    if largest > _largest_weight(format):
        raise SkdeployError(
            f"{parameter.name} holds a weight of {largest:.3g}, which overflows {format}. "
            "Use --weights f32."
        )


def _largest_weight(format: StoredFormat) -> float:
    if FORMATS[format].is_quantised:
        return _LARGEST_SCALE * FORMATS[format].codes[-1]
    return float(ml_dtypes.finfo(_FLOAT_TYPES[format]).max)  # type: ignore[no-untyped-call]
