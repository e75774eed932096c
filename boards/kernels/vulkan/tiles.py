"""Matrices as the kernels read them: tiles of 8 rows, in shards that each fit one binding.

A lane works on a pair of rows, which share its loads of activations: two neighbours, or a gate row
and its up row. A shard is i32, and holds

    weights  [tiles][blocks][vectors of a pair][4 pairs][4 words]
    scales   [tiles][blocks][4 pairs][2 rows of a pair], as f16

so each load by four neighbouring lanes takes one whole 64-byte cache line.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....export.primitives import Parameter
from ....export.quantize import WeightPlan
from ....export.shapes import DType
from ....export.tensor import Tensor, apply
from ..builder import Binding
from ..values import I32, Value
from .formats import FORMATS, Block, Format
from .shader import unpack_halves, view

PAIRS = 4
TILE_ROWS = 2 * PAIRS


@dataclass(frozen=True)
class Shard:
    format: Format
    blocks: int
    first_tile: int
    tiles: int

    @property
    def weight_words(self) -> int:
        return self.tiles * self.blocks * PAIRS * self.format.vectors * 4

    @property
    def words(self) -> int:
        return self.weight_words + self.tiles * self.blocks * PAIRS * self.format.has_scales

    def pair(self, binding: Binding, tile: Value, block: Value, pair: Value) -> list[Block]:
        """Returns one block of both rows, widened. `tile` counts from the shard's first."""
        format, place = self.format, tile * self.blocks + block
        at = place * (PAIRS * format.vectors) + pair
        stored = [view(binding, I32[4]).load(at + n * PAIRS) for n in range(format.vectors)]
        if not format.has_scales:
            return [Block(format.widen(stored, row)) for row in range(2)]
        scales = unpack_halves(view(binding, I32).load(self.weight_words + place * PAIRS + pair))
        return [Block(format.widen(stored, row), scales[row]) for row in range(2)]


def shards(
    matrices: Sequence[Parameter], gated: bool, plan: WeightPlan, max_bytes: int
) -> list[tuple[Shard, Tensor]]:
    """The stacked matrices as lazy weights, each of at most `max_bytes` if one tile is."""
    format = FORMATS[plan.format_of(matrices[0])]
    blocks = format.blocks(matrices[0].shape[1])
    tiles = -(-sum(matrix.shape[0] for matrix in matrices) // TILE_ROWS)
    # IREE rounds a pool of weights up to its alignment.
    most = max(1, max_bytes // 256 * 256 // (4 * Shard(format, blocks, 0, 1).words))
    name = ("*" if gated else "+").join(matrix.name for matrix in matrices)
    digest = "".join(matrix.digest for matrix in matrices)

    def stored(shard: Shard) -> Tensor:
        load = partial(_pack, shard, matrices, gated, plan)
        label = f"{name}:tiles{shard.first_tile}"
        return apply(Parameter(label, (shard.words,), load, DType.I32, digest))

    parts = [Shard(format, blocks, at, min(most, tiles - at)) for at in range(0, tiles, most)]
    return [(shard, stored(shard)) for shard in parts]


def _pack(
    shard: Shard, matrices: Sequence[Parameter], gated: bool, plan: WeightPlan
) -> NDArray[np.int32]:
    fields = zip(*(shard.format.fields(plan, matrix) for matrix in matrices), strict=True)
    weights, *scales = (_rows(shard, field, gated) for field in fields)
    pairs = weights.reshape(shard.tiles, PAIRS, 2, shard.blocks, -1).swapaxes(2, 3)
    words = np.ascontiguousarray(shard.format.pack(pairs)).view(np.int32)
    parts = [words.reshape(shard.tiles, PAIRS, shard.blocks, -1, 4).transpose(0, 2, 3, 1, 4)]
    parts += [each.reshape(shard.tiles, TILE_ROWS, -1).swapaxes(1, 2) for each in scales]
    return np.concatenate([part.ravel().view(np.int32) for part in parts])


def _rows(shard: Shard, parts: Sequence[NDArray[Any]], gated: bool) -> NDArray[Any]:
    """The shard's rows, padded with zeros to whole tiles."""
    row_shape = parts[0].shape[1:]
    if gated:
        stacked = np.stack(parts, axis=1).reshape(-1, *row_shape)
    else:
        stacked = np.concatenate(parts) if len(parts) > 1 else parts[0]
    rows = np.zeros((shard.tiles * TILE_ROWS, *row_shape), stacked.dtype)
    present = stacked[shard.first_tile * TILE_ROWS :][: len(rows)]
    rows[: len(present)] = present
    return rows
