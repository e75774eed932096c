"""Splitting Whisper's tokens at its timestamps, into the segments that transformers gives.

boards/runtime/speech/spans.c does the same on a board.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ...export.speech_usage import SAMPLE_RATE

_TICK = SAMPLE_RATE // 50
"""The samples from one timestamp to the next."""


class Span(NamedTuple):
    ids: Sequence[int]
    start: int
    end: int | None
    """In samples from the start of the piece, as `start` is. None if the model gave no end."""


def split_spans(ids: Sequence[int], stamps: range) -> tuple[list[Span], int | None]:
    """Returns the finished spans of `ids`, which lack their stop token, and where to hear again.

    Two timestamps in a row end one span and begin the next. If the model leaves that one open, its
    words are dropped, and the piece must be heard again from the last span's end.
    """

    def time(token: int) -> int:
        return (token - stamps.start) * _TICK

    cuts = [at for at in range(1, len(ids)) if ids[at - 1] in stamps and ids[at] in stamps]
    if not cuts:
        last = next((token for token in reversed(ids) if token in stamps), stamps.start)
        return [Span(ids, 0, time(last) or None)], None
    is_closed = ids[-1] in stamps and cuts[-1] < len(ids) - 1
    ends = [*cuts, len(ids)] if is_closed else cuts
    spans = [Span(ids[a:b], time(ids[a]), time(ids[b - 1])) for a, b in pairwise([0, *ends])]
    if is_closed:
        return spans, None
    spans[-1] = spans[-1]._replace(ids=[*spans[-1].ids, ids[cuts[-1]]])
    return spans, spans[-1].end
