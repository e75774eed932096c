"""Speech to text: speed and accuracy beside transformers and whisper.cpp, and memory.

    python -m benchmarks.speech [whisper] [moonshine] [memory] [--threads N ...] [--whisper-cpp PEER]

Needs torch, transformers and espeak-ng; benchmarks/whisper_cpp.py says how to make PEER. Bundles
are kept in build/benchmarks. Each time runs from samples in memory to text, with the model loaded
(skdeploy's includes starting its runner), and the contenders take turns on each sentence.
Exits with 1 if a target is missed.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers

from benchmarks.whisper_cpp import WhisperCpp, write_ggml
from skdeploy.boards.protocol import Request
from skdeploy.deploy.building import build
from skdeploy.deploy.bundle import Bundle
from skdeploy.deploy.connection import connect
from skdeploy.deploy.speech.device import Listener
from skdeploy.deploy.speech.pcm import Samples
from skdeploy.deploy.speech.transcription import PARTIAL_SAMPLES, transcribe
from skdeploy.export.checkpoint import Checkpoint
from tests.support import speech_checkpoints as speech

FOLDER = Path("build/benchmarks")
SPEED_TARGET, ERROR_TARGET, MEMORY_TARGET = 2, 0.01, 1.1
TIMED_SENTENCES = 5
ROUNDS = 5
TOKENS_PER_SECOND = 4
"""What English gives. Random weights never stop, so Moonshine is made to decode this many."""

SENTENCES = [
    "What is the weather going to be like tomorrow morning?",
    "Turn on the light in the kitchen and close the front door.",
    "Please remind me to call my mother after dinner.",
    "The quick brown fox jumps over the lazy dog.",
    "How long does it take to drive to the airport from here?",
    "Play some quiet music in the living room.",
    "Add milk, bread and coffee to my shopping list.",
    "The temperature in the garage is higher than it was yesterday.",
    "I would like to know when the next train leaves the station.",
    "She opened the window because the room was very warm.",
    "Tell me a short story about a cat and a mouse.",
    "The children walked to school together every day.",
    "Is there anything important on my calendar this afternoon?",
    "We need to finish the project before the end of the month.",
    "Could you please read the last message again?",
    "A small computer can understand what people say.",
    "Start the washing machine when everybody has left the house.",
    "The book that I wanted was not in the library.",
    "Thank you very much for your help this evening.",
    "Wake me up early, because I have a meeting with the doctor.",
]

Contender = Callable[[Samples, int], object]


def word_error_rate(sentences: Sequence[str], texts: Sequence[object]) -> float:
    """Edits over words, without case or punctuation."""
    edits = total = 0
    for pair in zip(sentences, texts, strict=True):
        wanted, heard = (re.findall(r"[\w']+", str(text).lower()) for text in pair)
        row = list(range(len(heard) + 1))
        for index, word in enumerate(wanted, 1):
            above, row = row, [index]
            for at, other in enumerate(heard):
                row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
        edits, total = edits + row[-1], total + len(wanted)
    return edits / total


def race(
    contenders: Mapping[str, Contender], sounds: Sequence[Samples], threads: int
) -> tuple[dict[str, list[float]], dict[str, list[object]]]:
    """Each contender's seconds and result for each sound, after one run to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    results: dict[str, list[object]] = {name: [] for name in contenders}
    torch.set_num_threads(threads)
    for contender in contenders.values():
        contender(sounds[0], threads)
    for sound in sounds:
        for name, contender in contenders.items():
            time.sleep(0.05)  # The last one's threads may still be spinning.
            start = time.perf_counter()
            results[name].append(contender(sound, threads))
            seconds[name].append(time.perf_counter() - start)
    return seconds, results


def report(title: str, seconds: Mapping[str, list[float]], audio_s: float = 0) -> dict[str, float]:
    """Print each median, and how many times as long each takes as skdeploy on the same sound."""
    print(title)
    ratios = {}
    for name, times in seconds.items():
        ratios[name] = float(np.median(np.divide(times, seconds["skdeploy"])))
        factor = f"  real-time factor {statistics.mean(times) / audio_s:.3f}" if audio_s else ""
        print(f"  {name:13}{statistics.median(times) * 1000:7.0f} ms  {ratios[name]:5.2f}x{factor}")
    return ratios


def whisper_bundle() -> Bundle:
    return build(speech.WHISPER_TINY, output=FOLDER / "whisper-tiny")


def moonshine_checkpoint() -> Path:
    folder = FOLDER / "moonshine-checkpoint"
    if not (folder / "config.json").exists():
        speech.write(folder, "moonshine_streaming", **speech.MOONSHINE_TINY)
    return folder


def moonshine_bundle() -> Bundle:
    return build(moonshine_checkpoint(), output=FOLDER / "moonshine-tiny")


def whisper_contenders(stack: ExitStack, peer: Path | None) -> dict[str, Contender]:
    deployment = stack.enter_context(connect(whisper_bundle()))
    processor = transformers.AutoProcessor.from_pretrained(speech.WHISPER_TINY)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(speech.WHISPER_TINY)

    def ours(samples: Samples, threads: int) -> str:
        return transcribe(deployment, samples, language="en", threads=threads).text

    @torch.inference_mode()
    def theirs(samples: Samples, threads: int) -> object:
        # Naming the language spares transformers a second pass of the encoder.
        inputs = processor(samples, sampling_rate=speech.RATE, return_tensors="pt")
        ids = model.generate(**inputs, language="en")
        return processor.decode(ids[0], skip_special_tokens=True)

    contenders: dict[str, Contender] = {"skdeploy": ours, "transformers": theirs}
    if peer:
        write_ggml(Checkpoint.open(speech.WHISPER_TINY).folder, FOLDER / "whisper-tiny.ggml")
        whisper_cpp = stack.enter_context(WhisperCpp(peer, FOLDER / "whisper-tiny.ggml"))
        print(whisper_cpp.features)
        contenders["whisper.cpp"] = whisper_cpp
    return contenders


