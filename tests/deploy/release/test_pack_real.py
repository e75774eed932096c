"""Real models, in a root that holds only what `pack` wrote."""

import json

import pytest
import soundfile

from skdeploy.deploy import build, connect, generate, pack, transcribe
from tests.support import checkpoints
from tests.support import speech_checkpoints as speech
from tests.support.bundles import smollm2_bundle, whisper_tiny_bundle
from tests.support.roots import run_alone, unpack
from tests.support.targets import matrix

QUESTION = "What is the capital of France?"
TOKENS = 8


def real_bundles(board, folder):
    if board == "host":
        return [smollm2_bundle(), whisper_tiny_bundle()]
    models = {"language": checkpoints.SMOLLM2, "speech": speech.WHISPER_TINY}
    return [build(model, board, output=folder / kind) for kind, model in models.items()]


# test_pack.py runs tiny models on arm32 in the same way.
@pytest.mark.parametrize(
    ("board", "qemu"), matrix(["arm32"], ["qemu-arm"], usually=[("host", None)])
)
def test_skd_gives_the_ids_and_text_of_the_host(tmp_path, board, qemu):
    def run(*arguments, stdin=b""):
        return json.loads(run_alone(root, "run", "--json", *arguments, stdin=stdin, qemu=qemu))

    packed = pack(real_bundles(board, tmp_path), tmp_path / "skd.tar", format="tar")
    root = unpack(packed.path, tmp_path / "root")
    assert not packed.warnings

    with connect(smollm2_bundle()) as deployment:
        expected = generate(deployment, QUESTION, max_tokens=TOKENS)
    reply = run(QUESTION, "--max-tokens", str(TOKENS))
    assert (reply["prompt_ids"], reply["token_ids"]) == (expected.prompt_ids, expected.token_ids)
    assert reply["text"] == expected.text and "Paris" in reply["text"]

    sound = tmp_path / "question.wav"
    soundfile.write(sound, speech.speak(QUESTION), speech.RATE, "PCM_16")
    with connect(whisper_tiny_bundle()) as deployment:
        spoken = transcribe(deployment, sound)
    heard = run("--audio", "-", stdin=sound.read_bytes())
    assert (heard["token_ids"], heard["text"]) == (spoken.token_ids, spoken.text)
    assert "capital" in heard["text"]
