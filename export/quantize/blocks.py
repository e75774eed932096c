"""Integer weights in blocks of 32 columns that share a scale, and rounding to nearest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..formats import BLOCK, FORMATS, StoredFormat

Floats = NDArray[np.float32]

# Small enough that the temporaries of one slab stay in the CPU's cache.
_WEIGHTS_PER_SLAB = 1 << 16


@dataclass(frozen=True)
class Blocks:
    """A quantised matrix: weight = code * scale. Columns are padded with zeros to whole blocks."""

    codes: NDArray[np.int8]  # [rows, blocks, BLOCK]
    scales: NDArray[np.float16]  # [rows, blocks], of either sign

    def dequantize(self, columns: int) -> Floats:
        """The f32 matrix [rows, columns] that these blocks stand for."""
        values = self.codes * self.scales.astype(np.float32)[..., None]
        return values.reshape(len(values), -1)[:, :columns]


def round_to_blocks(matrix: Floats, format: StoredFormat) -> Blocks:
    """Round each weight to the nearest code, at the scale that just covers its block."""
    rows, blocks = len(matrix), -(-matrix.shape[1] // BLOCK)
    codes = np.empty((rows, blocks, BLOCK), np.int8)
    scales = np.empty((rows, blocks), np.float16)
    for slab in slabs(matrix):
        values = split_blocks(matrix[slab])
        scales[slab] = covering_scales(values, format)
        codes[slab] = nearest_codes(values, scales[slab], format)
    return Blocks(codes, scales)


def slabs(matrix: Floats) -> Iterator[slice]:
    """Runs of rows, so that no step makes a temporary the size of an embedding table."""
    step = max(1, _WEIGHTS_PER_SLAB // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def split_blocks(matrix: Floats) -> Floats:
    """[rows, columns] -> [rows, blocks, BLOCK]"""
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % BLOCK)))
    return padded.reshape(len(matrix), -1, BLOCK)


def covering_scales(values: Floats, format: StoredFormat) -> Floats:
    """Scales that put each block's largest weight on the lowest code, which may be one to spare."""
    largest = np.take_along_axis(values, np.abs(values).argmax(-1)[..., None], -1)[..., 0]
    return largest / np.float32(FORMATS[format].codes[0])


def nearest_codes(values: Floats, scales: NDArray[np.float16], format: StoredFormat) -> Floats:
    """Codes for values [..., BLOCK] at the scales as they are stored, rounded to f16."""
    codes = values * reciprocal(scales.astype(np.float32))[..., None]
    allowed = FORMATS[format].codes
    return np.clip(np.rint(codes, out=codes), allowed[0], allowed[-1], out=codes)


def reciprocal(scales: Floats) -> Floats:
    """1 / scales, and 0 for the scale of a block of zeros."""
    inverse: Floats = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    return inverse
