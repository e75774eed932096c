"""Convert weight matrices to the format in which a bundle stores them."""

from ..formats import BLOCK, WeightFormat
from .blocks import Blocks
from .choose import plan_weights
from .plan import WeightPlan

__all__ = ["BLOCK", "Blocks", "WeightFormat", "WeightPlan", "plan_weights"]
