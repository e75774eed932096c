"""The settings by which a board drives a speech model. boards/runtime/speech/usage.c reads them."""

from typing import Any

import numpy as np

from ...export.speech_languages import _CODES
from ...export.speech_usage import Usage

_FILTER_REACH = 96
"""In samples of the lower rate. Further out, the filter is below a millionth."""
_FILTER_STEPS = 32
_FILTER_ONE = 1 << 22


def speech_settings(usage: Usage, vocab_size: int) -> dict[str, Any]:
    timestamps, codes = usage.timestamp_ids(vocab_size), usage.languages or ["en"]
    return {
        "prompt": list(usage.prompt),
        "languages": dict(sorted(usage.languages.items())),
        "language_names": {name: code for name, code in _CODES.items() if code in codes},
        "first_timestamp": timestamps.start,
        "timestamp_end": timestamps.stop,
        "tokens_per_second": usage.tokens_per_second,
        "steering": usage.steering and usage.steering.model_dump(),
        "filter": {"steps": _FILTER_STEPS, "one": _FILTER_ONE, "values": _resampling_filter()},
    }


def _resampling_filter() -> list[int]:
    """Returns the right half of the impulse response of soxr, with which the host resamples."""
    import soxr  # Building a language model need not load the audio libraries.

    impulse = np.zeros(4 * _FILTER_REACH)
    impulse[len(impulse) // 2] = _FILTER_ONE
    response = soxr.resample(impulse, 1, _FILTER_STEPS)
    return [round(x) for x in response[len(response) // 2 :][: _FILTER_REACH * _FILTER_STEPS]]
