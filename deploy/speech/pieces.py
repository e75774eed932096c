"""Cutting audio into pieces that the model can hear at once, and leaving out the silent ones.

Speech is told from a room's noise by how its level changes, so a quiet voice is kept and a
steady hum is not. Cuts depend only on the samples, never on how they arrived.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ...export.speech_usage import SAMPLE_RATE
from .pcm import Samples

STEP = SAMPLE_RATE // 10
"""Levels are measured, and cuts made, this many samples apart. Shorter audio holds no word."""

_WINDOW = np.hanning(STEP // 5)
_BAND_EDGES = np.array([150, 650, 1250, 2250, 4000]) * len(_WINDOW) // SAMPLE_RATE
_FLOOR = 10 ** (-75 / 10)
"""Powers are relative to full scale. Changes below this one do not count."""
_LOUD = 10 ** (-30 / 10)
"""Above this, speech could be buried in steady noise, so the model is asked."""
_CHANGE = 10 ** (9 / 10)
_CHANGE_STEPS = 5
_PAUSE_STEPS = 8
# The quietest step wins, and among equals the one whose neighbours are quiet too.
_CUT_WEIGHTS = np.array([1, 3, 30, 300, 30, 3, 1])


@dataclass(frozen=True)
class Piece:
    start: int
    """The index of its first sample in the whole audio."""
    samples: Samples


class Cutter:
    """Holds at most `max_samples`. A `live` one also ends a piece as soon as the speaker pauses."""

    def __init__(self, max_samples: int, *, live: bool) -> None:
        self._most_steps = max(max_samples // STEP, 1)
        self._live = live
        self._start = 0
        self._steps: list[Samples] = []
        self._powers = np.zeros((0, len(_BAND_EDGES) - 1))
        self._rest = np.zeros(0, np.float32)

    def pieces(self, blocks: Iterable[Samples]) -> Iterator[Piece]:
        for block in blocks:
            yield from self.add(block)
        yield from self.finish()

    def add(self, samples: Samples) -> Iterator[Piece]:
        """The pieces that these samples complete."""
        samples = np.concatenate([self._rest, samples]) if len(self._rest) else samples
        whole = len(samples) - len(samples) % STEP
        self._rest = samples[whole:].copy()
        for step in samples[:whole].reshape(-1, STEP):
            yield from self._make_room()
            self._steps.append(step.copy())
            self._powers = np.vstack([self._powers, _band_powers(step)])
            if self._live:
                yield from self._end_at_pause()

    def finish(self) -> Iterator[Piece]:
        if len(self._rest):
            yield from self._make_room()
        if piece := self.unfinished():
            yield Piece(piece.start, np.concatenate([piece.samples, self._rest]))

    def unfinished(self) -> Piece | None:
        """The next piece so far, once it has something to hear. Its start will not move."""
        return Piece(self._start, np.concatenate(self._steps)) if _audible(self._powers) else None

    def _make_room(self) -> Iterator[Piece]:
        if len(self._steps) < self._most_steps:
            return
        padded = np.pad(self._powers.sum(axis=1), len(_CUT_WEIGHTS) // 2, mode="edge")
        loudness = np.convolve(padded, _CUT_WEIGHTS, "valid")[len(self._steps) // 2 :]
        yield from self._cut(len(self._steps) - int(loudness[::-1].argmin()))

    def _end_at_pause(self) -> Iterator[Piece]:
        if _changes(self._powers[-_PAUSE_STEPS:]):
            return
        if _changes(self._powers):
            yield from self._cut(len(self._steps))
        elif not _audible(self._powers):
            yield from self._cut(max(len(self._steps) - _CHANGE_STEPS, 0))

    def _cut(self, count: int) -> Iterator[Piece]:
        start, steps, powers = self._start, self._steps[:count], self._powers[:count]
        self._start += count * STEP
        self._steps, self._powers = self._steps[count:], self._powers[count:]
        if _audible(powers):
            yield Piece(start, np.concatenate(steps))


def _band_powers(step: Samples) -> NDArray[np.float64]:
    frames = step.reshape(-1, len(_WINDOW))
    spectra = np.fft.rfft((frames - frames.mean(axis=1, keepdims=True)) * _WINDOW)
    power = (abs(spectra) ** 2).mean(axis=0) * (2 / len(_WINDOW) / (_WINDOW @ _WINDOW))
    return np.asarray(np.add.reduceat(power, _BAND_EDGES)[:-1] + _FLOOR)


def _changes(powers: NDArray[np.float64]) -> bool:
    """Whether some band rises or falls as syllables make it."""
    if len(powers) < 2:
        return False
    spans = sliding_window_view(powers, min(_CHANGE_STEPS, len(powers)), axis=0)
    return bool((spans.max(axis=-1) > _CHANGE * spans.min(axis=-1)).any())


def _audible(powers: NDArray[np.float64]) -> bool:
    return _changes(powers) or bool((powers.sum(axis=1) > _LOUD).any())
