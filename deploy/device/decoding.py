"""Token ids in, token ids out: one call of a language module on a device."""

import io
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...boards.protocol import GENERATE, NO_STATE, NON_FINITE, TOKEN_TRACE, Request
from ...export.errors import SkdeployError
from ..bundles.bundle import Bundle
from .deployment import Deployment
from .invocation import Invocation


@dataclass(frozen=True)
class Launch:
    """A runner's command line. It holds no token, so the runner can start before the request."""

    words: int
    """The size of the request tensor; a shorter request is padded."""
    state_in: str | None = None
    state_out: str | None = None
    logits_out: str | None = None
    threads: int | None = None

    def start(self, deployment: Deployment) -> Invocation:
        state = f"@{self.state_in}" if self.state_in else NO_STATE
        inputs = [state, f"{self.words}xi32=@/dev/stdin"]
        outputs = [f"@{path}" if path else "" for path in (self.state_out, self.logits_out)]
        return deployment.start(GENERATE, inputs, outputs, threads=self.threads)


def check_request(bundle: Bundle, request: Request) -> None:
    """Refuse what the module would read or write out of bounds."""
    limit, vocab_size = bundle.manifest.max_positions, bundle.manifest.vocab_size
    length = request.past + len(request.prompt)
    if not request.prompt:
        raise SkdeployError("The prompt is empty. Give at least one token.")
    if length > limit:
        raise SkdeployError(
            f"The prompt has {length} tokens, but the model's limit is {limit}. Shorten it."
        )
    # The last token made is never fed back, so it needs no position.
    if not 0 <= request.max_tokens <= limit - length + 1:
        raise SkdeployError(
            f"A prompt of {length} tokens cannot be followed by {request.max_tokens} more: "
            f"the model's limit is {limit}."
        )
    for token in (*request.prompt, *request.forced):
        if not 0 <= token < vocab_size:
            raise SkdeployError(
                f"The prompt holds token id {token}, but the model has only {vocab_size} "
                "embeddings. If you added tokens to the tokenizer, resize the model's embeddings "
                "and build again."
            )


def read_tokens(bundle: Bundle, invocation: Invocation) -> Generator[int, None, None]:
    """The ids that a runner makes, as it makes them."""
    for trace in invocation.traces():
        if trace.key != TOKEN_TRACE:
            continue
        token = int(trace.values[0])
        if token == NON_FINITE:
            raise SkdeployError(
                "The model gave logits that are NaN or infinite, so the run was stopped. "
                "Run `skdeploy verify` to compare this device with the reference."
            )
        if not 0 <= token < bundle.manifest.vocab_size:
            raise SkdeployError(
                f"The device gave token id {token}, which the model does not have. "
                "Run `skdeploy doctor` to check its driver and runner."
            )
        yield token


def run_request(
    deployment: Deployment,
    request: Request,
    *,
    state_in: str | None = None,
    state_out: str | None = None,
    logits_out: str | None = None,
    threads: int | None = None,
) -> Generator[int, None, None]:
    """Yield each id as the device makes it. Closing the generator ends the runner.

    The three paths name .npy files on the device.
    """
    check_request(deployment.bundle, request)
    launch = Launch(request.words, state_in, state_out, logits_out, threads)
    with launch.start(deployment) as invocation:
        invocation.send(request.encode())
        yield from read_tokens(deployment.bundle, invocation)


def score(
    deployment: Deployment,
    prompt: Sequence[int],
    forced: Sequence[int] = (),
    *,
    threads: int | None = None,
) -> NDArray[np.float32]:
    """The logits after the prompt and after each forced id: [len(forced) + 1, vocab]."""
    steps = len(forced) + 1
    request = Request(prompt, steps, forced=forced, ignore_stops=True, logit_rows=steps)
    path = f"{deployment.scratch_dir}/logits.npy"
    list(run_request(deployment, request, logits_out=path, threads=threads))
    logits: NDArray[np.float32] = np.load(io.BytesIO(deployment.read(path)))
    return logits
