"""`skd run --audio` and libskd's listeners, beside the host's transcription."""

import io
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

from skdeploy.deploy import connect, transcribe
from skdeploy.deploy.cli.transcribe import _as_json
from tests.boards.runtime.library import SANITIZER_OPTIONS, installed
from tests.boards.runtime.programs import command
from tests.support import speech_checkpoints as speech
from tests.support.bundles import smollm2_bundle, tiny_bundle, whisper_tiny_bundle
from tests.support.servers import run
from tests.support.speech_checkpoints import RATE, babble, silence

WHISPER, MOONSHINE = speech.FAMILIES
TIMED = ("first_token_s", "decode_tokens_per_s", "real_time_factor")
SOUND = np.concatenate([babble(RATE), silence(2), babble(3 * RATE + 77, seed=1)])


def pcm(samples):
    return np.round(samples * 32767).astype("<i2").tobytes()


def skd_command(bundle, *arguments, runner="address"):
    return [*command(runner), "run", f"--bundle={bundle.folder}", *arguments]


def skd(bundle, *arguments, runner="address", stdin=b"", status=0, **variables):
    done = subprocess.run(
        skd_command(bundle, *arguments, runner=runner),
        env=os.environ | SANITIZER_OPTIONS | variables,
        input=stdin,
        capture_output=True,
    )
    assert status in (None, done.returncode), done.stderr
    return done


def comparable(result):
    return {key: x is None if key in TIMED else x for key, x in result.items() if key != "audio"}


def on_host(bundle, audio, **options):
    with connect(bundle) as deployment:
        return comparable(_as_json(transcribe(deployment, audio, **options)))


@pytest.fixture
def recording(tmp_path):
    soundfile.write(tmp_path / "sound.wav", SOUND, RATE, "PCM_16")
    return tmp_path / "sound.wav"


@pytest.mark.parametrize(
    ("family", "language"), [(WHISPER, None), (WHISPER, "de"), (MOONSHINE, None)]
)
def test_a_file_gives_the_host_s_result(family, language, recording):
    bundle, flags = tiny_bundle(family), ["--language", language] if language else []
    expected = on_host(bundle, recording, language=language)
    assert len(expected["segments"]) > (family == WHISPER)
    assert (
        comparable(json.loads(skd(bundle, "--audio", recording, "--json", *flags).stdout))
        == expected
    )
    for streaming in ([], ["--stream"]):
        shown = skd(bundle, "--audio", recording, *streaming, *flags).stdout.decode()
        assert shown == expected["text"] + "\n"


def test_live_audio_gives_guesses_and_then_the_host_s_segments():
    bundle, data = tiny_bundle(MOONSHINE), pcm(SOUND)
    expected = on_host(bundle, iter([np.frombuffer(data, "<i2") / np.float32(32768)]), max_tokens=6)
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    words = skd_command(bundle, "--audio=-", "--stream", "--json", "--max-tokens=6")
    with subprocess.Popen(words, **pipes) as process:
        process.stdin.write(data[:RATE])
        process.stdin.flush()
        assert "partial" in json.loads(process.stdout.readline())
        *events, result = map(json.loads, process.communicate(data[RATE:])[0].splitlines())
    assert process.returncode == 0 and comparable(result) == expected
    assert [event["segment"] for event in events if "segment" in event] == expected["segments"]
    assert [x["token_id"] for x in events if "token_id" in x] == expected["token_ids"]


def test_ctrl_c_ends_live_audio_with_what_was_finished():
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    words = skd_command(tiny_bundle(WHISPER), "--audio=-", "--stream", "--json")
    with subprocess.Popen(words, **pipes) as process:
        process.stdin.write(pcm(SOUND[: 3 * RATE]))
        process.stdin.flush()
        first = next(x for x in map(json.loads, process.stdout) if "segment" in x)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.stdout.readlines()[-1])
    assert process.returncode == 130 and result["segments"][0] == first["segment"]


def test_bad_audio_is_named_and_a_short_file_warns(recording, tmp_path):
    def refusal(*arguments, bundle=None):
        return skd(bundle or tiny_bundle(WHISPER), "--audio", *arguments, status=1).stderr.decode()

    flac = io.BytesIO()
    soundfile.write(flac, SOUND, RATE, format="FLAC")
    (tmp_path / "flac.wav").write_bytes(flac.getvalue())
    (tmp_path / "empty.wav").touch()
    assert "FLAC" in refusal(tmp_path / "flac.wav")
    assert "is empty" in refusal(tmp_path / "empty.wav")
    assert "No such file" in refusal(tmp_path / "missing.wav")
    assert "does not know the language" in refusal(recording, "--language=xx")
    assert "takes no audio" in refusal(recording, bundle=tiny_bundle())

    recording.write_bytes(recording.read_bytes()[: 2 * RATE])
    result = json.loads(skd(tiny_bundle(WHISPER), "--audio", recording, "--json").stdout)
    assert result["warnings"] == on_host(tiny_bundle(WHISPER), recording)["warnings"] != []
    assert b"No speech" in skd(tiny_bundle(WHISPER), "--audio=-", stdin=bytes(RATE)).stderr


def test_running_out_of_memory_anywhere_is_an_error(recording):
    def status(allocations):
        arguments = "--audio", recording, "--json", "--max-tokens=2"
        return skd(
            tiny_bundle(MOONSHINE), *arguments, status=None, ALLOCATIONS=str(allocations)
        ).returncode

    allocations = 1
    while ended := status(allocations):
        assert ended == 1
        allocations += 1 + allocations // 5


def test_the_voice_command_example_turns_speech_into_a_checked_call(tmp_path):
    prefix, program = installed(), tmp_path / "voice_command"
    source = Path(__file__).parents[3] / "examples/voice_command.c"
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{prefix}/include", prefix / "lib/libskd.a"]
    run("cc", source, *flags, "-lm", "-o", program)
    sound = pcm(speech.speak("Turn on the light in the kitchen."))
    bundles = whisper_tiny_bundle().folder, smollm2_bundle().folder
    done = subprocess.run([program, *bundles], input=sound, capture_output=True, check=True)
    heard, call = done.stdout.decode().splitlines()
    name, arguments = call.split(" ", 1)
    assert "kitchen" in heard and name == "set_light"
    assert json.loads(arguments).keys() == {"room", "on"}


def test_speech_at_another_rate_is_understood(tmp_path):
    path = tmp_path / "spoken.wav"
    run("espeak-ng", "-w", path, "Turn on the light in the kitchen.")
    samples, rate = soundfile.read(path)
    assert rate != RATE
    for flags in (["--audio", path], ["--audio=-", f"--sample-rate={rate}"]):
        done = skd(whisper_tiny_bundle(), *flags, runner="host", stdin=pcm(samples))
        assert b"in the kitchen" in done.stdout
