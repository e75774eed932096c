"""Audio as people record and save it, for the host's readers and the board's."""

import io
import struct
import subprocess

import numpy as np
import soundfile

from tests.support.needs import need
from tests.support.speech_checkpoints import RATE, silence, speak
from tests.support.speech_sentences import SENTENCES


def encode(samples, format, subtype=None, rate=RATE):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=format)
    return buffer.getvalue()


def from_ffmpeg(samples, options):
    """Returns what ffmpeg writes to a pipe, where it cannot go back to state a length."""
    need("ffmpeg")
    command = ["ffmpeg", "-v", "error", "-i", "-", *options.split(), "-"]
    wav = encode(samples, "WAV")
    return subprocess.run(command, input=wav, capture_output=True, check=True).stdout


def streamed(wav, length=0x8000_0000):
    """A plain WAV as a recorder writes it to a pipe. The default length is arecord's."""
    claim = struct.pack("<I", length)
    return wav[:4] + claim + wav[8:40] + claim + wav[44:]


def trimmed(sound):
    loud = np.flatnonzero(abs(sound) > 0.01)
    return sound[loud[0] : loud[-1]]


def conversation(random):
    """Utterances and pauses over a room's noise, and where each utterance lies."""
    parts, spans = [], []
    for text in random.choice(SENTENCES, 6):
        parts += [silence(random.uniform(1.2, 3)), trimmed(speak(text))]
        end = sum(map(len, parts))
        spans.append((end - len(parts[-1]), end))
    sound = np.concatenate(parts)
    return sound + random.normal(0, 0.002, len(sound)).astype(np.float32), spans


def breath(random, seconds=0.6, level=0.01):
    noise = np.convolve(random.normal(size=round(seconds * RATE)), np.hanning(12), "same")
    return (level * noise / noise.std() * np.hanning(len(noise))).astype(np.float32)
