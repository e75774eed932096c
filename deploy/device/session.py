"""Token ids in, token ids out: requests to a model on a device, by whichever way it can run."""

import re
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from ...boards.protocol import Request
from ...export.errors import SkdeployError
from ..bundles.bundle import Bundle
from ..transport.base import Closing
from .deployment import Deployment
from .one_shot import OneShot
from .runtime import GREEDY, Audio, Effort, Reuse, Rules, Runtime, Step


class Session(Closing):
    """Runs one request at a time. On our runtime, its cache stays on the device between them."""

    def __init__(
        self,
        deployment: Deployment,
        *,
        threads: int | None = None,
        speculation: bool = True,
        measure_memory: bool = False,
    ) -> None:
        if threads is not None and threads < 0:
            raise SkdeployError(f"threads must be at least 1, not {threads}.")
        self._deployment = deployment
        count = threads or deployment.bundle.manifest.profile.threads or 0
        counts = (None if threads else deployment.tuned_threads) or (count, count)
        self._effort = Effort(*counts, speculation)
        self._one_shot = OneShot(deployment, threads, measure_memory)
        self._number = deployment.new_session_number()
        self._runtime: Runtime | None = None
        self._free: Callable[[], object] = lambda: None

    def run(
        self,
        request: Request,
        *,
        reuse: Reuse | None = None,
        audio: Audio | None = None,
        rules: Rules = GREEDY,
    ) -> Generator[Step, None, None]:
        """Yields each token as the device makes it. Closing the generator stops the device.

        Without `reuse`, the whole prompt is computed.
        """
        check_request(self._deployment.bundle, request)
        made = 0
        with closing(self._steps(request, reuse, audio, rules)) as steps:
            for step in steps:
                made += 1
                yield step
        if request.max_tokens and not made:
            advice = self._deployment.known_cause or "Run `skdeploy doctor`."
            raise SkdeployError(f"The runner ended without making a token. {advice}")

    def peak_memory(self) -> int | None:
        """The most bytes that the runner has had resident. It needs `measure_memory`."""
        if self._runtime is None:
            return self._one_shot.peak_memory
        status = self._deployment.transport.run(f"cat /proc/{self._runtime.pid}/status; true")
        found = re.search(r"VmHWM:\s*(\d+) kB", status)
        return int(found[1]) * 1024 if found else None

    def close(self) -> None:
        self._runtime = None
        self._free()

    def _steps(
        self, request: Request, reuse: Reuse | None, audio: Audio | None, rules: Rules
    ) -> Generator[Step, None, None]:
        if not self._deployment.is_resident:
            if rules != GREEDY:
                raise SkdeployError(
                    "Sampling, penalties, log-probabilities, schemas and tool choices need our own "
                    "runtime. Leave out --runner, and build and push again if the bundle is old."
                )
            return self._one_shot.run(request, audio.samples if audio else None)
        runtime = self._deployment.runtime()
        if runtime is not self._runtime:
            self.close()
            # A chat that is dropped unclosed must not hold its session for ever.
            self._free = weakref.finalize(self, runtime.close_session, self._number)
            self._runtime = runtime
            audio = audio and Audio(audio.samples)  # A new process has heard nothing.
        return runtime.run(self._number, request, reuse, audio, self._effort, rules)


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
    ids = [*request.prompt, *request.forced]
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocab_size:
            raise SkdeployError(
                f"The prompt holds token id {token}, but the model has only {vocab_size} "
                "embeddings. If you added tokens to the tokenizer, resize the model's embeddings "
                "and build again."
            )


def tokens_and_logits(steps: Iterable[Step]) -> tuple[list[int], NDArray[np.float32]]:
    """The ids of a request that asked for logits, and the rows that it got."""
    made = list(steps)
    return [x.token for x in made], np.stack([x.logits for x in made if x.logits is not None])


def run_request(
    deployment: Deployment, request: Request, *, threads: int | None = None
) -> Generator[int, None, None]:
    """Yields the ids of one request, in a session of its own."""
    with Session(deployment, threads=threads) as session, closing(session.run(request)) as steps:
        yield from (step.token for step in steps)


def score(
    deployment: Deployment,
    prompt: Sequence[int],
    forced: Sequence[int] = (),
    *,
    threads: int | None = None,
) -> NDArray[np.float32]:
    """Returns the logits after the prompt and after each forced id: [len(forced) + 1, vocab]."""
    steps = len(forced) + 1
    request = Request(prompt, steps, forced=forced, ignore_stops=True, logit_rows=steps)
    with Session(deployment, threads=threads) as session:
        return tokens_and_logits(session.run(request))[1]