def whisper(arguments: argparse.Namespace) -> Iterator[bool]:
    sounds = [speech.speak(sentence) for sentence in SENTENCES]
    with ExitStack() as stack:
        contenders = whisper_contenders(stack, arguments.whisper_cpp)
        for threads in sorted(arguments.threads):
            timed = sounds if threads == max(arguments.threads) else sounds[:TIMED_SENTENCES]
            seconds, texts = race(contenders, timed, threads)
            length = statistics.mean(map(len, timed)) / speech.RATE
            title = f"whisper-tiny, {len(timed)} sentences of {length:.1f} s, {threads} thread(s)"
            yield report(title, seconds, length)["transformers"] >= SPEED_TARGET
    rates = {name: word_error_rate(SENTENCES, heard) for name, heard in texts.items()}
    print("Word error rate: " + ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items()))
    yield rates["skdeploy"] <= rates["transformers"] + ERROR_TARGET


def moonshine(arguments: argparse.Namespace) -> Iterator[bool]:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(moonshine_checkpoint())
    sound = np.concatenate([speech.speak(text) for text in SENTENCES[:4]])[: 10 * speech.RATE]

    def tokens(samples: Samples) -> int:
        return 1 + round(len(samples) / speech.RATE * TOKENS_PER_SECOND)

    def request(samples: Samples) -> Request:
        return Request([model.config.bos_token_id], tokens(samples), ignore_stops=True)

    @torch.inference_mode()
    def theirs(samples: Samples, threads: int) -> object:
        inputs, count = torch.tensor(samples)[None], tokens(samples)
        mask = torch.ones_like(inputs, dtype=torch.long)
        return model.generate(
            inputs, attention_mask=mask, min_new_tokens=count, max_new_tokens=count
        )

    def whole(listener: Listener, samples: Samples, threads: int) -> object:
        return list(listener.decode(samples, request(samples)))

    def so_far(listener: Listener, samples: Samples, threads: int) -> object:
        return listener.decode_so_far(samples, request(samples))

    with connect(moonshine_bundle()) as deployment:
        for threads in sorted(arguments.threads):
            title = f"Moonshine v2 tiny (random weights), {threads} thread(s)"
            with Listener(deployment, threads=threads) as listener:
                both = {"skdeploy": partial(whole, listener), "transformers": theirs}
                report(f"{title}: 10 s", race(both, [sound] * ROUNDS, threads)[0], 10)
                both["skdeploy"] = partial(so_far, listener)
                # Each is no longer than the last, so each is encoded from the start.
                first = [sound[:PARTIAL_SAMPLES]] * ROUNDS
                report(f"{title}: first partial, of 0.3 s", race(both, first, threads)[0])
                growing = [sound[: (15 + n) * PARTIAL_SAMPLES] for n in range(ROUNDS)]
                report(f"{title}: next partial, 5 s in", race(both, growing, threads)[0])
    yield True


_MEASURE = """
import sys
from skdeploy.deploy.connection import connect
from skdeploy.deploy.speech.transcription import Transcription
with connect(sys.argv[1]) as deployment:
    with Transcription(deployment, sys.argv[2], max_tokens=16, measure_memory=True) as run:
        run.result()
host = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(host.split()[1]) * 1024, run.peak_memory)
"""


def peak_memory(bundle: Bundle, audio: Path) -> list[int]:
    """The peak resident bytes of a fresh host process, and of its runners."""
    command = [sys.executable, "-c", _MEASURE, str(bundle.folder), str(audio)]
    return list(
        map(int, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
    )


def memory(arguments: argparse.Namespace) -> Iterator[bool]:
    reading = np.concatenate([speech.speak(sentence) for sentence in SENTENCES])
    with tempfile.TemporaryDirectory() as folder:
        files = {minutes: Path(folder, f"{minutes}.wav") for minutes in (1, 10)}
        for minutes, path in files.items():
            soundfile.write(path, np.resize(reading, minutes * 60 * speech.RATE), speech.RATE)
        for bundle in (whisper_bundle(), moonshine_bundle()):
            short, long = (peak_memory(bundle, path) for path in files.values())
            for side, one, ten in zip(("host", "runner"), short, long, strict=True):
                print(
                    f"{bundle.folder.name}, {side}: {one / 1e6:.0f} MB for 1 minute, "
                    f"{ten / 1e6:.0f} MB for 10 ({ten / one:.2f}x)"
                )
                yield ten <= MEMORY_TARGET * one


def main() -> None:
    parts = {"whisper": whisper, "moonshine": moonshine, "memory": memory}
    parser = argparse.ArgumentParser(description="Speech to text beside its peers.")
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), help="Default: all.")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, min(os.cpu_count() or 1, 2)])
    parser.add_argument("--whisper-cpp", type=Path, metavar="PEER", help="pywhispercpp's venv.")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    met = [held for name in arguments.parts or parts for held in parts[name](arguments)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
