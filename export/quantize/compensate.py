"""Round a matrix to a few bits so that its outputs change little, given what its inputs look like.

This is GPTQ (Frantar et al., 2022): columns are rounded one at a time, and those still to come
absorb the error, as far as their inputs are correlated with the rounded column's.
"""

import numpy as np
from numpy.typing import NDArray

from ..formats import BLOCK, FORMATS, StoredFormat
from .blocks import (
    Blocks,
    Floats,
    covering_scales,
    nearest_codes,
    reciprocal,
    slabs,
    split_blocks,
)

# Tried in turn on each block. Below 1, the largest weight is clipped for finer steps elsewhere.
_SCALE_FACTORS = {
    "q6": np.array([1, 0.955, 0.97, 0.985, 1.015, 1.03, -1.033], "f4"),
    "q4": np.array([1, 0.82, 0.86, 0.9, 0.935, 0.97, 1.035, 1.07, 1.11, 1.15, -1.14], "f4"),
}
_ROWS_AT_ONCE = 4096
_COLUMNS_AT_ONCE = 64
_FACTORED_AT_ONCE = 256


def _cholesky(matrix: Floats) -> Floats:
    """Overwrites a matrix with its lower factor. NumPy's is several times slower, in f64."""
    for start in range(0, len(matrix), _FACTORED_AT_ONCE):
        end = start + _FACTORED_AT_ONCE
        matrix[start:, start:end] -= matrix[start:, :start] @ matrix[start:end, :start].T
        corner = np.linalg.cholesky(matrix[start:end, start:end])
        matrix[start:end, start:end], matrix[start:end, end:] = corner, 0
        matrix[end:, start:end] = matrix[end:, start:end] @ np.linalg.inv(corner).T
    return matrix


class Rounder:
    """Rounds matrices whose inputs have the second moments `moments`, [columns, columns]."""

    def __init__(self, moments: Floats) -> None:
        # The strongest inputs go first, while there are many columns left to correct them.
        self.order = np.argsort(-moments.diagonal(), kind="stable")
        backwards = self.order[::-1]
        upper = _cholesky(moments[backwards].take(backwards, 1))[::-1, ::-1]
        # feedback[j, i] is how much of the i-th rounded column's error the j-th takes over.
        self.feedback = np.ascontiguousarray((upper / upper.diagonal()).T)
        # What an error in each column still costs after all that correction.
        self.importance = np.empty(len(moments), np.float32)
        self.importance[self.order] = (upper.diagonal() / upper.diagonal().max()) ** 2

    def round(self, matrix: Floats, format: StoredFormat) -> Blocks:
        scales = search_scales(matrix, self.importance, format)
        codes = np.zeros((len(matrix), scales.shape[1] * BLOCK), np.int8)
        for start in range(0, len(matrix), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            ordered = self._codes(matrix[rows].T[self.order], scales[rows], format)
            codes[rows, : len(self.order)] = ordered[np.argsort(self.order)].T
        return Blocks(codes.reshape(len(matrix), -1, BLOCK), scales)

    def _codes(
        self, columns: Floats, scales: NDArray[np.float16], format: StoredFormat
    ) -> NDArray[np.int8]:
        """Codes for `columns`, [columns, rows], which are in the order of rounding."""
        steps = np.ascontiguousarray(scales.T, np.float32)
        inverse_steps = reciprocal(steps)
        low, *_, high = FORMATS[format].codes
        codes, errors = np.empty(columns.shape, np.int8), np.empty(columns.shape, np.float32)
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            batch = slice(start, start + _COLUMNS_AT_ONCE)
            targets = columns[batch] + self.feedback[batch, :start] @ errors[:start]
            for index, target in enumerate(targets, start):
                target += self.feedback[index, start:index] @ errors[start:index]
                block = self.order[index] // BLOCK
                code = np.minimum(np.maximum(np.rint(target * inverse_steps[block]), low), high)
                codes[index] = code
                errors[index] = columns[index] - code * steps[block]
        return codes


def round_with_search(matrix: Floats, format: StoredFormat) -> Blocks:
    """Rounds a table that is read row by row, where no column can make up for another."""
    scales = search_scales(matrix, np.ones(matrix.shape[1], np.float32), format)
    codes = np.empty((*scales.shape, BLOCK), np.int8)
    for slab in slabs(matrix):
        codes[slab] = nearest_codes(split_blocks(matrix[slab]), scales[slab], format)
    return Blocks(codes, scales)


def search_scales(matrix: Floats, importance: Floats, format: StoredFormat) -> NDArray[np.float16]:
    """Each block's scale with the least squared error, weighted by each column's importance."""
    weights = split_blocks(importance[None])[0]
    scales = np.empty((len(matrix), len(weights)), np.float16)
    for slab in slabs(matrix):
        values = split_blocks(matrix[slab])
        covering = covering_scales(values, format)
        candidates = (_SCALE_FACTORS[format][:, None, None] * covering).astype(np.float16)
        costs = np.stack([_cost(values, candidate, weights, format) for candidate in candidates])
        scales[slab] = np.take_along_axis(candidates, costs.argmin(0)[None], 0)[0]
    return scales


def _cost(
    values: Floats, scales: NDArray[np.float16], weights: Floats, format: StoredFormat
) -> Floats:
    error = nearest_codes(values, scales, format)
    error *= scales.astype(np.float32)[..., None]
    error -= values
    cost: Floats = np.vecdot(np.square(error, out=error), weights)
    return cost
