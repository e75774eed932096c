"""Mixes channels into one. boards/runtime/speech/pcm.c does the same on a board."""

from collections.abc import Iterable, Iterator

import numpy as np

from .pcm import Samples

_MIXED_FRAMES = 1024


def mixed(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Yields mono samples for blocks of [frames, channels], whatever the sizes of those."""
    held: Samples | None = None
    for block in blocks:
        if block.shape[1] == 1:
            yield block[:, 0]
            continue
        frames = block if held is None else np.concatenate([held, block])
        whole = len(frames) - len(frames) % _MIXED_FRAMES
        held = frames[whole:]
        if whole:
            yield np.concatenate([*map(_mix, np.split(frames[:whole], whole // _MIXED_FRAMES))])
    if held is not None and len(held):
        yield _mix(held)


def _mix(frames: Samples) -> Samples:
    """Averages the channels. If they cancel, as when one is wired backwards, it takes just one."""
    mono: Samples = frames.mean(axis=1)
    energies = np.square(frames, dtype=np.float64).sum(axis=0)
    if np.square(mono, dtype=np.float64).sum() * len(energies) ** 2 < energies.sum() / 10:
        return frames[:, np.argmax(energies >= energies.mean() / 2)]
    return mono
