"""Samples in, token ids out: calls of a speech module on a device."""

import io
import secrets
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from shlex import quote

import numpy as np
from numpy.typing import NDArray

from ...boards.protocol import Request
from ...boards.speech_protocol import NO_STATE, TRANSCRIBE, Resume, encode_request
from ...export.errors import SkdeployError
from ...export.speech_usage import SAMPLE_RATE
from ..bundles.speech_details import Details
from ..transport.base import Closing
from .decoding import check_request, read_tokens
from .deployment import Deployment
from .invocation import Invocation

Samples = NDArray[np.float32]

_STANDBY_WORDS = 3 * SAMPLE_RATE // 2


@dataclass(frozen=True)
class _Launch:
    """What a runner's command line fixes before its request is known."""

    words: int
    reads_state: bool
    writes_state: bool
    writes_logits: bool = False


class Listener(Closing):
    """Decodes one piece of audio after another.

    A streaming model can hear a piece while it grows. What has been encoded then stays in the
    device's scratch folder, and the next runner can wait with it loaded.
    """

    def __init__(
        self, deployment: Deployment, *, threads: int | None = None, measure_memory: bool = False
    ) -> None:
        details = Details.of(deployment.bundle)
        self.usage = details.usage
        self.peak_memory: int | None = None
        """The largest of any runner so far, with `measure_memory`."""
        self._deployment, self._threads, self._measure_memory = deployment, threads, measure_memory
        self._widths = details.state_widths
        self._stem = f"{deployment.scratch_dir}/speech.{secrets.token_hex(6)}"
        self.state_paths = [f"{self._stem}.{index}.npy" for index in range(len(self._widths))]
        self._frames = 0
        self._standby: tuple[_Launch, Invocation] | None = None

    def decode(self, samples: Samples, request: Request) -> Generator[int, None, None]:
        """Yield the ids for a finished piece. It continues any that `decode_so_far` was given."""
        return self._run(samples, request)

    def decode_so_far(self, samples: Samples, request: Request) -> list[int]:
        """The ids for the start of a piece. Each call gives the whole piece, but longer."""
        assert self.usage.reach, "only a streaming model can"
        # Holding a sample back leaves the last call something to encode.
        frames = (len(samples) - 1) // self.usage.reach.frame_samples
        whole_frames = samples[: frames * self.usage.reach.frame_samples]
        ids = list(self._run(whole_frames, replace(request, save_state=True)))
        self._frames = frames
        return ids

    def score(self, samples: Samples, request: Request) -> tuple[list[int], NDArray[np.float32]]:
        """The ids for a finished piece, and the logits of as many as the request asks for."""
        ids = list(self.decode(samples, request))
        logits = np.load(io.BytesIO(self._deployment.read(f"{self._stem}.logits.npy")))
        return ids, logits[: len(ids)]

    def stand_by(self) -> None:
        """Start the runner for the next `decode_so_far`. Does not wait for it."""
        if self._standby is None:
            launch = _Launch(_STANDBY_WORDS, self._resume().kept > 0, writes_state=True)
            self._standby = launch, self._start(launch)

    def close(self) -> None:
        self._dismiss_standby()
        self._frames = 0
        with suppress(SkdeployError):  # The scratch folder goes with the connection anyway.
            self._deployment.transport.run(f"rm -f {quote(self._stem)}.*")

    def _resume(self) -> Resume:
        return Resume.after(self._frames, self.usage.reach) if self.usage.reach else Resume()

    def _run(self, samples: Samples, request: Request) -> Generator[int, None, None]:
        check_request(self._deployment.bundle, request)
        if not 0 < len(samples) <= self.usage.max_samples:
            raise SkdeployError(
                f"The model hears 1 to {self.usage.max_samples} samples, not {len(samples)}."
            )
        frame = self.usage.reach.frame_samples if self.usage.reach else 0
        # A piece that was cut back ends before frames that the state took for certain.
        resume = self._resume() if len(samples) > self._frames * frame else Resume()
        self._frames = 0
        words = encode_request(request, samples[(resume.kept - resume.skip) * frame :], resume)
        launch, invocation = self._runner(
            _Launch(len(words), resume.kept > 0, request.save_state, request.logit_rows > 0)
        )
        with invocation:
            invocation.send(words.tobytes().ljust(4 * launch.words, b"\0"))
            yield from read_tokens(self._deployment.bundle, invocation)
            if invocation.peak_memory:
                self.peak_memory = max(self.peak_memory or 0, invocation.peak_memory)

    def _runner(self, wanted: _Launch) -> tuple[_Launch, Invocation]:
        if self._standby:
            launch, invocation = self._standby
            fits = wanted.words <= launch.words and not wanted.writes_logits
            if fits and wanted.reads_state == launch.reads_state:
                self._standby = None
                return launch, invocation
        self._dismiss_standby()
        return wanted, self._start(wanted)

    def _start(self, launch: _Launch) -> Invocation:
        files = [f"@{path}" for path in self.state_paths]
        blanks = [NO_STATE.format(width=width) for width in self._widths]
        return self._deployment.start(
            TRANSCRIBE,
            [f"{launch.words}xi32=@/dev/stdin", *(files if launch.reads_state else blanks)],
            [
                f"@{self._stem}.logits.npy" if launch.writes_logits else "",
                *(file if launch.writes_state else "" for file in files),
            ],
            threads=self._threads,
            measure_memory=self._measure_memory,
        )

    def _dismiss_standby(self) -> None:
        standby, self._standby = self._standby, None
        if standby:
            standby[1].close()
