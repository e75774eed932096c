"""Uncompressed audio as it comes: raw 16 kHz 16-bit PCM, or WAV that is still being written."""

import io
import os
import re
import select
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

import numpy as np
import soundfile
from numpy.typing import NDArray

from ...export.errors import SkdeployError
from ...export.speech_usage import SAMPLE_RATE
from .formats import has_known_format

Samples = NDArray[np.float32]

_READ_BYTES = 1 << 16
_SNIFFED_BYTES = 1 << 11
_LONGEST_HEADER = 1 << 20
# Recorders cannot go back in a pipe to write the length, so they claim none, or about 2 GiB.
TRUSTED_LENGTHS = range(1, 0x7F00_0000)
LONGEST_END_TAG = 1 << 12
"""More bytes than this after a recording's stated end are taken for lost audio."""
_WAV = re.compile(rb"(?:RIFF|RF64)....WAVE", re.DOTALL)
_WAV_BYTES = 12
_UNFINISHED_WAV = re.compile(
    rb"(?:R|RIF?|RF6?|(?:RIFF|RF64)(?:.{0,4}|....(?:W|WA|WAV)))\Z", re.DOTALL
)
_CHUNK = re.compile(rb"(\w[\w ]{3})(....)", re.DOTALL)
_SAMPLE_BYTES = {
    **{"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2},
    **{"PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8},
}
_TEXT = re.compile(rb"[\t\n\r -~\x80-\xf4]{16,}")


class Pipe:
    """Gives what has arrived without waiting for more, and can look ahead."""

    def __init__(self, stream: IO[bytes], *, live: bool = False) -> None:
        self._ahead = b""
        self._read_stream: Callable[[int], bytes | None] = getattr(stream, "read1", stream.read)
        raw = getattr(stream, "raw", stream)
        self._file = raw.fileno() if live and isinstance(raw, io.FileIO) else None

    def peek(self, count: int) -> bytes:
        """The next `count` bytes; fewer only at the end."""
        while len(self._ahead) < count and (more := self._receive()):
            self._ahead += more
        return self._ahead[:count]

    def read(self, most: int = _READ_BYTES, /) -> bytes:
        self.peek(1)
        data, self._ahead = self._ahead[:most], self._ahead[most:]
        return data

    def read_until_wav(self) -> bytes:
        """What has arrived, up to the header of another WAV. Nothing there, or at the end."""
        self.peek(1)
        if _UNFINISHED_WAV.match(self._ahead):
            self.peek(_WAV_BYTES)
        last = max(len(self._ahead) - _WAV_BYTES, 1)
        found = _WAV.search(self._ahead) or _UNFINISHED_WAV.search(self._ahead, last)
        return self.read(found.start() if found else len(self._ahead))

    def _receive(self) -> bytes:
        if self._file is not None:
            # A thread that waits in stdin's buffered reader would abort Python's exit.
            waiting = select.poll()
            waiting.register(self._file, select.POLLIN)
            waiting.poll()
        data = self._read_stream(_READ_BYTES)
        if data is None:
            raise SkdeployError("The audio stream does not wait for audio. Make it a blocking one.")
        if self._file is not None and len(data) < _READ_BYTES:  # Its buffer is now empty.
            self._read_stream = partial(os.read, self._file)
        return data


@dataclass(frozen=True)
class Layout:
    rate: int = SAMPLE_RATE
    channels: int = 1
    subtype: str = "PCM_16"
    length: int | None = None
    """In bytes; None for all that comes."""

    def blocks(self, pipe: Pipe, name: str, warnings: list[str]) -> Iterator[Samples]:
        """[frames, channels], as they arrive.

        Sound of no stated length ends at another header. arecord writes one after every 2 GiB.
        """
        part = self
        yield from part._own_blocks(pipe, name, warnings)
        while part.length is None and pipe.peek(1):
            following = wav_layout(pipe)
            if not following or replace(following, length=self.length) != self:
                raise SkdeployError(
                    f"{name} is several files joined, whose formats differ. "
                    "Give them one at a time."
                )
            part = following
            yield from part._own_blocks(pipe, name, warnings)

    def _own_blocks(self, pipe: Pipe, name: str, warnings: list[str]) -> Iterator[Samples]:
        frame, count = self.channels * _SAMPLE_BYTES[self.subtype], 0
        data = b""
        while more := self._read(pipe, count):
            count, data = count + len(more), data + more
            whole = len(data) - len(data) % frame
            if whole:
                yield self._decode(data[:whole])
            data = data[whole:]
        if self.length and count // frame < self.length // frame:
            warnings.append(
                f"The audio ends after {count // frame / self.rate:.1f} s, but its header gives "
                f"{self.length // frame / self.rate:.1f} s, so it was cut short."
            )
        if self.length and _holds_more_sound(pipe, padding=self.length % 2):
            raise SkdeployError(
                f"{name} goes on past the {self.length / frame / self.rate:.1f} s that its header "
                "gives: it is several files joined, or its recorder was interrupted. "
                "Repair it with `ffmpeg -ignore_length 1 -i INPUT output.wav`."
            )

    def _read(self, pipe: Pipe, count: int) -> bytes:
        if self.length is None:
            return pipe.read_until_wav()
        return pipe.read(min(self.length - count, _READ_BYTES)) if count < self.length else b""

    def _decode(self, data: bytes) -> Samples:
        layout = self.rate, self.channels, self.subtype, "LITTLE", "RAW"
        with soundfile.SoundFile(io.BytesIO(data), "r", *layout) as sound:
            return np.asarray(sound.read(dtype="float32", always_2d=True))


def _holds_more_sound(pipe: Pipe, *, padding: int) -> bool:
    """Whether more than chunks and tags follow a WAV's data."""
    pipe.read(padding if pipe.peek(1) == b"\0" else 0)
    while chunk := _CHUNK.match(pipe.peek(8)):
        if chunk[1] in (b"RIFF", b"RF64", b"data"):
            return True
        size = int.from_bytes(chunk[2], "little")
        left = 8 + size + size % 2
        while left and (skipped := len(pipe.read(left))):
            left -= skipped
        if left > 1:  # Samples that happened to look like a chunk.
            return size - left > LONGEST_END_TAG
    return len(pipe.peek(LONGEST_END_TAG + 1)) > LONGEST_END_TAG


def sniff(pipe: Pipe, name: str) -> Layout | None:
    """Reads past any header. None, with nothing read, for a format that needs a real file."""
    if layout := wav_layout(pipe):
        return layout
    start = pipe.peek(_SNIFFED_BYTES)
    if has_known_format(start):
        return None
    if _TEXT.fullmatch(start) and b" " in start:
        raise SkdeployError(f"{name} is text, not audio. Pipe in WAV, or 16 kHz 16-bit mono PCM.")
    return Layout()


def wav_layout(pipe: Pipe) -> Layout | None:
    """Reads past the header of an uncompressed WAV. None, with nothing read, for anything else."""
    end, long_length = _WAV_BYTES, 0
    if not _WAV.match(pipe.peek(end)):
        return None
    while end < _LONGEST_HEADER and len(chunk := pipe.peek(end + 8)[end:]) == 8:
        end, size = end + 8, int.from_bytes(chunk[4:], "little")
        if chunk[:4] == b"ds64":  # RF64 keeps its length here.
            long_length = int.from_bytes(pipe.peek(end + 16)[end + 8 :], "little", signed=True)
        if chunk[:4] == b"data":
            sound = _describe(pipe.peek(end) + bytes(_SNIFFED_BYTES))
            if sound is None or sound.subtype not in _SAMPLE_BYTES:
                return None
            pipe.read(end)
            length = size if size in TRUSTED_LENGTHS else None
            if size == 0xFFFF_FFFF and long_length > 0:
                length = long_length
            return Layout(sound.rate, sound.channels, sound.subtype, length)
        end += size + size % 2
    return None


def _describe(start: bytes) -> Layout | None:
    try:
        with soundfile.SoundFile(io.BytesIO(start)) as sound:
            return Layout(sound.samplerate, sound.channels, sound.subtype)
    except soundfile.LibsndfileError:
        return None
