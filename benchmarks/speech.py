"""Speech to text: speed and accuracy beside transformers and whisper.cpp, and memory.

    python -m benchmarks.speech whisper|moonshine|memory [--threads N ...]

Needs torch, transformers and espeak-ng, and for `whisper` the peer of benchmarks/whisper_cpp.py.
Each time runs from samples in memory to text, with the model loaded (skdeploy's includes starting
its runner), and the contenders take turns on each sound. Exits with 1 if a target is missed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs
import soundfile
import torch
import transformers

from benchmarks.whisper_cpp import WhisperCpp, write_ggml
from skdeploy.boards.protocol import Request
from skdeploy.deploy import Bundle, build, connect, transcribe
from skdeploy.deploy.device.listener import Listener
from skdeploy.deploy.speech.pcm import Samples
from skdeploy.deploy.speech.transcription import PARTIAL_SAMPLES
from skdeploy.export.checkpoint import Checkpoint
from tests.support import speech_checkpoints as speech
from tests.support.speech_sentences import SENTENCES, word_error_rate

WORK = platformdirs.user_cache_path("skdeploy") / "benchmarks"
SPEED_TARGET, ERROR_TARGET, MEMORY_TARGET = 2, 0.01, 1.1
ROUNDS = 5
TOKENS_PER_SECOND = 4
"""What English gives. Random weights never stop, so Moonshine is made to decode this many."""

Contender = Callable[[Samples], object]
Seconds = dict[str, list[float]]


def race(
    contenders: Mapping[str, Contender],
    sounds: Sequence[Samples],
    prepare: Callable[[], None] = lambda: None,
) -> tuple[Seconds, dict[str, list[object]]]:
    """Each contender's seconds and result for each sound but the first, which warms them up."""
    seconds: Seconds = {name: [] for name in contenders}
    results: dict[str, list[object]] = {name: [] for name in contenders}
    for index, sound in enumerate(sounds):
        prepare()
        for name, contender in contenders.items():
            time.sleep(0.1)  # The last one's threads may still be spinning.
            start = time.perf_counter()
            result = contender(sound)
            if index:
                seconds[name].append(time.perf_counter() - start)
                results[name].append(result)
    return seconds, results


def speedup(seconds: Seconds, peer: str) -> float:
    return float(np.median(np.divide(seconds[peer], seconds["skdeploy"])))


def cells(seconds: Seconds) -> list[str]:
    """Each contender's median, then skdeploy's speed over each peer's."""
    medians = [f"{statistics.median(times) * 1000:.0f} ms" for times in seconds.values()]
    return [*medians, *(f"{speedup(seconds, peer):.2f}×" for peer in [*seconds][1:])]


def print_row(*values: object) -> None:
    print(f"| {' | '.join(map(str, values))} |", flush=True)


def print_header(title: str, *names: str) -> None:
    print(f"{title}\n")
    print_row(*names)
    print("|---" * len(names) + "|")


def whisper_bundle() -> Bundle:
    return build(speech.WHISPER_TINY, output=WORK / "whisper-tiny-host-q8")


def moonshine_checkpoint() -> Path:
    folder = WORK / "moonshine-tiny-sized"
    if not (folder / "config.json").exists():
        speech.write(folder, "moonshine_streaming", **speech.MOONSHINE_TINY)
    return folder


def moonshine_bundle() -> Bundle:
    return build(moonshine_checkpoint(), output=WORK / "moonshine-tiny-sized-host-q8")


def whisper(thread_counts: Sequence[int]) -> Iterator[bool]:
    sounds, bundle = [speech.speak(sentence) for sentence in SENTENCES], whisper_bundle()
    processor = transformers.AutoProcessor.from_pretrained(speech.WHISPER_TINY)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(speech.WHISPER_TINY)
    write_ggml(Checkpoint.open(speech.WHISPER_TINY).folder, WORK / "whisper-tiny.ggml")

    @torch.inference_mode()
    def theirs(samples: Samples) -> object:
        # Naming the language spares transformers a second pass of the encoder.
        inputs = processor(samples, sampling_rate=speech.RATE, return_tensors="pt")
        ids = model.generate(**inputs, language="en")
        return processor.decode(ids[0], skip_special_tokens=True)

    def ours(samples: Samples, threads: int) -> str:
        return transcribe(deployment, samples, language="en", threads=threads).text

    length = statistics.mean(map(len, sounds)) / speech.RATE
    with connect(bundle) as deployment, WhisperCpp(WORK / "whisper-tiny.ggml") as whisper_cpp:
        print_header(
            f"whisper-tiny, medians over sentences of about {length:.1f} s",
            *("Threads", "skdeploy q8", "transformers f32", "whisper.cpp Q8_0"),
            *("Against transformers", "Against whisper.cpp"),
        )
        for threads in thread_counts:
            torch.set_num_threads(threads)
            contenders = {
                "skdeploy": partial(ours, threads=threads),
                "transformers": theirs,
                "whisper.cpp": partial(whisper_cpp, threads=threads),
            }
            # The fastest setting reads every sentence, for the error rate.
            count = None if threads == thread_counts[-1] else ROUNDS
            seconds, texts = race(contenders, [sounds[0], *sounds[:count]])
            print_row(threads, *cells(seconds))
            yield speedup(seconds, "transformers") >= SPEED_TARGET
    rates = {name: word_error_rate(SENTENCES, heard) for name, heard in texts.items()}
    print_row("Word error rate", *(f"{rate:.1%}" for rate in rates.values()), "", "")
    print(f"\nwhisper.cpp: {whisper_cpp.features}")
    yield rates["skdeploy"] <= rates["transformers"] + ERROR_TARGET


