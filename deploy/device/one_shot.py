"""The plain way to run a request: a runner for each, through `generate` or `transcribe`.

It serves bundles without step entries, and runners other than ours. Nothing is kept between
requests, so each computes its whole prompt and hears its whole audio.
"""

import io
import secrets
from collections.abc import Generator, Iterator

import numpy as np

from ...boards import speech_protocol
from ...boards.protocol import GENERATE, NO_STATE, NON_FINITE, TOKEN_TRACE, Request
from ...export.errors import SkdeployError
from ..bundles.speech_details import Details
from .deployment import Deployment
from .failures import NOT_FINITE, RunnerError
from .invocation import Invocation
from .runtime import Samples, Step


class OneShot:
    def __init__(self, deployment: Deployment, threads: int | None, measure_memory: bool) -> None:
        self.peak_memory: int | None = None
        """The largest of any runner so far, with `measure_memory`."""
        self._deployment, self._threads, self._measure_memory = deployment, threads, measure_memory

    def run(self, request: Request, samples: Samples | None) -> Generator[Step, None, None]:
        if not request.max_tokens:
            return
        if not request.logit_rows:
            yield from (Step(token, 0, None) for token in self._tokens(request, samples, ""))
            return
        # A runner writes its results only as it ends.
        path = f"{self._deployment.scratch_dir}/logits.{secrets.token_hex(6)}.npy"
        try:
            tokens = list(self._tokens(request, samples, f"@{path}"))
            logits = np.load(io.BytesIO(self._deployment.read(path)))
        finally:
            self._deployment.discard([path])
        for index, token in enumerate(tokens):
            yield Step(token, 0, logits[index] if index < request.logit_rows else None)

    def _tokens(self, request: Request, samples: Samples | None, logits: str) -> Iterator[int]:
        if samples is None:
            function, data = GENERATE, request.encode()
            inputs, outputs = [NO_STATE, _from_stdin(data)], ["", logits]
        else:
            function = speech_protocol.TRANSCRIBE
            data = speech_protocol.encode_request(request, samples).tobytes()
            widths = Details.of(self._deployment.bundle).state_widths
            blanks = [speech_protocol.NO_STATE.format(width=width) for width in widths]
            inputs, outputs = [_from_stdin(data), *blanks], [logits, *[""] * len(widths)]
        with self._deployment.start(
            function, inputs, outputs, threads=self._threads, measure_memory=self._measure_memory
        ) as invocation:
            invocation.send(data)
            try:
                yield from self._read_tokens(invocation)
            except RunnerError as error:
                cause = self._deployment.known_cause
                raise RunnerError(f"{error}\n{cause}") if cause else error from None
            if invocation.peak_memory:
                self.peak_memory = max(self.peak_memory or 0, invocation.peak_memory)

    def _read_tokens(self, invocation: Invocation) -> Iterator[int]:
        for trace in invocation.traces():
            if trace.key != TOKEN_TRACE:
                continue
            token = int(trace.values[0])
            if token == NON_FINITE:
                raise SkdeployError(NOT_FINITE)
            if not 0 <= token < self._deployment.bundle.manifest.vocab_size:
                raise SkdeployError(
                    f"The device gave token id {token}, which the model does not have. "
                    "Run `skdeploy doctor` to check its driver and runner."
                )
            yield token


def _from_stdin(words: bytes) -> str:
    return f"{len(words) // 4}xi32=@/proc/self/fd/0"  # Android 9 has no /dev/stdin.
