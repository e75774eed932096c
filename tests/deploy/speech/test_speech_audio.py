"""Reading audio as people record, save and pipe it, and cutting it into pieces."""

import io
import os
import socket
import struct
import tempfile
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile

from skdeploy.deploy import SkdeployError
from skdeploy.deploy.speech.audio import Source
from skdeploy.deploy.speech.pieces import Cutter
from tests.support.recordings import breath, conversation, encode, from_ffmpeg, streamed, trimmed
from tests.support.speech_checkpoints import RATE, babble, silence, speak
from tests.support.speech_sentences import SENTENCES

SOUND = babble(5 * RATE)


class Dribble(io.RawIOBase):
    """A pipe that splits headers and samples at awkward places."""

    def __init__(self, data):
        self._data, self._random = io.BytesIO(data), np.random.RandomState(0)

    def read(self, most):
        return self._data.read(min(most, self._random.choice([1, 7, 4001])))


@pytest.fixture(params=["file", "pipe"])
def given(request, tmp_path):
    """From bytes to what `Source` takes."""

    def as_file(data):
        (tmp_path / "my recording").write_bytes(data)
        return tmp_path / "my recording"

    return as_file if request.param == "file" else Dribble


def read(audio):
    with Source(audio) as source:
        return np.concatenate([silence(0), *source])


def unfinished(wav):
    """The file that a recorder leaves if it is killed before it writes the lengths."""
    at = wav.index(b"data") + 4
    return wav[:4] + bytes(4) + wav[8:at] + bytes(4) + wav[at + 4 :]


def damaged_ogg(change):
    pages = [b"OggS" + x for x in encode(SOUND, "OGG", "OPUS").split(b"OggS")[1:]]
    return b"".join([*pages[:-3], change(pages[-3]), *pages[-2:]])


def chord(rate):
    time = np.arange(2 * rate) / rate
    notes = np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 1870 * time)
    return 0.2 * notes * np.sin(np.pi * time / 2)


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "channels", "tolerance"),
    [
        ("WAV", "PCM_16", 16_000, 1, 1e-4),
        ("WAV", "PCM_16", 44_100, 2, 1e-3),
        ("WAV", "PCM_U8", 8_000, 1, 0.02),
        ("WAV", "PCM_24", 96_000, 2, 1e-3),
        ("WAV", "PCM_32", 22_050, 1, 1e-3),
        ("WAV", "FLOAT", 48_000, 3, 1e-3),
        ("WAV", "DOUBLE", 11_025, 1, 1e-3),
        ("WAV", "ULAW", 8_000, 1, 0.02),
        ("WAV", "IMA_ADPCM", 48_000, 1, 0.05),
        ("WAVEX", "PCM_24", 48_000, 6, 1e-3),
        ("RF64", "PCM_16", 32_000, 2, 1e-3),
        ("AIFF", "PCM_16", 44_100, 1, 1e-3),
        ("FLAC", "PCM_24", 48_000, 2, 1e-3),
        ("OGG", "VORBIS", 44_100, 2, 0.05),
        ("OGG", "OPUS", 48_000, 1, 0.05),
        ("MP3", None, 44_100, 2, 0.05),
        ("MP3", None, 16_000, 1, 0.05),
    ],
)
def test_every_format_gives_the_same_sound(format, subtype, rate, channels, tolerance, given):
    # The channels differ, and their mean is the chord.
    gains = 2 * np.arange(1, channels + 1) / (channels + 1)
    samples = read(given(encode(np.outer(chord(rate), gains), format, subtype, rate)))
    assert samples.dtype == np.float32
    assert 0 <= len(samples) - 2 * RATE < RATE // 10  # Some codecs fill their last block.
    np.testing.assert_allclose(samples[: 2 * RATE], chord(RATE), atol=tolerance)


@pytest.mark.parametrize("length", [0, 0x7FFF_F000, 0x8000_0000, 0xFFFF_FFFF])
def test_a_wav_whose_recorder_never_wrote_its_length_is_read_to_the_end(length, given):
    assert (read(given(streamed(encode(SOUND, "WAV"), length))) == SOUND).all()


def test_a_stream_goes_on_after_a_header_like_its_first(given):
    wav = streamed(encode(SOUND, "WAV"))
    assert np.array_equal(read(given(wav * 3)), np.tile(SOUND, 3))


@pytest.mark.parametrize("format", ["WAV", "RF64"])
def test_a_wav_that_was_cut_short_is_read_with_a_warning(format, given):
    with Source(given(encode(SOUND, format)[: -2 * RATE])) as source:
        assert np.array_equal(np.concatenate([*source]), SOUND[:-RATE])
    [warning] = source.warnings
    assert "ends after 4.0 s, but its header gives 5.0 s" in warning


