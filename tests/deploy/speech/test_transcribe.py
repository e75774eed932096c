"""Transcribing as a user does, with the tiny random models: the library, the CLI and a board."""

import json
import math
import signal
import subprocess
import threading

import numpy as np
import pytest
import soundfile

from skdeploy.deploy import (
    Partial,
    Segment,
    SelfTestError,
    SkdeployError,
    Token,
    Transcription,
    connect,
    push,
    transcribe,
)
from skdeploy.deploy.bundles.bundle import FileEntry
from skdeploy.deploy.bundles.known import ANSWERS, vowels
from skdeploy.deploy.device.runtime import Runtime
from tests.support import speech_checkpoints as speech
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.command import SKDEPLOY, skdeploy
from tests.support.speech_checkpoints import RATE, babble, silence

WHISPER, MOONSHINE = speech.FAMILIES


@pytest.fixture(scope="module")
def whisper():
    with connect(tiny_bundle(WHISPER)) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def moonshine():
    with connect(tiny_bundle(MOONSHINE)) as deployment:
        yield deployment


def saved(samples, path):
    soundfile.write(path, samples, RATE)
    return path


def run(family):
    return "run", "--bundle", tiny_bundle(family).folder, "--device", "local"


@pytest.mark.parametrize("case", speech.reference(WHISPER)[:3], ids=["short", "longest", "german"])
def test_whisper_detects_the_language_or_takes_it(whisper, case):
    result = transcribe(whisper, babble(case["samples"]), language=case["language"], max_tokens=12)
    [segment] = result.segments
    assert (segment.prompt_ids, segment.token_ids) == (case["prompt_ids"], case["token_ids"])
    assert segment.language == (case["language"] or "fr")
    assert (segment.start_s, segment.end_s) == (0, case["samples"] / RATE)


def test_a_model_that_never_stops_is_bounded_by_the_audio_s_length(moonshine, whisper):
    for seconds in (0.5, 3):
        result = transcribe(moonshine, babble(round(seconds * RATE)))
        assert len(result.token_ids) == 8 + math.ceil(6.5 * seconds)
        assert result.finish_reason == "length"
    [segment] = transcribe(whisper, babble(4 * RATE), max_tokens=1000).segments
    assert len(segment.prompt_ids + segment.token_ids) == whisper.bundle.manifest.max_positions


@pytest.mark.parametrize("sound", [silence(0), babble(100), silence(40)], ids=len)
def test_nothing_to_hear_gives_no_text(whisper, sound):
    result = transcribe(whisper, sound)
    assert (result.text, result.segments, result.audio_s) == ("", [], len(sound) / RATE)


def test_long_audio_is_cut_at_pauses_and_each_piece_is_heard_alone(whisper):
    parts = [part for seed in range(3) for part in (babble(3 * RATE, seed), silence(0.5))]
    sound = np.concatenate([*parts, silence(20), babble(RATE)])
    with Transcription(whisper, sound, max_tokens=6) as transcription:
        events = list(transcription)
        result = transcription.result()
    assert [type(event) for event in events] == ([Token] * 6 + [Segment]) * 4
    for index, segment in enumerate(result.segments):
        assert "".join(token.text for token in events[7 * index :][:6]) == segment.text
        piece = sound[round(segment.start_s * RATE) : round(segment.end_s * RATE)]
        assert transcribe(whisper, piece, max_tokens=6).token_ids == segment.token_ids
    for start, segment in zip((0, 3.5, 7, 30.5), result.segments, strict=True):
        assert segment.start_s <= start and min(start + 3, 31.5) <= segment.end_s


def test_partials_come_while_audio_arrives_and_do_not_change_the_result(moonshine):
    sound, guessed = babble(2 * RATE), threading.Semaphore(0)

    def microphone():
        for block in sound.reshape(4, -1):
            yield block
            assert guessed.acquire(timeout=120)

    with Transcription(moonshine, microphone(), max_tokens=8) as transcription:
        kinds = []
        for event in transcription:
            kinds.append(type(event))
            guessed.release()
        result = transcription.result()
    assert kinds == [Partial] * 4 + [Token] * 8 + [Segment]
    assert result.token_ids == transcribe(moonshine, sound, max_tokens=8).token_ids


