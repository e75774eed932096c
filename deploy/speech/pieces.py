"""Cutting audio into pieces that the model can hear at once, and leaving out the silent ones.

Cuts depend only on the samples, never on how they arrived. boards/runtime/speech/cutter.c makes
the same ones on a board.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from .levels import BANDS, CHANGE_STEPS, STEP, band_powers, has_changes, has_speech, is_audible
from .pcm import Samples

_PAUSE_STEPS = 8
_LONG_PAUSE_STEPS = 12
# The quietest step wins, and among equals the one whose neighbours are quiet too.
_CUT_WEIGHTS = np.array([1, 3, 30, 300, 30, 3, 1])


@dataclass(frozen=True)
class Piece:
    start: int
    """The index of its first sample in the whole audio."""
    samples: Samples
    is_last: bool = False
    """The audio ends with it."""

    def rest(self, offset: int) -> "Piece | None":
        """Returns what follows its first `offset` samples, if that has something to hear."""
        samples = self.samples[offset:]
        steps = list(samples[: len(samples) - len(samples) % STEP].reshape(-1, STEP))
        if steps and has_speech(np.array([*map(band_powers, steps)]), steps):
            return Piece(self.start + offset, samples, self.is_last)
        return None


class Cutter:
    """Holds at most `max_samples`. A `live` one also ends a piece as soon as the speaker pauses.

    With `at_long_pauses`, a recording is cut at those too. A piece has one language, and another
    speaker may take over there. With `trims`, the rest of such a pause is left out, since
    Whisper's first timestamp cannot be later than a second.
    """

    def __init__(
        self, max_samples: int, *, live: bool, at_long_pauses: bool = False, trims: bool = False
    ) -> None:
        self._most_steps = max(max_samples // STEP, 1)
        self._live, self._trims = live, trims
        self._pause_steps = _PAUSE_STEPS if live else _LONG_PAUSE_STEPS if at_long_pauses else None
        self._start = 0
        self._steps: list[Samples] = []
        self._powers = np.zeros((0, BANDS))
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
            self._powers = np.vstack([self._powers, band_powers(step)])
            if self._pause_steps:
                yield from self._end_at_pause(self._pause_steps)

    def finish(self) -> Iterator[Piece]:
        if len(self._rest):
            yield from self._make_room()
        if piece := self.unfinished():
            yield Piece(piece.start, np.concatenate([piece.samples, self._rest]), is_last=True)

    def unfinished(self) -> Piece | None:
        """The next piece so far, once it has something to hear."""
        return self._piece(len(self._steps))

    def _piece(self, count: int) -> Piece | None:
        steps, powers = self._steps[:count], self._powers[:count]
        if not has_speech(powers, steps):
            return None
        return Piece(self._start, np.concatenate(steps))

    def _make_room(self) -> Iterator[Piece]:
        if len(self._steps) < self._most_steps:
            return
        padded = np.pad(self._powers.sum(axis=1), len(_CUT_WEIGHTS) // 2, mode="edge")
        loudness = np.convolve(padded, _CUT_WEIGHTS, "valid")[len(self._steps) // 2 :]
        yield from self._cut(len(self._steps) - int(loudness[::-1].argmin()))

    def _end_at_pause(self, pause_steps: int) -> Iterator[Piece]:
        if has_changes(self._powers[-pause_steps:]):
            return
        if has_changes(self._powers):
            yield from self._cut(len(self._steps))
        elif (self._live or (self._trims and self._start)) and not is_audible(self._powers):
            yield from self._cut(max(len(self._steps) - CHANGE_STEPS, 0))

    def _cut(self, count: int) -> Iterator[Piece]:
        piece = self._piece(count)
        self._start += count * STEP
        self._steps, self._powers = self._steps[count:], self._powers[count:]
        if piece:
            yield piece