@pytest.mark.parametrize(
    "kind", ["WAV IMA_ADPCM", "WAV GSM610", "AIFF", "AU", "W64", "MP3", "OGG VORBIS", "OGG OPUS"]
)
def test_any_other_format_warns_only_if_it_was_cut_short(kind, given):
    data = encode(SOUND, *kind.split())
    for size in (len(data), len(data) * 4 // 5):
        with Source(given(data[:size])) as source:
            seconds = sum(map(len, source)) / RATE
        assert seconds > 2 and len(source.warnings) == (size < len(data)) == (seconds < 5)


@pytest.mark.parametrize("format", ["AU", "CAF", "FLAC", "OGG"])
def test_a_tag_at_the_end_is_not_lost_audio(format, given):
    with Source(given(encode(SOUND, format) + b"TAG".ljust(128))) as source:
        assert sum(map(len, source)) == len(SOUND) and not source.warnings


def test_a_flac_that_ends_between_two_frames_warns(given):
    half = encode(SOUND[: 10 * 4096], "FLAC")
    with Source(given(encode(SOUND, "FLAC")[: len(half)])) as source:
        assert sum(map(len, source)) == 10 * 4096
    assert "ends after 2.6 s" in source.warnings[0]


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_channels_that_cancel_are_not_averaged(format, given):
    assert np.array_equal(read(given(encode(np.outer(SOUND, [1, -1]), format))), SOUND)


def test_a_wav_s_other_chunks_are_not_sound(given):
    wav, note = encode(SOUND, "WAV"), b"note" + struct.pack("<I", 3001) + b"x" * 3002
    assert (read(given(wav[:36] + note + wav[36:] + note)) == SOUND).all()
    cover = b"id3 " + struct.pack("<I", 90_001) + bytes(90_002)
    odd = encode(SOUND[:-1], "WAV", "PCM_U8")
    assert len(read(given(odd + cover + cover + b"TAG".ljust(128)))) == len(SOUND) - 1


def test_an_open_file_is_read_from_its_position_whatever_it_has_buffered():
    with tempfile.NamedTemporaryFile() as file:
        file.write(encode(SOUND, "WAV"))
        file.seek(0)
        assert np.array_equal(read(file), SOUND)
        with Path(file.name).open("rb") as sniffed:
            assert sniffed.read(4) == b"RIFF"
            sniffed.seek(0)
            assert np.array_equal(read(sniffed), SOUND)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_pipe_keeps_what_its_reader_had_buffered(blocking):
    pcm, (reading, writing) = encode(SOUND[:RATE], "RAW", "PCM_16"), os.pipe()
    with os.fdopen(reading, "rb") as pipe, os.fdopen(writing, "wb", buffering=0) as recorder:
        recorder.write(pcm[:RATE])
        assert pipe.peek(4)
        os.set_blocking(reading, blocking)
        threading.Timer(0.1, lambda: (recorder.write(pcm[RATE:]), recorder.close())).start()
        assert np.array_equal(read(pipe), SOUND[:RATE])


def test_a_stream_that_has_nothing_yet_has_not_ended():
    near, far = socket.socketpair()
    near.setblocking(False)
    with near, far, near.makefile("rb", 0) as stream, pytest.raises(SkdeployError, match="wait"):
        read(stream)


def test_a_recorder_may_reuse_its_array():
    recorded = threading.Event()

    def microphone():
        buffer = np.empty(RATE, np.float32)
        for second in SOUND.reshape(-1, RATE):
            buffer[:] = second
            yield buffer
        recorded.set()

    with Source(microphone()) as source:
        blocks = [block.copy() for block in source if recorded.wait(120)]
    assert np.array_equal(np.concatenate(blocks), SOUND)


def test_a_flac_of_unknown_length_is_read_to_the_end(given):
    flac = encode(SOUND, "FLAC")
    assert (read(given(flac[:22] + bytes(4) + flac[26:])) == SOUND).all()


def test_an_mp3_with_tags_is_decoded_without_a_glitch_or_a_warning(given, capfd):
    mp3 = encode(SOUND, "MP3")
    tagged = b"ID3\3\0\0\0\0\x20\0" + bytes(0x20 << 7) + mp3 + b"TAG".ljust(128)
    np.testing.assert_allclose(read(given(tagged)), soundfile.read(io.BytesIO(mp3))[0], atol=1e-6)
    assert "error" not in capfd.readouterr().err


@pytest.mark.parametrize("options", ["-f mp2", "-f mp3", "-ar 44100 -f mp3"])
def test_mpeg_audio_that_states_no_length_is_read_to_the_end(options, given):
    assert len(SOUND) <= len(read(given(from_ffmpeg(SOUND, options)))) < len(SOUND) + RATE // 5


@pytest.mark.parametrize("rate", [8000, 11_025, 22_050, 24_000, 32_000, 48_000])
def test_an_mp3_of_any_rate_is_known_in_a_pipe(rate):
    assert len(read(Dribble(encode(SOUND[:rate], "MP3", rate=rate)))) == RATE


def test_raw_pcm_may_start_with_what_looks_like_a_frame_s_header():
    random = np.random.RandomState(0)
    for second_byte in [*range(0xE0, 0x100)] * 10:
        pcm = random.normal(0, 300, 1100).astype("<i2")
        pcm[0] = (second_byte - 256) << 8 | 0xFF
        assert np.array_equal(read(io.BytesIO(pcm.tobytes())), pcm / 32768)


def test_a_pipe_of_nist_sphere_is_not_taken_for_raw_pcm():
    assert np.array_equal(read(Dribble(encode(SOUND, "NIST"))), SOUND)


def test_raw_pcm_comes_from_a_pipe_or_a_file_that_is_named_so(tmp_path):
    pcm = encode(SOUND, "RAW", "PCM_16")
    (tmp_path / "sound.RAW").write_bytes(pcm)
    assert (read(tmp_path / "sound.RAW") == SOUND).all()
    assert (read(Dribble(pcm + b"\1")) == SOUND).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"These are the minutes of the meeting.\n", "not audio"),
        (lambda: b"\0\0\0\x20ftypM4A " + bytes(4000), "ffmpeg -i"),
        (lambda: encode(SOUND, "WAV")[:30], "not audio"),
        (lambda: encode(SOUND, "FLAC")[:50_000], r"damaged after \d\.\d s"),
        (lambda: encode(SOUND * np.nan, "WAV", "FLOAT"), "NaN"),
        (lambda: encode(SOUND, "WAV", rate=5), "5 samples a second"),
        (lambda: encode(SOUND * 32768, "WAV", "FLOAT"), "from -1 to 1"),
        (lambda: encode(SOUND, "WAV") * 2, "past the 5.0 s"),
        (lambda: encode(SOUND, "WAV") + encode(SOUND, "RAW", "PCM_16"), "past the 5.0 s"),
        (lambda: encode(SOUND, "WAV") + b"luck" * 9000, "past the 5.0 s"),
        (lambda: encode(SOUND, "RF64") * 2, "past the 5.0 s"),
        (lambda: streamed(encode(SOUND, "WAV")) + encode(SOUND, "WAV", rate=8000), "joined"),
        (lambda: encode(SOUND, "FLAC") * 2, "past the 5.0 s|damaged after"),
        (lambda: encode(SOUND, "OGG") * 2, "past the 5.0 s"),
        (lambda: encode(SOUND, "MP3") * 2, "past the 5.0 s"),
        (lambda: encode(SOUND, "MP3") + encode(SOUND[:4000], "MP3"), "past the 5.0 s"),
        (lambda: encode(SOUND, "OGG", "OPUS") + encode(SOUND[:4000], "OGG", "OPUS"), "joined"),
        (lambda: encode(SOUND, "WAV") + encode(SOUND[:2000], "WAV"), "past the 5.0 s"),
        (lambda: encode(SOUND, "WAV") + encode(SOUND, "WAV")[36:], "past the 5.0 s"),
        (lambda: encode(SOUND, "AU") * 2, "past the 5.0 s"),
        (lambda: encode(SOUND, "CAF") * 2, "past the 5.0 s"),
        (lambda: encode(SOUND, "OGG") + encode(SOUND, "MP3"), "past the 5.0 s"),
        (lambda: encode(SOUND, "CAF") + encode(SOUND, "WAV"), "past the 5.0 s"),
        (
            lambda: encode(SOUND, "AU") + b"ID3\4" + bytes(6) + encode(SOUND, "MP3"),
            "past the 5.0 s",
        ),
        (lambda: encode(SOUND, "FLAC") * 2 + b"TAG".ljust(128), "past the 5.0 s"),
        (lambda: encode(SOUND[:999], "FLAC") * 2 + b"TAG".ljust(128), "past the 0.1 s"),
        (lambda: from_ffmpeg(np.append(SOUND[:4000], silence(2)), "-q:a 4 -f mp3"), "to a pipe"),
        (lambda: from_ffmpeg(SOUND[:RATE], "-f adts"), "ffmpeg -i"),
        (lambda: from_ffmpeg(SOUND[:RATE], "-f mpegts"), "ffmpeg -i"),
        (lambda: from_ffmpeg(SOUND[:RATE], "-b:a 32k -f asf"), "ffmpeg -i"),
        (lambda: from_ffmpeg(SOUND[:RATE], "-f wv"), "ffmpeg -i"),
        (lambda: unfinished(encode(SOUND, "WAV", "IMA_ADPCM")), "past the 0.0 s"),
        (lambda: damaged_ogg(lambda page: b""), "damaged at byte"),
        (lambda: damaged_ogg(lambda page: page[:-9] + bytes(9)), "damaged at byte"),
    ],
)
def test_what_cannot_be_read_in_full_is_refused_with_its_cause(make, message, given):
    with pytest.raises(SkdeployError, match=message):
        read(given(make()))


