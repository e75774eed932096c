"""What a speech module's `transcribe` entry takes and gives.

    transcribe(request: tensor<?xi32>, *state) -> (logits: tensor<?xVxf32>, *state)

The request holds `HEADER`, a request for `generate`, the samples, then any padding. Tokens are
traced as `generate` traces them. Only a streaming model has a state: each decoder layer's cross
keys and values, then each encoder layer's latest keys and values. All are [frames, width].
It is returned only with the request's `save_state`.

`kept` counts the state's frames that later audio cannot change; the rest are encoded again. The
samples begin that many frames in, less those that the convolutions read again.
"""

import numpy as np
from numpy.typing import NDArray

from .protocol import Request

TRANSCRIBE = "transcribe"
FULL_SCALE = 1 << 23
"""Samples travel as integers, so that one tensor on stdin can hold the whole request."""
LOUDEST = 128
"""Samples beyond this many times full scale are clipped."""

NO_STATE = "1x{width}xf32=0"
"""The runner's `--input` for each part of the state when nothing is kept."""

HEADER = ("decoding_words", "samples", "kept", "save_state")


def encode_request(decoding: Request, samples: NDArray[np.float32]) -> NDArray[np.int32]:
    """Makes the request for a whole piece of audio, with no state."""
    fields = {"decoding_words": decoding.words, "samples": len(samples), "kept": 0, "save_state": 0}
    limit = LOUDEST * FULL_SCALE
    integers = np.rint(np.clip(samples * np.float32(FULL_SCALE), -limit, limit)).astype("<i4")
    header = np.array([fields[name] for name in HEADER], "<i4")
    return np.concatenate([header, np.frombuffer(decoding.encode(), "<i4"), integers])
