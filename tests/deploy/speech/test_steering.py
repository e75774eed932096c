"""Whisper's timestamps, subtitles and vocabulary prompt, on the host and on a board."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile

from skdeploy.deploy import Bundle, SkdeployError, build, connect, transcribe
from skdeploy.deploy.cli.transcribe import _as_json
from skdeploy.deploy.speech.subtitles import Subtitles
from skdeploy.deploy.speech.timestamps import Span, split_spans
from tests.boards.runtime.test_run_audio import comparable, skd
from tests.support import speech_checkpoints as speech
from tests.support.bundles import copy_of, shared_file, tiny_bundle
from tests.support.command import skdeploy
from tests.support.needs import need
from tests.support.serving import skd_serve
from tests.support.speech_checkpoints import RATE, babble, silence

LONG = np.concatenate([babble(4 * RATE, 1), babble(3 * RATE, 6), silence(9), babble(2 * RATE, 9)])


@pytest.fixture(scope="module")
def whisper():
    def make(path):
        build(speech.write_timed(f"{path}.source"), weights="f32", output=path)

    with connect(Bundle.open(shared_file("timed-whisper", make))) as deployment:
        yield deployment


@pytest.fixture
def recording(tmp_path):
    soundfile.write(tmp_path / "long.wav", LONG, RATE)
    return tmp_path / "long.wav"


@pytest.mark.parametrize("case", speech.reference("whisper_timed"), ids=lambda case: case["seed"])
def test_segments_are_those_of_transformers(whisper, case):
    heard = transcribe(whisper, babble(4 * RATE, case["seed"]), timestamps=True, **case["options"])
    assert speech.timed_ids(heard) == case["segments"]


def test_words_after_the_last_whole_span_are_heard_again():
    stamps = range(100, 200)
    first = Span([101, 1, 110], 320, 3200)
    assert split_spans([*first.ids, 112, 2, 120], stamps) == (
        [first, Span([112, 2, 120], 3840, 6400)],
        None,
    )
    for unfinished in ([112], [112, 2]):
        spans, resume = split_spans([*first.ids, *unfinished], stamps)
        assert (spans, resume) == ([first._replace(ids=[*first.ids, 112])], 3200)


def test_times_run_on_through_a_long_recording(whisper):
    segments = transcribe(whisper, LONG, timestamps=True).segments
    times = [time for x in segments for time in (x.start_s, x.end_s)]
    assert times == sorted(times) and len(segments) > 3
    assert segments[-1].start_s >= 15 and not any(9 < time < 15 for time in times)


@pytest.mark.parametrize(
    "options",
    [
        {"timestamps": True},
        {"timestamps": True, "language": "de", "max_tokens": 5},
        {"timestamps": True, "prompt": " Ada, 7 "},
        {"prompt": "Zoë"},
    ],
    ids=str,
)
def test_skd_gives_the_host_s_result(whisper, recording, options):
    expected = transcribe(whisper, recording, **options)
    words = {"timestamps": "--format=vtt", "prompt": options.get("prompt")}
    flags = [words.get(key, f"--{key.replace('_', '-')}={x}") for key, x in options.items()]
    result = json.loads(skd(whisper.bundle, "--audio", recording, "--json", *flags).stdout)
    assert comparable(result) == comparable(_as_json(expected))


def test_both_commands_and_the_server_write_the_library_s_subtitles(whisper, recording):
    heard = transcribe(whisper, recording, timestamps=True, prompt="Ada")
    local = "run", "--bundle", whisper.bundle.folder, "--device", "local"
    shown = skdeploy(*local, "Ada", "--audio", recording, "--format", "srt").stdout
    assert shown == heard.subtitles("srt")
    with skd_serve([whisper.bundle]) as server:

        def upload(format):
            return server.sdk().audio.transcriptions.create(
                model="any", file=recording, prompt="Ada", response_format=format
            )

        for format in ("srt", "vtt"):
            shown = skd(whisper.bundle, "Ada", "--audio", recording, "--format", format).stdout
            assert upload(format) == shown.decode() == heard.subtitles(format)
        assert [(x.start, x.end, x.text) for x in upload("verbose_json").segments] == [
            (x.start_s, x.end_s, x.text) for x in heard.segments if x.text
        ]


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_ffmpeg_reads_each_cue_back(format):
    need("ffprobe")
    writer = Subtitles(format)
    cues = [
        (0.02, 1.5, "a\n\n00:00:05,000 --> 00:00:06,000"),
        (2, 3, ""),
        (3599.9996, 3661, "b"),
    ]
    text = writer.header + "".join(writer.cue(*cue) for cue in cues)
    command = ["ffprobe", "-show_entries", "packet=pts_time,duration_time", "-of", "csv=p=0", "-"]
    read = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    assert read.split() == ["0.020000,1.480000", "3600.000000,61.000000"]
    assert ("a &lt;b&gt;" if format == "vtt" else "a <b>") in writer.cue(0, 1, "a <b>")


def test_a_model_without_timestamps_is_timed_by_its_pauses(tmp_path):
    bundle, path = tiny_bundle("moonshine_streaming"), tmp_path / "two.wav"
    soundfile.write(path, np.concatenate([babble(RATE), silence(3), babble(RATE, 1)]), RATE)
    with connect(bundle) as deployment:
        heard = transcribe(deployment, path, timestamps=True)
    first, second = heard.segments
    assert first.end_s < 2 and second.start_s > 3
    assert skd(bundle, "--audio", path, "--format=srt").stdout.decode() == heard.subtitles()


@pytest.mark.parametrize(
    ("prompt", "cause"), [("x" * 31, "32 tokens.* at most 31"), ("a<eos>", "special tokens")]
)
def test_a_prompt_that_whisper_cannot_take_is_refused(whisper, recording, prompt, cause):
    with pytest.raises(SkdeployError, match=cause) as refusal:
        transcribe(whisper, recording, prompt=prompt)
    said = skd(whisper.bundle, "--audio", recording, prompt, status=1).stderr.decode()
    assert str(refusal.value)[1:-1] in said


def test_skd_takes_several_files_and_goes_on_after_a_bad_one(whisper, recording, tmp_path):
    other = shutil.copy(recording, tmp_path / "other.wav")
    flags = "--audio", recording, "--audio", tmp_path / "none.wav", "--audio", other
    text = transcribe(whisper, recording).text
    assert skd(whisper.bundle, *flags, status=1).stdout.decode() == "\n".join(
        f"==> {path} <==\n" + f"{text}\n" * path.exists() for path in flags[1::2]
    )
    for mistake in ([other], ["--audio", other, "--format=srt"], ["--audio=-"] * 2):
        assert not skd(whisper.bundle, "--audio", recording, *mistake, status=2).stdout


def test_a_bundle_of_an_earlier_release_transcribes_and_says_what_it_lacks(whisper, tmp_path):
    details = whisper.bundle.manifest.details
    usage = {key: value for key, value in details["usage"].items() if key != "steering"}
    older = copy_of(whisper.bundle, tmp_path / "older", details=details | {"usage": usage})
    with connect(older) as deployment:
        assert transcribe(deployment, LONG).token_ids == transcribe(whisper, LONG).token_ids
        with pytest.raises(SkdeployError, match="Build and push it again"):
            transcribe(deployment, LONG, timestamps=True)