def test_a_bad_path_or_array_is_refused(tmp_path):
    (tmp_path / "empty.wav").touch()
    for audio, message in [
        (tmp_path / "missing.wav", "No such file"),
        (tmp_path, "Is a directory"),
        (tmp_path / "empty.wav", "is empty"),
        (np.zeros(100, np.int16), r"int16\[100\]"),
        (np.zeros((100, 2)), r"float64\[100, 2\]"),
        (SOUND * 32768, "Divide 16-bit values"),
        (io.StringIO(), "text mode"),
        (encode(SOUND, "WAV"), "vector of floats"),
    ]:
        with pytest.raises(SkdeployError, match=message):
            read(audio)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_cuts_fall_in_pauses_however_the_audio_arrives(seed, live):
    random = np.random.RandomState(seed)
    sound, utterances = conversation(random)
    blocks = np.split(sound, np.sort(random.randint(len(sound), size=200)))

    def cut(blocks):
        pieces = list(Cutter(12 * RATE, live=live).pieces(blocks))
        assert all((x.samples == sound[x.start :][: len(x.samples)]).all() for x in pieces)
        return [(x.start, x.start + len(x.samples)) for x in pieces]

    spans = cut([sound])
    assert cut(blocks) == spans
    assert all(end - start <= 12 * RATE for start, end in spans)
    for first, last in utterances:
        assert sum(start <= first and last <= end for start, end in spans) == 1
    assert len(spans) == len(utterances) if live else len(spans) < len(utterances)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("gain", [1, 0.01])
