"""What a set of kernels is asked to compute. Activations are f32 [tokens, width] throughout."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, Protocol

from ...export.language import AttentionSpec, HeadNorm
from ...export.ops import Rotation
from ...export.primitives import Parameter
from ...export.quantize import WeightPlan
from ...export.recurrent import ConvolutionSpec, DeltaSpec, RecurrentSpec
from ...export.shapes import Extent, TensorType
from ...export.tensor import Tensor

PREFILL_CHUNK = 64
"""The most tokens that one step adds to the cache."""

DRAFT_ROWS = 8
"""The most tokens of a step that the runtime may take back: MOST_ROWS in engine/drafts.h."""

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    kind: Literal["rms", "layer"]
    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Projection:
    """`residual + activation(norm(x) @ W.T + bias)`, where W is `matrices` stacked by rows.

    When `gated`, there are two matrices of one shape, and the activation of the first one's
    outputs is multiplied by the second one's, and both have one weight format.
    """

    x: Tensor
    matrices: tuple[Parameter, ...]
    norm: Norm | None = None
    bias: Tensor | None = None
    """One value for each stacked row."""
    activation: Activation | None = None
    gated: bool = False
    residual: Tensor | None = None

    @property
    def width(self) -> int:
        """How many outputs a token has."""
        return sum(matrix.shape[0] for matrix in self.matrices) // (2 if self.gated else 1)

    def runs(self, plan: WeightPlan) -> list[tuple["Columns", tuple[Parameter, ...]]]:
        """Splits the matrices where their format changes. Each run takes a dispatch of its own."""
        runs, first = [], 0
        for _, run in groupby(self.matrices, plan.format_of):
            part = replace(self, matrices=tuple(run))
            runs.append((Columns(first, part.width, self.width), part.matrices))
            first += part.width
        return runs


@dataclass(frozen=True)
class Columns:
    """The part of each token's outputs that one dispatch writes."""

    first: int
    count: int
    total: int


@dataclass(frozen=True)
class CacheLayout:
    """One layer's cache: an f32-typed tensor of rows, whose contents are the kernel's own affair.

    Row r holds positions r * `positions_per_row` onwards, so that the leading rows are a valid
    cache for a prefix. With `fixed_rows` it is a ring, which is saved and restored whole.
    Nothing clears it: what was never written holds garbage.
    """

    row_words: int
    positions_per_row: int = 1
    fixed_rows: int | None = None
    is_exact: bool = False
    """Whether drafts can be checked without changing a token: the set's kernels give a token the
    same bits alone and in a chunk, and a step of up to `DRAFT_ROWS` can be taken back."""

    def type(self, rows: Extent) -> TensorType:
        return TensorType([self.fixed_rows or rows, self.row_words])


@dataclass(frozen=True)
class SelfAttention:
    """Norm and rotate q and k, write k and v to `cache` from position `past`, attend causally."""

    spec: AttentionSpec
    qkv: Tensor
    """[tokens, (heads + 2 * kv_heads) * head_dim], or q alone over a cache that is shared."""
    cache: Tensor
    past: Extent
    rotation: Rotation | None = None
    q_norm: HeadNorm | None = None
    k_norm: HeadNorm | None = None

    @property
    def writes(self) -> bool:
        """Whether it has keys and values to add. If not, an earlier layer has added them."""
        return self.qkv.shape[1] != self.spec.heads * self.spec.head_dim


@dataclass(frozen=True)
class Convolution:
    """`KVCache.convolve`, over a `state` that holds `past` positions."""

    spec: ConvolutionSpec
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    state: Tensor
    past: Extent


@dataclass(frozen=True)
class DeltaAttention:
    """`KVCache.gated_delta`, over a `state` that holds `past` positions."""

    spec: DeltaSpec
    qkv: Tensor
    decay: Tensor
    beta: Tensor
    norm: HeadNorm
    state: Tensor
    past: Extent


@dataclass(frozen=True)
class Attention:
    """`ops.attention`: q is [queries, heads * head_dim], k and v [keys, kv_heads * head_dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    head_dim: int
    scale: float
    causal: bool = False
    window: int = 0
    right_context: int = 0


class KernelSet(Protocol):
    """One target's kernels. A method that returns None leaves that op to its decomposition.

    Packed weights are lazy Parameters, named after their sources: one name is stored once.
    """

    def project(self, op: Projection) -> Tensor | None: ...

    def embed(self, ids: Tensor, table: Parameter) -> Tensor | None:
        """Rows of `table`, read from the same packed weight as a projection by `table` alone."""

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor | None:
        """`ops.take(x, indices)`"""

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor | None:
        """`residual + norm(x)`"""

    def cache_layout(self, spec: AttentionSpec) -> CacheLayout | None:
        """None when there is no `self_attention` kernel for `spec`."""

    def self_attention(self, op: SelfAttention) -> tuple[Tensor, Tensor]:
        """The [tokens, heads * head_dim] result, and the cache after the write."""

    def recurrent_layout(self, spec: RecurrentSpec) -> CacheLayout: ...

    def convolve(self, op: Convolution) -> tuple[Tensor, Tensor]:
        """The result, and the state after it."""

    def gated_delta(self, op: DeltaAttention) -> tuple[Tensor, Tensor]:
        """The result, and the state after it."""

    def attention(self, op: Attention) -> Tensor | None: ...

    def greedy(self, logits: Tensor) -> Tensor:
        """`ops.greedy`, from [tokens, vocabulary] to i32[tokens]."""

    def greedy_among(self, x: Tensor, table: Parameter, estimates: Tensor, groups: int) -> Tensor:
        """`ops.greedy(linear(x, table))`, over only the groups of rows with the best estimates."""
