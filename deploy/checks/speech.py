"""`verify` and `bench` of a speech bundle."""

import statistics
import time
from collections.abc import Iterator, Sequence

import numpy as np

from ...boards.protocol import Request
from ...export.checkpoint import Checkpoint
from ...export.errors import SkdeployError
from ...export.evaluation import evaluate
from ...export.progress import Progress
from ...export.shapes import Array
from ...export.speech import allowed_tokens, forward_graph, load_speech_model
from ...export.speech_usage import SAMPLE_RATE
from ..bundles.known import vowels
from ..device.deployment import Deployment
from ..device.listener import Listener
from ..device.selftest import check_choices
from ..speech.audio import Source
from ..speech.pcm import Samples
from ..speech.pieces import Cutter
from ..speech.transcription import PARTIAL_SAMPLES, prompt_for

_VERIFIED_SECONDS = (1.3, 4.0)
_BENCH_SECONDS = 10
_SPOKEN_TOKENS_PER_SECOND = 4


def compare(
    deployment: Deployment,
    checkpoint: Checkpoint,
    inputs: Sequence[str],
    *,
    steps: int,
    threads: int | None,
    progress: Progress,
) -> Iterator[tuple[str, Array, Array]]:
    """For each audio file's first piece: its name, the reference's logits and the device's."""
    model = load_speech_model(checkpoint)
    longest, given = model.usage.max_samples, len(model.usage.prompt)
    sounds = {path: _first_piece(path, longest) for path in inputs} or {
        f"{seconds} s of vowels": vowels(min(round(seconds * SAMPLE_RATE), longest))
        for seconds in _VERIFIED_SECONDS
    }
    prompt = prompt_for(model.usage, None)
    count = min(given + steps, model.max_positions) - len(prompt)
    title = "Comparing with the reference"
    with Listener(deployment, threads=threads) as listener:
        for done, (label, samples) in enumerate(sounds.items()):
            progress(title, done, len(sounds))
            tokens, logits = listener.score(samples, Request(prompt, count, logit_rows=count))
            allowed = allowed_tokens(model, len(prompt) - 1, len(tokens))
            check_choices(deployment, tokens, np.where(allowed, logits, -np.inf))
            graph = forward_graph(model, [*prompt, *tokens[:-1]], len(prompt) - 1)
            reference = np.where(allowed, evaluate(graph, samples)[0], -np.inf)
            # A step with one token to choose from would agree whatever the device computed.
            free = allowed.sum(axis=1) > 1
            yield label, reference[free], logits[free]
    progress(title, len(sounds), len(sounds))


def _first_piece(path: str, max_samples: int) -> Samples:
    with Source(path) as source:
        for piece in Cutter(max_samples, live=False).pieces(source):
            return piece.samples
    raise SkdeployError(f"{path} is silent, so there is nothing to compare.")


def bench(
    deployment: Deployment, *, threads: int | None, repeats: int, progress: Progress
) -> dict[str, float | int | None]:
    """Medians for ten seconds of sound, decoded to as many tokens as speech would give."""
    deployment.end_runtime()  # Its peak so far would count.
    with Listener(deployment, threads=threads, measure_memory=True) as listener:
        usage = listener.usage
        samples = vowels(min(_BENCH_SECONDS * SAMPLE_RATE, usage.max_samples))
        seconds = len(samples) / SAMPLE_RATE
        prompt = prompt_for(usage, min(usage.languages, default=None))
        room = deployment.bundle.manifest.max_positions - len(prompt)
        tokens = min(2 + round(seconds * _SPOKEN_TOKENS_PER_SECOND), room)
        request = Request(prompt, tokens, ignore_stops=True)
        # This run comes first because it also brings the weights into the page cache.
        progress("Measuring memory", 0, 0)
        list(listener.decode(samples, request))
        peak = listener.session.peak_memory()
    runs, partials = [], []
    with Listener(deployment, threads=threads) as listener:
        for done in range(repeats):
            progress("Timing", done, repeats)
            start = time.perf_counter()
            runs.append([time.perf_counter() - start for _ in listener.decode(samples, request)])
            if usage.reach:
                partials.append(_first_partial_seconds(deployment, samples, prompt, threads))
    progress("Timing", repeats, repeats)
    decoding = statistics.median(times[-1] - times[0] for times in runs)
    return {
        "audio_s": seconds,
        "first_token_s": statistics.median(times[0] for times in runs),
        "decode_tokens_per_s": (tokens - 1) / decoding if decoding else None,
        "real_time_factor": statistics.median(times[-1] for times in runs) / seconds,
        **({"first_partial_s": statistics.median(partials)} if partials else {}),
        "peak_memory_bytes": peak,
    }


def _first_partial_seconds(
    deployment: Deployment, samples: Samples, prompt: list[int], threads: int | None
) -> float:
    """From having the first audio to two tokens of it."""
    with Listener(deployment, threads=threads) as listener:
        start = time.perf_counter()
        listener.decode_so_far(samples[:PARTIAL_SAMPLES], Request(prompt, 2, ignore_stops=True))
        return time.perf_counter() - start
