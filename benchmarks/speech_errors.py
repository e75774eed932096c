"""whisper-tiny's word error rate beside transformers' and whisper.cpp's, on 200 sentences.

    python -m benchmarks.speech_errors [--heard FILE.jsonl]

Needs what `benchmarks.speech whisper` does. The sentences are model-written, and espeak-ng reads
them. Exits with 1 if a peer makes fewer errors by more than chance explains.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.speech import WORK, print_header, print_row, whisper_bundle
from benchmarks.whisper_cpp import WhisperCpp, write_ggml
from skdeploy.deploy import connect, transcribe
from skdeploy.export.checkpoint import Checkpoint
from tests.support import speech_checkpoints as speech
from tests.support.speech_sentences import SENTENCES, word_errors, words_of

ALL_SENTENCES = [*SENTENCES, *Path(__file__).with_name("sentences.txt").read_text().splitlines()]
OURS = "skdeploy q8"
RESAMPLINGS = 10_000


@torch.inference_mode()
def listen() -> Iterator[dict[str, str]]:
    """Yields what each contender hears for each sentence."""
    processor = transformers.AutoProcessor.from_pretrained(speech.WHISPER_TINY)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(speech.WHISPER_TINY)
    bundle, ggml = whisper_bundle(), WORK / "whisper-tiny.ggml"
    write_ggml(Checkpoint.open(speech.WHISPER_TINY).folder, ggml)
    with connect(bundle) as deployment, WhisperCpp(ggml) as whisper_cpp:
        for sound in map(speech.speak, ALL_SENTENCES):
            inputs = processor(sound, sampling_rate=speech.RATE, return_tensors="pt")
            ids = model.generate(**inputs, language="en")[0]
            yield {
                OURS: transcribe(deployment, sound, language="en", threads=1).text,
                "transformers f32": processor.decode(ids, skip_special_tokens=True),
                "whisper.cpp Q8_0": whisper_cpp(sound, threads=1),
            }


def report(heard: list[dict[str, str]]) -> bool:
    """Prints each rate, and its distance from ours with a paired bootstrap's 95% interval."""
    words = np.array([len(words_of(sentence)) for sentence in ALL_SENTENCES])
    pairs = list(zip(ALL_SENTENCES, heard, strict=True))
    errors = {name: np.array([word_errors(x, row[name]) for x, row in pairs]) for name in heard[0]}
    draws = np.random.default_rng(0).integers(len(words), size=(RESAMPLINGS, len(words)))
    print_header(
        f"whisper-tiny on {len(words)} sentences of {words.sum()} words",
        *("", "Word error rate", "Ours less theirs", "95% interval", "Sentences ours wins, loses"),
    )
    is_level = True
    for name, theirs in errors.items():
        gaps = errors[OURS] - theirs
        low, high = np.quantile(gaps[draws].sum(1) / words[draws].sum(1), [0.025, 0.975])
        comparison = [f"{gaps.sum() / words.sum():+.1%}", f"{low:+.1%} to {high:+.1%}"]
        comparison.append(f"{(gaps < 0).sum()}, {(gaps > 0).sum()}")
        rate = f"{theirs.sum() / words.sum():.1%}"
        print_row(name, rate, *(["", "", ""] if name == OURS else comparison))
        is_level &= bool(low <= 0)
    return is_level


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heard", type=Path, help="Write every transcript here.")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    heard = []
    with ExitStack() as stack:
        log = options.heard and stack.enter_context(options.heard.open("w"))
        for row in listen():
            heard.append(row)
            if log:
                print(json.dumps(row), file=log, flush=True)
    return 0 if report(heard) else 1


if __name__ == "__main__":
    sys.exit(main())