def test_speech_without_a_pause_loses_no_sample_even_if_it_is_faint(gain, live):
    sound = trimmed(speak(" ".join(text[:-1] for text in SENTENCES[:6]))) * np.float32(gain)
    pieces = [x.samples for x in Cutter(4 * RATE, live=live).pieces([sound])]
    assert max(map(len, pieces)) <= 4 * RATE
    assert (np.concatenate(pieces) == sound).all()


@pytest.mark.parametrize("live", [False, True])
def test_silence_hum_and_hiss_give_no_piece(live):
    hum = 0.2 + 0.05 * np.sin(np.arange(10 * RATE) * (2 * np.pi * 50 / RATE))
    hiss = np.random.RandomState(0).normal(0, 0.01, 10 * RATE)
    for sound in (silence(10), hum, hiss, SOUND[:1000], silence(0)):
        assert not list(Cutter(4 * RATE, live=live).pieces([sound.astype(np.float32)]))


@pytest.mark.parametrize("noise", [0, 3e-4])
def test_a_breath_gives_no_piece_but_a_word_as_soft_does(noise):
    random = np.random.RandomState(0)

    def is_heard(sound):
        sound = np.concatenate([silence(1), sound, silence(1)])
        sound += random.normal(0, noise, len(sound)).astype(np.float32)
        return bool(list(Cutter(4 * RATE, live=True).pieces([sound])))

    assert not any(is_heard(breath(random, seconds)) for seconds in (0.3, 0.6, 0.9))
    assert all(is_heard(0.03 * speak(word)) for word in ("stop", "six", "off", "yes", "it"))


def test_a_long_file_is_read_and_cut_in_bounded_memory(tmp_path):
    def peak(seconds):
        soundfile.write(tmp_path / "long.wav", np.resize(SOUND, seconds * RATE), 22_050)
        tracemalloc.start()
        try:
            with Source(tmp_path / "long.wav") as source:
                assert sum(1 for _ in Cutter(4 * RATE, live=False).pieces(source)) > seconds / 6
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 1.2 * peak(20)
