"""Timing a bundle on a device, from this computer's clock."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...boards.protocol import Request
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from ..device.deployment import Deployment
from ..device.selftest import Example, function_examples
from ..device.session import Session
from ..device.tuning import store_tuned_threads
from ..transport import EmulatorTransport

Figures = Mapping[str, float | None]

DEPTHS = (16, 128, 512)
TOKENS = 32
REPEATS = 3

_SHORT_PROMPT = 8
_TUNED_DEPTH, _TUNED_TOKENS, _MOST_TUNED_THREADS, _TUNING_SLACK = 64, 16, 16, 1.03


@dataclass(frozen=True)
class Depth:
    """Medians for a prompt of `depth` tokens. A rate is None if it was too quick to time."""

    depth: int
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    decode_gb_per_s: float | None
    """What the steps of a second read: weights, and the caches that have no sliding window."""


@dataclass(frozen=True)
class Benchmark:
    model: str
    board: str
    weights: str
    device: str
    threads: int | None
    emulated: bool
    figures: Figures
    """Medians, by names that end in their unit."""
    depths: list[Depth]
    """For language bundles."""
    prefill_threads: int | None = None


@checked
def bench(
    deployment: Deployment,
    *,
    depths: Sequence[int] = (),
    tokens: int | None = None,
    repeats: int = REPEATS,
    threads: int | None = None,
    tune: bool = False,
    progress: Progress = silent,
) -> Benchmark:
    """Time any bundle. A language model gets a prompt of each depth, then `tokens` decode steps.

    `tune` first finds the best thread counts for decode and prefill, and keeps them on the device.
    It restarts the runtime, which ends any other request that the deployment is running.
    """
    manifest = deployment.bundle.manifest
    if manifest.kind != "language" and (depths or tokens is not None):
        raise SkdeployError(
            f"Depths and tokens are for language models, and this is a {manifest.kind} bundle. "
            "Leave out --depth and --tokens."
        )
    tokens = TOKENS if tokens is None else tokens
    if min(tokens, repeats, *depths) < 1:
        raise SkdeployError("Depths, tokens and repeats must be at least 1.")
    if tune:
        _tune(deployment, threads, repeats, progress)
    figures: Figures
    rows: list[Depth] = []
    if manifest.kind == "language":
        figures, rows = _language(_Timer(deployment, threads), depths, tokens, repeats, progress)
    elif manifest.kind == "speech":
        from ..checks import speech as trust

        figures = trust.bench(deployment, threads=threads, repeats=repeats, progress=progress)
    else:
        figures = _functions(deployment, threads, repeats)
    chosen = threads or manifest.profile.threads
    tuned = None if threads else deployment.tuned_threads
    decode_threads, prefill_threads = tuned or (chosen, chosen)
    return Benchmark(
        model=manifest.model,
        board=manifest.profile.name,
        weights=manifest.weights,
        device=deployment.transport.name,
        threads=decode_threads,
        emulated=isinstance(deployment.transport, EmulatorTransport),
        figures=figures,
        depths=rows,
        prefill_threads=prefill_threads,
    )


def _tune(deployment: Deployment, threads: int | None, repeats: int, progress: Progress) -> None:
    manifest = deployment.bundle.manifest
    if manifest.kind != "language" or manifest.profile.gpu or not deployment.is_resident:
        raise SkdeployError("--tune is for a language model on a CPU, with our own runtime.")
    if threads:
        raise SkdeployError(
            "--tune chooses the threads. Leave out --threads and the `threads` key."
        )
    depth = max(1, min(_TUNED_DEPTH, manifest.max_positions - _TUNED_TOKENS))
    tokens = min(_TUNED_TOKENS, manifest.max_positions - depth + 1)
    counts = range(1, min(len(deployment.facts.cores), _MOST_TUNED_THREADS) + 1)
    runs: dict[int, list[list[float]]] = {count: [] for count in counts}
    # The counts take turns, so that a board which heats up slows all of them alike.
    for done in range(repeats):
        progress("Tuning the threads", done, repeats)
        for count in counts:
            runs[count].append(_Timer(deployment, count).token_times(depth, tokens))
    progress("Tuning the threads", repeats, repeats)
    decode = {count: min(x[-1] - x[0] for x in times) for count, times in runs.items()}
    prefill = {count: min(x[0] for x in times) for count, times in runs.items()}
    store_tuned_threads(deployment, fewest_that_keep_up(decode), fewest_that_keep_up(prefill))


def fewest_that_keep_up(seconds: Mapping[int, float]) -> int:
    """Picks a thread count. Threads that gain almost nothing would only take power and cores."""
    return min(n for n, taken in seconds.items() if taken <= _TUNING_SLACK * min(seconds.values()))


def _functions(deployment: Deployment, threads: int | None, repeats: int) -> Figures:
    """A whole call on the self test's inputs, with the runner's start and the transfers."""

    def seconds(example: Example) -> float:
        start = time.perf_counter()
        deployment.call(example.function, example.inputs, threads=threads)
        return time.perf_counter() - start

    return {
        f"{example.function}_call_s": statistics.median(seconds(example) for _ in range(repeats))
        for example in function_examples(deployment.bundle)
    }


def _language(
    timer: "_Timer", depths: Sequence[int], tokens: int, repeats: int, progress: Progress
) -> tuple[Figures, list[Depth]]:
    manifest = timer.deployment.bundle.manifest
    room = manifest.max_positions - tokens
    depths = sorted(set(depths or [max(1, min(depth, room)) for depth in DEPTHS]))
    if depths[-1] > room:
        raise SkdeployError(
            f"A depth of {depths[-1]} and {tokens} more tokens pass the model's limit of "
            f"{manifest.max_positions}."
        )

    # This run comes first because it also brings the weights into the page cache.
    progress("Measuring memory", 0, 0)
    peak = timer.peak_memory(depths[-1], tokens + 1)
    progress("Timing the start", 0, 0)
    load = statistics.median(timer.load_seconds() for _ in range(repeats))
    short = min(_SHORT_PROMPT, room)
    first = statistics.median(timer.token_times(short, 1)[0] for _ in range(repeats))
    rows = []
    for depth in depths:
        runs = []
        for done in range(repeats):
            progress(f"Timing depth {depth}", done, repeats)
            runs.append(timer.token_times(depth, tokens + 1))
        progress(f"Timing depth {depth}", repeats, repeats)
        decode = _rate(tokens, [times[-1] - times[0] for times in runs])
        read = manifest.bytes_per_token + manifest.cache_bytes_per_position * (depth + tokens / 2)
        loading = 0 if timer.deployment.is_resident else load
        prefill = _rate(depth, [times[0] - loading for times in runs])
        rows.append(Depth(depth, prefill, decode, decode and decode * read / 1e9))
    return {"load_s": load, "first_token_s": first, "peak_memory_bytes": peak}, rows


def _rate(count: int, seconds: Sequence[float]) -> float | None:
    median = statistics.median(seconds)
    return count / median if median > 0 else None


@dataclass(frozen=True)
class _Timer:
    """Random prompts get replies that loop, which speculation would make look fast."""

    deployment: Deployment
    threads: int | None

    def load_seconds(self) -> float:
        """A runner tells nothing before its first token, so take that time less one step."""
        self.deployment.end_runtime()
        first, second = self.token_times(1, 2)
        return max(first - (second - first), 0.0)

    def token_times(self, depth: int, tokens: int) -> list[float]:
        """Returns the seconds from the request to each token."""
        request = self._request(depth, tokens)
        with Session(self.deployment, threads=self.threads, speculation=False) as session:
            start = time.perf_counter()
            return [time.perf_counter() - start for _ in session.run(request)]

    def peak_memory(self, depth: int, tokens: int) -> int | None:
        """Sampling a one-shot runner's takes a core's time, so no timed run does."""
        self.deployment.end_runtime()
        with Session(self.deployment, threads=self.threads, measure_memory=True) as session:
            list(session.run(self._request(depth, tokens)))
            return session.peak_memory()

    def _request(self, depth: int, tokens: int) -> Request:
        vocab_size = self.deployment.bundle.manifest.vocab_size
        prompt = np.random.RandomState(depth).randint(vocab_size, size=depth)
        return Request(prompt.tolist(), tokens, ignore_stops=True)
