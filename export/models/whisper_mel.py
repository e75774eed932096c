"""Whisper's log-mel spectrogram, as two matrix products."""

import math

import numpy as np

from .. import ops
from ..shapes import Array
from ..speech_usage import SAMPLE_RATE
from ..tensor import Tensor, weight

HOP = 160
_WINDOW = 400
# The constant and the highest frequency are left out: no mel filter gives them any weight.
_BINS = np.arange(1, _WINDOW // 2)
_FLOOR = 1e-10
_DECADES = 8


class LogMel:
    def __init__(self, bands: int, frames: int) -> None:
        self.frames = frames
        self.fourier = weight("log_mel.fourier", _fourier_basis().astype(np.float32))
        # A bin's cosine and sine have the same weight, so one product sums their squares too.
        self.filters = weight("log_mel.filters", np.tile(_mel_filters(bands), 2).astype(np.float32))

    def __call__(self, samples: Tensor) -> Tensor:
        """f32[samples] to f32[frames, bands], as if zeros filled the rest of the frames."""
        # Only the windows that reach a sample are transformed.
        heard, frames = samples.shape[0] // HOP + 3, ops.arange(self.frames)
        spectrum = ops.linear(self._windows(samples, ops.arange(heard)), self.fourier)
        power = ops.take(ops.linear(spectrum * spectrum, self.filters), frames)
        power = ops.where(frames[:, None] < ops.size(heard), power, 0)
        level = ops.log(ops.maximum(power, _FLOOR)) * (1 / math.log(10))
        return (ops.maximum(level, ops.reduce_max(level) - _DECADES) + 4) / 4

    def _windows(self, samples: Tensor, frames: Tensor) -> Tensor:
        """Each centred on its frame, with the audio mirrored at both ends."""
        last = self.frames * HOP - 1
        index = abs(frames[:, None] * HOP + (ops.arange(_WINDOW) - _WINDOW // 2))
        index = ops.minimum(index, 2 * last - index)
        return ops.where(index < samples.shape[0], ops.take(samples, index), 0)


def _fourier_basis() -> Array:
    """[cosines and sines, window], each times a periodic Hann window."""
    phase = np.arange(_WINDOW) * (math.tau / _WINDOW)
    angles = np.outer(_BINS, phase)
    return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)]) * (1 - np.cos(phase)) / 2)


def _mel_filters(bands: int) -> Array:
    """[bands, bins]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    knee, step = 15, math.log(6.4) / 27
    mels = np.linspace(0, knee + math.log(SAMPLE_RATE / 2 / 1000) / step, bands + 2)
    hertz = 1000 * np.where(mels < knee, mels / knee, np.exp((mels - knee) * step))
    low, peak, high = hertz[:-2, None], hertz[1:-1, None], hertz[2:, None]
    bins = _BINS * (SAMPLE_RATE / _WINDOW)
    slopes = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak))
    return np.asarray(np.maximum(slopes, 0) * 2 / (high - low))
