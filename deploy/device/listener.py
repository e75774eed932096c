"""Samples in, token ids out: requests to a speech model on a device."""

from collections.abc import Generator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from ...boards.protocol import Request
from ...export.errors import SkdeployError
from ..bundles.speech_details import Details
from ..transport.base import Closing
from .deployment import Deployment
from .runtime import GREEDY, Audio, Rules, Samples, Step
from .session import Session, tokens_and_logits


class Listener(Closing):
    """Decodes one piece of audio after another.

    A streaming model can hear a piece while it grows. What has been encoded stays on the device,
    and only the new samples are sent.
    """

    def __init__(
        self, deployment: Deployment, *, threads: int | None = None, measure_memory: bool = False
    ) -> None:
        self.usage = Details.of(deployment.bundle).usage
        self.session = Session(deployment, threads=threads, measure_memory=measure_memory)
        self._heard, self._repeats = 0, False

    def decode(
        self, samples: Samples, request: Request, rules: Rules = GREEDY
    ) -> Generator[int, None, None]:
        """Yields the ids for a finished piece. It continues any that `decode_so_far` was given."""
        with closing(self._run(samples, request, rules)) as steps:
            yield from (step.token for step in steps)

    def decode_so_far(self, samples: Samples, request: Request) -> list[int]:
        """Returns the ids for the start of a piece. Each call gives the whole piece, but longer."""
        assert self.usage.reach, "only a streaming model can"
        frame = self.usage.reach.frame_samples
        # Holding a sample back leaves the last call something to encode.
        whole_frames = samples[: (len(samples) - 1) // frame * frame]
        ids = list(self.decode(whole_frames, request))
        self._heard = len(whole_frames)
        return ids

    def first_id(self, samples: Samples, prompt: list[int]) -> int:
        """Returns the id that follows `prompt`. The next call must be for the same samples."""
        [token] = self.decode(samples, Request(prompt, 1))
        self._heard, self._repeats = len(samples), True
        return token

    def score(self, samples: Samples, request: Request) -> tuple[list[int], NDArray[np.float32]]:
        """Returns a finished piece's ids, and the logits of as many as the request asks for."""
        return tokens_and_logits(self._run(samples, request))

    def close(self) -> None:
        self._heard = 0
        self.session.close()

    def _run(
        self, samples: Samples, request: Request, rules: Rules = GREEDY
    ) -> Generator[Step, None, None]:
        if not 0 < len(samples) <= self.usage.max_samples:
            raise SkdeployError(
                f"The model hears 1 to {self.usage.max_samples} samples, not {len(samples)}."
            )
        # A piece that was cut back ends before frames that the encoder took for certain.
        kept = self._heard if self._repeats or len(samples) > self._heard else 0
        self._heard, self._repeats = 0, False
        return self.session.run(request, audio=Audio(samples, kept), rules=rules)
