"""Convert weight matrices to the format in which a bundle stores them."""

from .blocks import BLOCK, Blocks
from .choose import plan_weights
from .plan import WeightFormat, WeightPlan

__all__ = ["BLOCK", "Blocks", "WeightFormat", "WeightPlan", "plan_weights"]
