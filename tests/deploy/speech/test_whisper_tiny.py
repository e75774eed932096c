"""The real whisper-tiny on espeak-ng's speech, and the voice assistant that is built on it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from skdeploy.deploy import Bundle, build, connect, push, transcribe
from skdeploy.deploy.bundles.bundle import FileEntry
from tests.support import speech_checkpoints as speech
from tests.support.bundles import whisper_tiny_bundle
from tests.support.speech_sentences import SENTENCES, word_error_rate
from tests.support.talking import scripted_bundle

EXAMPLE = Path(__file__).parents[3] / "examples/voice_assistant.py"
*ENGLISH, FOREIGN = speech.reference("whisper_tiny")


@pytest.fixture(scope="module")
def q8():
    return whisper_tiny_bundle()


def test_f32_gives_the_tokens_of_transformers(tmp_path):
    bundle = build(speech.WHISPER_TINY, weights="f32", output=tmp_path / "f32")
    with connect(bundle) as deployment:
        for case in (*ENGLISH[::7], FOREIGN):
            [segment] = transcribe(deployment, speech.speak(case["text"], case["voice"])).segments
            assert segment.prompt_ids == case["prompt_ids"]
            assert (segment.token_ids, segment.text) == (case["token_ids"], case["heard"])
        for case in speech.reference("whisper_tiny_steered"):
            heard = transcribe(deployment, speech.read_aloud(case["sentences"]), **case["options"])
            assert [x.text for x in heard.segments] == case["texts"]
            if case["options"]["timestamps"]:
                assert speech.timed_ids(heard) == case["segments"]


def test_q8_makes_as_few_errors_as_transformers(q8):
    with connect(q8) as deployment:
        texts = [transcribe(deployment, speech.speak(text)).text for text in SENTENCES]
    theirs = word_error_rate(SENTENCES, [case["heard"] for case in ENGLISH])
    assert word_error_rate(SENTENCES, texts) <= theirs + 0.01


def test_word_errors_are_substitutions_insertions_and_deletions():
    sentences = ["One, two three.", "Four five"]
    assert word_error_rate(sentences, ["one too three now", "five"]) == 3 / 5


def brain_that_knows_lights(folder):
    """The scripted model calls `set_light` after a 3, and says hello after a 1."""
    scripted = scripted_bundle()
    template = Path(shutil.copytree(scripted.folder, folder), "chat_template.jinja")
    template.write_text(
        template.read_text() + "{% if add_generation_prompt %}"
        "{{ 3 if 'light in the kitchen' in messages[-1].content.lower() else 1 }}{% endif %}"
    )
    files = scripted.manifest.files | {template.name: FileEntry.of(template)}
    scripted.manifest.model_copy(update={"files": files}).write(folder)
    return Bundle.open(folder)


def test_the_voice_assistant_replies_and_calls_a_tool_on_one_board(q8, busybox, tmp_path):
    brain = brain_that_knows_lights(tmp_path / "brain")
    for bundle in (q8, brain):
        push(bundle, busybox.device)
    requests = [SENTENCES[4], SENTENCES[1]]
    sound = np.concatenate(
        [x for text in requests for x in (speech.speak(text), speech.silence(2))]
    )
    done = subprocess.run(
        [sys.executable, EXAMPLE, q8.folder, brain.folder, "--device", busybox.device],
        input=(sound * 32767).astype("<i2").tobytes(),
        stdout=subprocess.PIPE,
        check=True,
        timeout=600,
    )
    question, reply, order, call = done.stdout.decode().splitlines()
    assert word_error_rate([f"You: {text}" for text in requests], [question, order]) < 0.2
    assert reply == "Assistant: Hello🙂"
    assert call == "Call: set_light {'room': 'hall', 'level': 2}"
