"""Tells speech from a room's noise by how its level changes.

So a quiet voice is kept and a steady hum is not. boards/runtime/speech/levels.c does the same.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ...export.speech_usage import SAMPLE_RATE
from .pcm import Samples

Powers = NDArray[np.float64]
"""[steps, bands], relative to full scale."""

STEP = SAMPLE_RATE // 10
"""Levels are measured, and cuts made, this many samples apart. Shorter audio holds no word."""
BANDS = 4
CHANGE_STEPS = 5

_WINDOW = np.hanning(STEP // 5)
_BAND_EDGES = np.array([150, 650, 1250, 2250, 4000]) * len(_WINDOW) // SAMPLE_RATE
_FLOOR = 10 ** (-75 / 10)
"""Changes below this power do not count."""
_LOUD = 10 ** (-30 / 10)
"""Above this, speech could be buried in steady noise, so the model is asked."""
_CHANGE = 10 ** (9 / 10)
_BREATH_STEPS = 10
_PITCH_SAMPLES = 2 * len(_WINDOW)
_PERIODS = slice(40, 267)
"""Those of a voice, in samples: from 400 Hz down to 60."""
_VOICED = 0.4
"""A vowel correlates with itself, a period later, by more than this."""


def band_powers(step: Samples) -> Powers:
    spectra = np.fft.rfft(_centred(step.reshape(-1, len(_WINDOW))) * _WINDOW)
    power = (abs(spectra) ** 2).mean(axis=0) * (2 / len(_WINDOW) / (_WINDOW @ _WINDOW))
    return np.asarray(np.add.reduceat(power, _BAND_EDGES)[:-1] + _FLOOR)


def has_changes(powers: Powers) -> bool:
    """Whether some band rises or falls as syllables make it."""
    if len(powers) < 2:
        return False
    spans = sliding_window_view(powers, min(CHANGE_STEPS, len(powers)), axis=0)
    return bool((spans.max(axis=-1) > _CHANGE * spans.min(axis=-1)).any())


def has_speech(powers: Powers, steps: Sequence[Samples]) -> bool:
    return is_audible(powers) and not is_breath(powers, steps)


def is_audible(powers: Powers) -> bool:
    return has_changes(powers) or bool((powers.sum(axis=1) > _LOUD).any())


def is_breath(powers: Powers, steps: Sequence[Samples]) -> bool:
    """Whether all there is to hear is one short, soft sound that has no pitch.

    Whisper would make a word of it. It must rise out of quiet, since noise could hide a pitch.
    """
    totals = powers.sum(axis=1)
    if not _CHANGE * totals.min() < totals.max() <= _LOUD:
        return False
    sounding = np.flatnonzero((powers > _CHANGE * powers.min(axis=0)).any(axis=1))
    first, end = int(sounding[0]), int(sounding[-1]) + 1
    if first == 0 or end - first > _BREATH_STEPS:
        return False
    return not _has_pitch(np.concatenate(steps[first:end]))


def _has_pitch(samples: Samples) -> bool:
    frames = _centred(sliding_window_view(samples, _PITCH_SAMPLES)[:: len(_WINDOW)])
    correlations = np.fft.irfft(abs(np.fft.rfft(frames, 2 * _PITCH_SAMPLES)) ** 2)
    return bool((correlations[:, _PERIODS] > _VOICED * correlations[:, :1]).any())


def _centred(frames: Samples) -> NDArray[np.float64]:
    return np.asarray(frames - frames.mean(axis=1, keepdims=True, dtype=np.float64))
