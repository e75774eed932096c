"""The board's WAV reader, resampler and cutter, under ASan, beside the host's."""

import io
import json
import os
import struct
import subprocess
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import soxr

from skdeploy.boards.runtime.portable import C_FLAGS, SOURCE_FOLDER
from skdeploy.deploy.bundles.speech_table import speech_settings
from skdeploy.deploy.speech.audio import Source
from skdeploy.deploy.speech.pieces import Cutter
from skdeploy.export.speech_usage import Usage
from tests.boards.runtime.library import EFFORT, SANITIZER_OPTIONS
from tests.support.bundles import shared_file
from tests.support.needs import need
from tests.support.recordings import breath, conversation, encode, from_ffmpeg, streamed
from tests.support.speech_checkpoints import RATE, babble, silence

SOUND = babble(RATE // 2 + 1)
WAV = encode(SOUND, "WAV")
NOTE = b"note" + struct.pack("<I", 3001) + b"x" * 3002
SETTINGS = speech_settings(
    Usage(prompt=(1, None, 4), languages={"en": 2, "de": 3}, max_samples=RATE, tokens_per_second=2),
    vocab_size=9,
)


def compile_checks(program):
    need("cc", "setarch")
    names = ["base", "text/json", "text/json_text", "text/characters"]
    readers = "pcm", "formats", "wav", "resampler", "levels", "cutter", "usage"
    names += [f"speech/{x}" for x in readers]
    sources = [Path(__file__).with_name("speech_checks.c"), *(f"{x}.c" for x in names)]
    flags = [*C_FLAGS, "-Werror", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    subprocess.run(
        ["cc", *flags, "-I.", *sources, "-lm", "-o", program], cwd=SOURCE_FOLDER, check=True
    )


@pytest.fixture
def checks(tmp_path):
    def run(data, *arguments, status=0, settings=SETTINGS):
        (tmp_path / "settings").write_text(json.dumps(settings))
        program = shared_file("speech_checks", compile_checks)
        done = subprocess.run(
            ["setarch", "-R", program, tmp_path / "settings", *map(str, arguments)],
            input=data,
            env=os.environ | SANITIZER_OPTIONS,
            capture_output=True,
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def assert_read_as_by_the_host(checks, data):
    done = checks(data, "read", RATE)
    with Source(io.BytesIO(data)) as source:
        wanted = np.concatenate([silence(0), *source])
    assert np.array_equal(np.frombuffer(done.stdout, np.float32), wanted)
    assert bool(done.stderr) == bool(source.warnings)


@pytest.mark.parametrize(
    ("format", "subtype", "channels"),
    [
        *[("WAV", x, 1) for x in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW", "ALAW")],
        ("WAV", "PCM_32", 2),
        ("WAV", "DOUBLE", 3),
        ("WAVEX", "PCM_24", 6),
        ("WAVEX", "FLOAT", 2),
        ("RF64", "PCM_16", 2),
        ("RAW", "PCM_16", 1),
    ],
)
def test_every_encoding_gives_the_host_s_samples(checks, format, subtype, channels):
    noise = np.random.RandomState(0).uniform(-1, 1, (9001, channels)) ** 3
    assert_read_as_by_the_host(checks, encode(noise, format, subtype))


QUIRKS = {
    **{f"length {x:x}": streamed(WAV, x) for x in (0, 0x7FFF_F000, 0x8000_0000, 0xFFFF_FFFF)},
    "odd chunks": WAV[:12] + NOTE + WAV[12:36] + NOTE + WAV[36:] + NOTE * 2 + b"TAG".ljust(128),
    "odd sound": encode(SOUND, "WAV", "PCM_U8") + NOTE * 2,
    "no padding": encode(SOUND, "WAV", "PCM_U8")[:-1] + NOTE * 2,
    "cut short": WAV[:9001],
    "RF64 cut short": encode(SOUND, "RF64")[:9001],
    "headers in a stream": streamed(WAV)[:-1] + streamed(WAV) + WAV,
    "ends as a header starts": streamed(WAV) + b"RIFFsizeWA",
    "raw that starts as MP3": b"\xff\xfb\x90\x00" + WAV[44:],
    "raw that starts as MP2": b"\xff\xfd\x90\x00" + WAV[44:],
    "raw that starts as AAC": b"\xff\xf1\x60\x40\x10\x1f" + WAV[44:],
    "channels that cancel": encode(np.outer(SOUND, [0, 1, -0.9]), "WAV"),
    "no sound": WAV[:44],
    "nothing": b"",
}


@pytest.mark.parametrize("name", QUIRKS)
def test_a_recorder_s_quirks_are_read_as_by_the_host(checks, name):
    assert_read_as_by_the_host(checks, QUIRKS[name])


REFUSED = {
    "is FLAC": encode(SOUND, "FLAC"),
    "is OGG": encode(SOUND, "OGG"),
    "is MP3. skd reads": encode(SOUND, "MP3"),
    "is MP3": encode(SOUND, "MP3", rate=44_100),
    "is AIFF": encode(SOUND, "AIFF"),
    "is Wave64": encode(SOUND, "W64"),
    "is M4A": b"\0\0\0\x20ftypM4A " + bytes(4000),
    "is NIST": encode(SOUND, "NIST"),
    "IMA ADPCM": encode(SOUND, "WAV", "IMA_ADPCM"),
    "is text": b"These are the minutes of the meeting.\n",
    "ends within a WAV header": WAV[:30],
    "no format chunk": WAV[:12] + WAV[36:],
    "5 samples a second": encode(SOUND, "WAV", rate=5),
    "0 channels": WAV[:22] + bytes(2) + WAV[24:],
    "24-bit samples in frames of 4": WAV[:32] + struct.pack("<HH", 4, 24) + WAV[36:],
    "past the 0.5 s": WAV * 2,
    "past the 0.5 s that": WAV + encode(SOUND[:999], "WAV"),
    "past the 0.5 s that its": WAV + NOTE + WAV[36:],
    "several files joined": encode(SOUND, "RF64") * 2,
    "recorder was interrupted": WAV + b"luck" * 9000,
    "formats differ": streamed(WAV) + encode(SOUND, "WAV", rate=8000),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_in_full_is_refused_with_its_cause(checks, cause):
    assert cause in checks(REFUSED[cause], "read", RATE, status=1).stderr.decode()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AAC", "-f adts"),
        ("MP2", "-f mp2"),
        ("MP2", "-ar 44100 -f mp2"),
        ("MPEG-TS", "-f mpegts"),
        ("WMA", "-b:a 32k -f asf"),
        ("WavPack", "-f wv"),
    ],
)
def test_a_compressed_stream_is_not_taken_for_raw_pcm(checks, name, options):
    assert (
        f"is {name}." in checks(from_ffmpeg(SOUND, options), "read", RATE, status=1).stderr.decode()
    )


@pytest.mark.parametrize("rate", [1000, 8000, 11_025, 16_001, 22_050, 44_100, 48_000, 192_000])
def test_the_resampler_agrees_with_soxr_and_stops_aliases(checks, rate):
    def resampled(samples):
        done = checks(encode(samples, "WAV", "FLOAT", rate), "read", 0)
        return np.frombuffer(done.stdout, np.float32)

    def chord(lowest, highest):
        pitches = np.random.RandomState(0).uniform(lowest, highest, 20)
        time = np.arange(rate // 2 + 7) / rate
        return 0.1 * np.sin(2 * np.pi * np.outer(time, pitches)).sum(1) * np.hanning(len(time))

    # soxr lets its gain sag by up to 0.01 dB, and by another amount at each rate.
    sound = chord(20, 0.45 * min(rate, RATE))
    np.testing.assert_allclose(resampled(sound), soxr.resample(sound, rate, RATE), atol=3e-4)
    if rate > 20_000:
        assert abs(resampled(chord(RATE / 2, rate / 2))).max() < 2e-5


def assorted_sounds(random):
    """Syllables, breaths, hum, hiss and silence, each of any length and level."""
    makers = [
        lambda count: babble(count, random.randint(100)),
        lambda count: breath(random, count / RATE / 3, 0.3),
        lambda count: 0.5 + 0.1 * np.sin(np.arange(count) * 0.02),
        lambda count: random.normal(0, 0.1, count),
        *[np.zeros] * 3,
    ]
    parts = [
        random.choice(makers)(random.randint(100, 3 * RATE)) * 10 ** random.uniform(-3, 0)
        for _ in range(30)
    ]
    return np.concatenate(parts).astype(np.float32)


@pytest.mark.parametrize("cutting", range(4), ids=["no pause", "long", "every", "long, trimmed"])
def test_cuts_are_the_host_s(checks, cutting):
    sounds = [assorted_sounds(np.random.RandomState(seed)) for seed in range(2 * EFFORT)]
    sounds += [conversation(np.random.RandomState(0))[0], babble(4 * RATE + 1), SOUND[:100]]
    limits = cycle([30 * RATE, 5 * RATE, 9 * RATE, 4 * RATE, 1000])
    for sound, most in zip(sounds, limits, strict=False):
        cutter = Cutter(most, live=cutting == 2, at_long_pauses=cutting % 2, trims=cutting == 3)
        spans = [f"{x.start} {x.start + len(x.samples)}" for x in cutter.pieces([sound])]
        assert checks(sound.tobytes(), "cut", most, cutting).stdout.decode().splitlines() == spans


@pytest.mark.parametrize(
    "wav",
    [
        streamed(WAV)[:3000] + encode(SOUND[:999], "WAV") + NOTE * 2,
        encode(np.outer(SOUND[:1100], [1, -1]), "WAVEX", "FLOAT"),
        encode(SOUND[:999], "RF64", "PCM_24") + bytes(4000),
    ],
    ids=["streamed", "extensible", "RF64"],
)
def test_damaged_audio_and_settings_are_read_or_refused(checks, wav):
    settings = SETTINGS | {"filter": {"steps": 1, "one": 100, "values": [90, 10, -5, 1]}}
    lines = checks(wav, "fuzz", 1500 * EFFORT, settings=settings).stdout.splitlines()
    accepted = (np.loadtxt(lines) == 0).mean(axis=0)
    assert all(accepted > 0.01) and all(accepted < 0.95)