def test_partials_are_skipped_while_behind_and_send_only_new_audio(moonshine, monkeypatch):
    sound, sent = vowels(6 * RATE), []
    guessing, arrived, caught_up = threading.Event(), threading.Event(), threading.Event()
    start = Runtime.run

    def counted(runtime, session, request, reuse, audio, *rest):
        sent.append(len(audio.samples) - audio.kept)
        return start(runtime, session, request, reuse, audio, *rest)

    monkeypatch.setattr(Runtime, "run", counted)

    def microphone():
        yield sound[:RATE]
        assert guessing.wait(120)
        yield from sound[RATE:].reshape(10, -1)
        arrived.set()
        assert caught_up.wait(120)

    with Transcription(moonshine, microphone(), max_tokens=4) as transcription:
        events = iter(transcription)
        assert isinstance(next(events), Partial)
        guessing.set()
        assert arrived.wait(120)
        assert isinstance(next(events), Partial)
        caught_up.set()
        assert not any(isinstance(event, Partial) for event in events)
    assert np.round(np.divide(sent, RATE)).tolist() == [1, 5, 0]


def test_mistakes_name_their_cause(whisper, moonshine):
    with pytest.raises(SkdeployError, match="does not know the language 'xx'"):
        transcribe(whisper, babble(RATE), language="xx")
    with pytest.raises(SkdeployError, match="has one language"):
        transcribe(moonshine, babble(RATE), language="de")
    with pytest.raises(SkdeployError, match="takes no prompt"):
        transcribe(moonshine, babble(RATE), prompt="Ada")
    with pytest.raises(SkdeployError, match="at least 1"):
        transcribe(whisper, babble(RATE), max_tokens=0)
    with connect(tiny_bundle()) as text, pytest.raises(SkdeployError, match="takes no audio"):
        transcribe(text, babble(RATE))


def test_a_device_with_other_answers_fails_the_self_test(tmp_path):
    bundle = copy_of(tiny_bundle(WHISPER), tmp_path / "bundle")
    with np.load(bundle.folder / ANSWERS) as answers:
        changed = dict(answers) | {"samples": babble(len(answers["samples"]))}
    np.savez(bundle.folder / ANSWERS, **changed)
    files = bundle.manifest.files | {ANSWERS: FileEntry.of(bundle.folder / ANSWERS)}
    bundle.manifest.model_copy(update={"files": files}).write(bundle.folder)
    with pytest.raises(SelfTestError):
        connect(bundle.folder)


def test_run_streams_a_file_as_text_or_json(tmp_path):
    case = speech.reference(WHISPER)[0]
    path = saved(babble(case["samples"]), tmp_path / "a talk.flac")
    command = *run(WHISPER), "--audio", path, "--max-tokens", 12, "--stream"
    *tokens, segment, result = map(json.loads, skdeploy(*command, "--json").stdout.splitlines())
    assert [token["token_id"] for token in tokens] == result["token_ids"] == case["token_ids"]
    assert "".join(token["text"] for token in tokens) == result["text"]
    assert (result["prompt_ids"], result["language"]) == (case["prompt_ids"], "fr")
    assert result["segments"] == [segment["segment"]]
    shown = skdeploy(*command)
    assert shown.stdout == result["text"] + "\n" and "was cut off" in shown.stderr


def test_run_takes_several_files_and_goes_on_after_a_bad_one(whisper, tmp_path):
    first, short = (saved(babble(2 * RATE, x), tmp_path / f"{x}.wav") for x in range(2))
    short.write_bytes(short.read_bytes()[: 2 * RATE + 44])
    flags = "--audio", first, "--audio", tmp_path / "none.wav", "--audio", short
    done = skdeploy(*run(WHISPER), *flags, "--json", status=1)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [x["audio"] for x in results] == [*map(str, flags[1::2])]
    assert [x["text"] for x in results[::2]] == [
        transcribe(whisper, x).text for x in (first, short)
    ]
    assert "No such file" in results[1]["error"]
    assert "warning: The audio ends after 1.0 s" in done.stderr
    assert "before each" in skdeploy(*run(WHISPER), "--audio", first, short, status=2).stderr


