"""Whisper's real weights beside transformers: tokens, timestamps and a vocabulary prompt.

    python -m benchmarks.whisper_sizes [SIZE ...]

Needs torch, transformers and espeak-ng. Exits with 1 unless f32 gives transformers' every segment.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import product
from typing import Any

import transformers

from benchmarks.speech import WORK, print_header, print_row
from skdeploy.deploy import Transcript, build, connect, transcribe
from skdeploy.deploy.bundles.bundle import Weights
from tests.reference.regenerate_speech import NAMED, NAMES, load, segments_of
from tests.support import speech_checkpoints as speech
from tests.support.speech_sentences import SENTENCES, word_error_rate

GERMAN = ["Guten Morgen und herzlich willkommen.", "Der nächste Zug fährt um neun Uhr."]
# The sentences, espeak-ng's voice, and the language if it is not to be detected.
READINGS = [([*SENTENCES[:3], NAMED], "en-us", "en"), (GERMAN, "de", None)]
# The prompt, and whether there are timestamps.
WAYS = [(None, False), (None, True), (NAMES, True)]
FORMATS: tuple[Weights, ...] = ("f32", "q8")


def comparable(transcript: Transcript, timestamps: bool) -> list[Any]:
    return speech.timed_ids(transcript) if timestamps else transcript.token_ids[:-1]


def check(size: str) -> Iterator[bool]:
    name = f"openai/whisper-{size}"
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    sounds = [(speech.read_aloud(texts, voice), language) for texts, voice, language in READINGS]
    spoken = [" ".join(texts) for texts, *_ in READINGS for _ in WAYS]
    cases = [(*sound, *way) for sound, way in product(sounds, WAYS)]
    expected, texts = [], []
    for sound, language, prompt, timed in cases:
        segments = segments_of(model, tokenizer, sound, language, prompt, return_timestamps=timed)
        ids = [token for *_, tokens in segments for token in tokens]
        expected.append(segments if timed else ids)
        texts.append(tokenizer.decode(ids, skip_special_tokens=True))
    del model
    print_row(size, "transformers f32", "", f"{word_error_rate(spoken, texts):.1%}")
    for weights in FORMATS:
        bundle = build(name, weights=weights, output=WORK / f"whisper-{size}-host-{weights}")
        equal, texts = 0, []
        with connect(bundle) as deployment:
            for (sound, language, prompt, timed), theirs in zip(cases, expected, strict=True):
                heard = transcribe(
                    deployment, sound, language=language, prompt=prompt, timestamps=timed, threads=1
                )
                texts.append(heard.text)
                equal += (ours := comparable(heard, timed)) == theirs
                if ours != theirs and weights == "f32":
                    print(f"skdeploy: {ours}\ntransformers: {theirs}", file=sys.stderr)
        rate = word_error_rate(spoken, texts)
        print_row(size, f"skdeploy {weights}", f"{equal} of {len(cases)}", f"{rate:.1%}")
        yield weights != "f32" or equal == len(cases)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", default=["base", "small"])
    sizes = parser.parse_args().sizes
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_header(
        f"{len(READINGS)} readings: plain, with timestamps, and with a prompt too",
        *("Size", "Run by", "Equal to transformers", "Word error rate"),
    )
    targets_met = [is_met for size in sizes for is_met in check(size)]
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    sys.exit(main())
