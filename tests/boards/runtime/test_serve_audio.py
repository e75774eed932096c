"""`skd serve`'s transcriptions and Wyoming under ASan, beside the host's transcripts."""

import io
import json
import socket

import numpy as np
import openai
import pytest
from wyoming.asr import Transcript
from wyoming.error import Error
from wyoming.event import read_event
from wyoming.info import Info

from skdeploy.deploy import connect, transcribe
from tests.support.bundles import tiny_bundle
from tests.support.needs import need
from tests.support.recordings import encode
from tests.support.serving import CHAT, chat_body, event, form, skd_serve
from tests.support.speech_checkpoints import RATE, babble, silence

SOUND = np.concatenate([babble(RATE), silence(2), babble(RATE, seed=1)])
WAV = encode(SOUND, "WAV", "PCM_16")
LONG = babble(6 * RATE)
FORMAT = {"rate": RATE, "width": 2, "channels": 1}


@pytest.fixture(scope="module")
def server():
    with skd_serve([tiny_bundle("whisper")], "--wyoming=127.0.0.1:0") as running:
        yield running


def on_host(tmp_path, **options):
    (tmp_path / "sound.wav").write_bytes(WAV)
    with connect(tiny_bundle("whisper")) as deployment:
        return transcribe(deployment, tmp_path / "sound.wav", **options)


def upload(server, data=WAV, **options):
    file = ('a "b"; name=c', data, "application/octet-stream")
    return server.sdk().audio.transcriptions.create(model="any", file=file, **options)


def test_every_format_gives_the_host_s_transcript(server, tmp_path):
    expected = on_host(tmp_path)
    line = expected.text.replace("\n", " ")
    assert upload(server).text == line and upload(server, response_format="text") == f"{line}\n"
    expected = on_host(tmp_path, timestamps=True)
    verbose = upload(server, response_format="verbose_json", timestamp_granularities=["segment"])
    assert verbose.duration == expected.audio_s
    assert [(x.start, x.end, x.text, x.tokens) for x in verbose.segments] == [
        (x.start_s, x.end_s, x.text, x.token_ids) for x in expected.segments
    ]
    assert upload(server, response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    assert upload(server, response_format="vtt").count(" --> ") == len(expected.segments) > 1
    german = on_host(tmp_path, language="de").text.replace("\n", " ")
    assert upload(server, language="de", temperature=0).text == german


def test_text_that_was_cut_off_is_logged():
    with skd_serve([tiny_bundle("whisper")], log=(log := [])) as running:
        upload(running)
    assert any("0.0 to 2.2 s of a recording was cut off" in str(line) for line in log)


def test_other_audio_goes_through_ffmpeg_or_is_refused_with_that_advice(server, tmp_path):
    need("ffmpeg")
    samples = np.frombuffer(WAV[44:], "<i2")
    assert upload(server, encode(samples, "FLAC")).text == upload(server).text
    mp3 = encode(SOUND, "MP3", rate=32000)
    assert upload(server, mp3, response_format="verbose_json").duration == pytest.approx(2, abs=0.1)
    holed = [x[:-6000] + bytes(99) + x[-5901:] for x in (encode(LONG, "OGG"), encode(LONG, "FLAC"))]
    for damaged in (b"OggS" + bytes(99), *holed):
        with pytest.raises(openai.BadRequestError, match="ffmpeg could not"):
            upload(server, damaged)
    with (
        skd_serve([tiny_bundle("whisper")], runner="host", PATH=str(tmp_path)) as without,
        pytest.raises(openai.BadRequestError, match="install ffmpeg"),
    ):
        upload(without, mp3)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (b"#EXTM3U\nsound.wav\n" * 9, {}, "not audio"),
        (WAV[:9999], {}, "header gives"),
        (WAV, {"language": "xx"}, "language"),
        (WAV, {"prompt": "Names, " * 20}, "Shorten it"),
        (WAV, {"prompt": "a\0b"}, "NUL"),
        (WAV, {"temperature": 0.5}, "temperature"),
        (WAV, {"timestamp_granularities": ["word"]}, "segments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(server, data, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        upload(server, data, **options)


def test_a_missing_file_or_model_is_named(server):
    assert b"no file" in server.exchange(form(model=b"any"))
    twice = form(file=WAV, fil2=WAV).replace(b'"fil2"', b'"file"')
    assert b"several files" in server.exchange(twice)
    status, _, answer = server.request("POST", CHAT, chat_body("Hi"))
    assert status == 404 and "no language model" in json.loads(answer)["error"]["message"]


def converse(server, *events):
    answers = io.BytesIO(server.exchange(b"".join(events), wyoming=True))
    return list(iter(lambda: read_event(answers), None))


def test_wyoming_describes_and_transcribes(server, tmp_path):
    chunks = [event("audio-chunk", FORMAT, WAV[at : at + 999]) for at in range(44, len(WAV), 999)]
    start, stop = event("audio-start", FORMAT), event("audio-stop")
    info, german, detected, silent = converse(
        server,
        *(event("describe"), event("unknown", {"a": 1}, b"\n\n")),
        *(event("transcribe", {"language": "de"}), start, *chunks, stop),
        *(start, *chunks[:9], event("unknown", payload=b"abc"), *chunks[9:], stop),
        *(start, event("audio-chunk", FORMAT, bytes(RATE)), stop),
    )
    [program] = Info.from_event(info).asr
    assert program.installed and {"en", "de"} <= set(program.models[0].languages)
    for answer, language in [(german, "de"), (detected, None)]:
        expected = on_host(tmp_path, language=language).text.replace("\n", " ")
        assert Transcript.from_event(answer).text == expected
    assert Transcript.from_event(silent).text == ""

    [error] = converse(server, start, chunks[0], event("audio-chunk", FORMAT | {"rate": 8000}))
    assert "format changed" in Error.from_event(error).text


def test_speakers_who_never_finish_cannot_take_every_thread(server):
    links = [server.connect(wyoming=True) for _ in range(8)]
    for link in links:
        link.sendall(event("transcribe") + event("ping"))
        assert b"pong" in link.recv(999)
    [error] = converse(server, event("transcribe"))
    assert Error.from_event(error).code == "429" and server.request("GET", "/health")[0] == 200
    for link in links:
        link.shutdown(socket.SHUT_WR)
        assert link.recv(1) == b""
        link.close()