def test_the_language_may_change_at_a_long_pause(whisper):
    sound = np.concatenate([babble(RATE), silence(1.5), babble(RATE, seed=1)])
    for language, count in [(None, 2), ("de", 1)]:
        assert len(transcribe(whisper, sound, language=language, max_tokens=2).segments) == count


def test_run_explains_silence_and_a_file_that_is_not_audio(tmp_path):
    quiet = skdeploy(*run(WHISPER), "--audio", "-")
    assert quiet.stdout == "" and "No speech was heard" in quiet.stderr
    closing = ["sh", "-c", 'exec "$@" <&-', "sh", *SKDEPLOY, *run(WHISPER), "--audio", "-"]
    assert "stdin is closed" in subprocess.run(closing, capture_output=True, text=True).stderr
    (tmp_path / "notes.wav").write_text("Not a recording.")
    refused = skdeploy(*run(WHISPER), "--audio", tmp_path / "notes.wav", status=1)
    assert "notes.wav is not audio" in refused.stderr


@pytest.mark.parametrize(("family", "status"), [(WHISPER, 130), (MOONSHINE, 0)])
def test_live_stdin_is_answered_before_it_ends_or_is_interrupted(family, status, request):
    command = [*SKDEPLOY, *run(family), "--audio", "-", "--stream", "--json", "--max-tokens", "5"]
    sound = np.concatenate([babble(RATE), silence(1.5)])
    pcm = (sound * 32768).astype("<i2").tobytes()
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        watchdog = threading.Timer(300, process.kill)
        watchdog.start()
        request.addfinalizer(watchdog.cancel)
        events = map(json.loads, process.stdout)
        process.stdin.write(pcm[: 2 * RATE])
        process.stdin.flush()
        if family == MOONSHINE:
            assert "partial" in next(events)
        process.stdin.write(pcm[2 * RATE :])
        process.stdin.flush()
        segment = next(event["segment"] for event in events if "segment" in event)
        if status:
            process.send_signal(signal.SIGINT)
        else:
            process.stdin.close()
        *_, result = events
    assert (process.returncode, result["segments"]) == (status, [segment])
    assert (segment["end_s"] if status else 2.5) <= result["audio_s"] <= 2.5
    with connect(tiny_bundle(family)) as deployment:
        piece = sound[: round(segment["end_s"] * RATE)]
        assert transcribe(deployment, piece, max_tokens=5).token_ids == segment["token_ids"]


@pytest.mark.parametrize("family", speech.FAMILIES)
def test_verify_and_bench(family, tmp_path):
    where = *run(family)[1:], "--json"
    files = [saved(babble(RATE), tmp_path / "a.wav")] if family == WHISPER else []
    verified = json.loads(skdeploy("verify", *files, *where).stdout)
    assert verified["overall"]["min_cosine"] > 0.99999 and verified["overall"]["steps"] >= 32
    figures = json.loads(skdeploy("bench", "--repeats", 1, *where).stdout)
    assert figures["real_time_factor"] > 0 and figures["peak_memory_bytes"] > 1 << 20
    assert ("first_partial_s" in figures) == (family == MOONSHINE)


def test_a_board_streams_from_one_process_whether_or_not_the_listener_stays(busybox):
    bundle, case = tiny_bundle(MOONSHINE), speech.reference(MOONSHINE)[0]
    sound, guessed = babble(case["samples"]), threading.Event()
    push(bundle, busybox.device)

    def microphone():
        yield sound[:RATE]
        assert guessed.wait(120)
        yield sound[RATE:]

    with connect(bundle, busybox.device) as deployment:
        for finish in (True, False):
            guessed.clear()
            with Transcription(deployment, microphone(), max_tokens=12) as transcription:
                assert isinstance(next(iter(transcription)), Partial)
                guessed.set()
                if finish:
                    assert transcription.result().token_ids == case["token_ids"]
            assert len(busybox.runners()) == 1
