"""Lazy parameters that hold matrices as the kernels read them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....export.primitives import Parameter
from ....export.quantize import BLOCK, WeightPlan
from ....export.shapes import DType
from ....export.tensor import Tensor, apply
from .formats import TILE, Format, Quantized


def packed(matrices: Sequence[Parameter], gated: bool, plan: WeightPlan, format: Format) -> Tensor:
    """i32[tiles, words]: the matrices stacked by rows, or with `gated` 8 rows of each in turn."""

    def load() -> NDArray[np.int32]:
        fields = zip(*(_fields(matrix, plan, format) for matrix in matrices), strict=True)
        records = format.pack(*(_tiles(field, gated) for field in fields))
        return records.reshape(len(records), -1).view(np.int32)

    rows, columns = matrices[0].shape
    stacked = sum(matrix.shape[0] for matrix in matrices)
    tiles = -(-rows // (TILE // 2)) if gated else -(-stacked // TILE)
    shape = tiles, -(-columns // BLOCK) * format.record_bytes // 4
    name = ("*" if gated else "+").join(matrix.name for matrix in matrices)
    digest = "".join(matrix.digest for matrix in matrices)
    return apply(Parameter(f"{name}:tiles", shape, load, DType.I32, digest))


def _fields(matrix: Parameter, plan: WeightPlan, format: Format) -> list[NDArray[Any]]:
    """What the format stores, each shaped [rows, blocks, ...]."""
    if isinstance(format, Quantized):
        blocks = plan.blocks(matrix)
        return [blocks.codes, blocks.scales[..., None]]
    values = _padded(plan.floats(matrix), 1, BLOCK)
    return [values.reshape(len(values), -1, BLOCK)]


def _padded(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    shape = list(array.shape)
    shape[axis] = -shape[axis] % multiple
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis) if shape[axis] else array


def _tiles(parts: Sequence[NDArray[Any]], gated: bool) -> NDArray[Any]:
    """From each matrix's [rows, blocks, n] to [tiles, blocks, TILE, n]."""
    row = parts[0].shape[1:]
    if gated:
        halves = [_padded(part, 0, TILE // 2).reshape(-1, TILE // 2, *row) for part in parts]
        rows = np.concatenate(halves, axis=1)
    else:
        rows = _padded(np.concatenate(parts) if len(parts) > 1 else parts[0], 0, TILE)
    return rows.reshape(-1, TILE, *row).swapaxes(1, 2)
