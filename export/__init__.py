"""Trace functions and models, and write them as StableHLO. docs/export.md is the guide."""

from typing import TYPE_CHECKING

from .lazy import lazy_names

if TYPE_CHECKING:
    from . import ops
    from .entries import export_model, language_entries
    from .errors import SkdeployError, TraceError
    from .evaluation import evaluate
    from .graph import Graph, composite, trace
    from .language import AttentionSpec, HeadNorm, KVCache, LanguageModel
    from .portable import Exported, export_functions, to_stablehlo
    from .shapes import Dim, DType, Shape, TensorType
    from .stablehlo import Entry
    from .tensor import Tensor, weight
else:
    __getattr__ = lazy_names(
        __name__,
        {
            ".": ["ops"],
            ".entries": ["export_model", "language_entries"],
            ".errors": ["SkdeployError", "TraceError"],
            ".evaluation": ["evaluate"],
            ".graph": ["Graph", "composite", "trace"],
            ".language": ["AttentionSpec", "HeadNorm", "KVCache", "LanguageModel"],
            ".portable": ["Exported", "export_functions", "to_stablehlo"],
            ".shapes": ["DType", "Dim", "Shape", "TensorType"],
            ".stablehlo": ["Entry"],
            ".tensor": ["Tensor", "weight"],
        },
    )

__all__ = [
    "AttentionSpec",
    "DType",
    "Dim",
    "Entry",
    "Exported",
    "Graph",
    "HeadNorm",
    "KVCache",
    "LanguageModel",
    "Shape",
    "SkdeployError",
    "Tensor",
    "TensorType",
    "TraceError",
    "composite",
    "evaluate",
    "export_functions",
    "export_model",
    "language_entries",
    "ops",
    "to_stablehlo",
    "trace",
    "weight",
]