def reading() -> Samples:
    return np.concatenate([speech.speak(sentence) for sentence in SENTENCES])


def moonshine(thread_counts: Sequence[int]) -> Iterator[bool]:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(moonshine_checkpoint())
    sound = reading()[: 10 * speech.RATE]

    def request(samples: Samples) -> Request:
        tokens = 1 + round(len(samples) / speech.RATE * TOKENS_PER_SECOND)
        return Request([model.config.bos_token_id], tokens, ignore_stops=True)

    @torch.inference_mode()
    def theirs(samples: Samples) -> object:
        inputs, count = torch.tensor(samples)[None], request(samples).max_tokens
        mask = torch.ones_like(inputs, dtype=torch.long)
        return model.generate(
            inputs, attention_mask=mask, min_new_tokens=count, max_new_tokens=count
        )

    def forget() -> None:
        """As live audio finds it: with nothing encoded."""
        listener.close()

    whole = {"skdeploy": lambda x: list(listener.decode(x, request(x))), "transformers": theirs}
    so_far = whole | {"skdeploy": lambda x: listener.decode_so_far(x, request(x))}
    growing = [sound[: (14 + n) * PARTIAL_SAMPLES] for n in range(ROUNDS + 1)]
    with connect(moonshine_bundle()) as deployment:
        print_header(
            f"Moonshine v2 tiny's size with random weights, medians of {ROUNDS}",
            *("Task", "Threads", "skdeploy q8", "transformers f32", "Against transformers"),
        )
        for threads in thread_counts:
            torch.set_num_threads(threads)
            with Listener(deployment, threads=threads) as listener:
                seconds, _ = race(whole, [sound] * (ROUNDS + 1))
                print_row("10 s of audio", threads, *cells(seconds))
                factors = [f"{statistics.median(times) / 10:.4f}" for times in seconds.values()]
                print_row("Its real-time factor", threads, *factors, "")
                seconds, _ = race(so_far, [sound[:PARTIAL_SAMPLES]] * (ROUNDS + 1), forget)
                print_row("First partial, from having 0.3 s", threads, *cells(seconds))
                seconds, _ = race(so_far, growing)
                print_row("Next partial, 5 s in", threads, *cells(seconds))
    yield True


# The tokens are limited so that random weights, which never stop, do not take minutes.
_MEASURE = """
import sys
from skdeploy.deploy import Transcription, connect
with connect(sys.argv[1], check=False) as deployment:
    with Transcription(deployment, sys.argv[2], max_tokens=64) as run:
        run.result()
    runtime = open(f"/proc/{deployment.runtime().pid}/status").read()
for status in (open("/proc/self/status").read(), runtime):
    print(int(status.partition("VmHWM:")[2].split()[0]) * 1024)
"""


def peak_memory(bundle: Bundle, audio: Path) -> list[int]:
    """The peak resident bytes of a fresh host process, and of its runtime."""
    command = [sys.executable, "-c", _MEASURE, bundle.folder, audio]
    return [int(word) for word in subprocess.check_output(command).split()]


def memory(thread_counts: Sequence[int]) -> Iterator[bool]:
    bundles = {"whisper-tiny": whisper_bundle(), "Moonshine v2 tiny's size": moonshine_bundle()}
    sound = reading()
    with tempfile.TemporaryDirectory() as folder:
        files = {minutes: Path(folder, f"{minutes}.wav") for minutes in (1, 10)}
        for minutes, path in files.items():
            soundfile.write(path, np.resize(sound, minutes * 60 * speech.RATE), speech.RATE)
        print_header("Peak resident memory, q8", "Model", "Process", "1 min", "10 min", "Ratio")
        for name, bundle in bundles.items():
            short, long = (peak_memory(bundle, path) for path in files.values())
            for side, one, ten in zip(("host", "runner"), short, long, strict=True):
                sizes = (f"{size / 1e6:.0f} MB" for size in (one, ten))
                print_row(name, side, *sizes, f"{ten / one:.2f}×")
                yield ten <= MEMORY_TARGET * one


def main() -> int:
    parts = {"whisper": whisper, "moonshine": moonshine, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    targets_met = list(parts[options.part](sorted(options.threads)))
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    sys.exit(main())
