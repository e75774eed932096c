"""What a build and a device's known-answer test share: the file, the measure and the sound."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...export.speech_usage import SAMPLE_RATE

ANSWERS = "answers.npz"

# Not export.shapes.Array: every run imports this module, and that one loads ml_dtypes.
Array = NDArray[Any]

_SYLLABLE = SAMPLE_RATE // 4


def relative_error(expected: Array, actual: Array) -> float:
    """The difference's length over the expected values' length; infinite for a NaN in `actual`.

    Values that are not finite in `expected` are left out.
    """
    if expected.shape != actual.shape:
        return np.inf
    known = np.isfinite(expected)
    wanted, got = expected[known].astype(np.float64), actual[known].astype(np.float64)
    if not np.isfinite(got).all():
        return np.inf
    # The floor keeps rounding noise around zero from counting as a large error.
    length = max(float(np.linalg.norm(wanted)), 1e-3 * max(wanted.size, 1) ** 0.5)
    return float(np.linalg.norm(got - wanted)) / length


def centred(logits: Array) -> Array:
    """A shift of a whole row changes no token, and a large one would hide errors that do."""
    shifted: Array = logits - logits.mean(-1, keepdims=True)
    return shifted


def vowels(count: int) -> NDArray[np.float32]:
    """A seeded sound with a voice's pitch, formants and rhythm, but no words."""
    random = np.random.RandomState(count)
    syllables = count // _SYLLABLE + 1
    pitch, *formants = (
        np.repeat(random.uniform(low, high, syllables), _SYLLABLE)[:count]
        for low, high in ((100, 180), (300, 800), (900, 2300))
    )
    phase = np.cumsum(pitch) * (2 * np.pi / SAMPLE_RATE)
    voice = np.zeros(count)
    for harmonic in range(1, 24):
        gain = sum(1 / (1 + ((harmonic * pitch - formant) / 90) ** 2) for formant in formants)
        voice += gain * np.sin(harmonic * phase)
    envelope = np.sin(np.arange(count) * (np.pi / _SYLLABLE)) ** 2
    return np.asarray(0.1 * voice * envelope + random.normal(0, 0.002, count), np.float32)
