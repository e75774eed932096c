"""Audio from a file, a pipe or an array, as blocks of mono samples at 16 kHz."""

import io
import os
import queue
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from ...boards.speech_protocol import LOUDEST
from ...export.errors import SkdeployError
from ...export.speech_usage import SAMPLE_RATE
from ..transport.base import Closing
from .channels import mixed
from .containers import REPAIR, Container
from .pcm import Pipe, Samples, sniff, wav_layout

Audio = str | Path | IO[bytes] | NDArray[np.floating] | Iterable[NDArray[np.floating]]
"""A file; a binary stream; 16 kHz mono samples from -1 to 1; or such blocks as they are heard."""

_BLOCK_FRAMES = 1 << 14
_RATES = range(1000, 768_001)
_MOST_WAITING_SAMPLES = 60 * SAMPLE_RATE
_CONVERT = "WAV, FLAC, OGG and MP3 can be read. Convert others with `ffmpeg -i INPUT output.wav`."


class Source(Closing):
    """Iterate over it for the blocks. Audio that is still being made is read in the background."""

    def __init__(self, audio: Audio) -> None:
        self.live = False
        """The audio comes as it is made, not as fast as it is asked for."""
        self.warnings: list[str] = []
        self._resources = ExitStack()
        self._waiting: queue.SimpleQueue[Samples | Exception | None] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._waiting_samples = 0
        self._closed = False
        try:
            self._blocks = self._open(audio)
        except BaseException:
            self.close()
            raise

    @property
    def behind(self) -> bool:
        """More has arrived than has been taken."""
        return not self._waiting.empty()

    def __iter__(self) -> Iterator[Samples]:
        if not self.live:
            yield from self._blocks
            return
        # A recorder drops audio when its pipe is full, which takes two seconds.
        threading.Thread(target=self._read_ahead, daemon=True).start()
        while (block := self._waiting.get()) is not None:
            if isinstance(block, Exception):
                raise block
            with self._room:
                self._waiting_samples -= len(block)
                self._room.notify()
            yield block

    def close(self) -> None:
        with self._room:
            self._closed = True
            self._room.notify()
        self._resources.close()

    def _read_ahead(self) -> None:
        try:
            for block in self._blocks:
                with self._room:
                    self._waiting_samples += len(block)
                    self._waiting.put(block)
                    while self._waiting_samples > _MOST_WAITING_SAMPLES and not self._closed:
                        self._room.wait()
                    if self._closed:
                        return
        except Exception as error:  # Raised again by the thread that iterates.
            self._waiting.put(error)
        self._waiting.put(None)

    def _open(self, audio: Audio) -> Iterator[Samples]:
        if isinstance(audio, str | Path):
            return self._open_path(Path(audio).expanduser())
        if isinstance(audio, io.TextIOBase):
            raise SkdeployError("The audio stream is in text mode. Use 'rb', or sys.stdin.buffer.")
        if hasattr(audio, "read"):  # tempfile's files are not an IOBase.
            return self._open_stream(cast(IO[bytes], audio), "The audio stream")
        if isinstance(audio, np.ndarray):
            return iter([_checked_array(audio)])
        self.live = True
        # A recorder may fill the same array again while this block waits its turn.
        return (_checked_array(block).copy() for block in audio)

    def _open_path(self, path: Path) -> Iterator[Samples]:
        try:
            file = self._resources.enter_context(path.open("rb", buffering=0))
        except OSError as error:
            raise SkdeployError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        if not path.is_file():
            return self._open_stream(file, str(path))
        if not path.stat().st_size:
            raise SkdeployError(f"{path} is empty. Record it again.")
        if path.suffix.lower() in (".raw", ".pcm"):
            return self._open_stream(file, str(path))
        return _read_stored(file, str(path), self.warnings)

    def _open_stream(self, stream: IO[bytes], name: str) -> Iterator[Samples]:
        if stream.isatty():
            raise SkdeployError(
                "No audio is piped in. Try: arecord -f S16_LE -r 16000 | skdeploy run --audio -"
            )
        self.live = not _is_stored(stream)
        return _read_stream(Pipe(stream, live=self.live), name, self.warnings)


def _is_stored(stream: IO[bytes]) -> bool:
    try:
        return stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except OSError:
        return stream.seekable()


def _checked_array(block: object) -> Samples:
    if not isinstance(block, np.ndarray) or block.ndim != 1 or block.dtype.kind != "f":
        found = (
            f"{block.dtype}{list(block.shape)}" if isinstance(block, np.ndarray) else type(block)
        )
        raise SkdeployError(
            f"Samples must be a vector of floats from -1 to 1, at 16 kHz, not {found}."
        )
    return _in_range(block.astype(np.float32, copy=False), "The audio")


def _in_range(block: Samples, name: str) -> Samples:
    peak = max(block.max(initial=0), -block.min(initial=0))
    if not np.isfinite(peak):
        raise SkdeployError(f"{name} holds samples that are NaN or infinite, so it is damaged.")
    if peak > LOUDEST:
        raise SkdeployError(
            f"{name} has a sample of size {peak:.0f}, but floats must be from -1 to 1. "
            "Divide 16-bit values by 32768."
        )
    return block


def _read_stream(pipe: Pipe, name: str, warnings: list[str]) -> Iterator[Samples]:
    if layout := sniff(pipe, name):
        yield from _converted(layout.blocks(pipe, name, warnings), layout.rate, name)
        return
    # A compressed format needs a file that can be sought in.
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(pipe, file)
        file.seek(0)
        yield from _read_file(file, name, warnings)


def _read_stored(file: IO[bytes], name: str, warnings: list[str]) -> Iterator[Samples]:
    # libsndfile finds nothing in a WAV whose recorder never went back to write its length.
    if layout := wav_layout(pipe := Pipe(file)):
        return _converted(layout.blocks(pipe, name, warnings), layout.rate, name)
    file.seek(0)
    return _read_file(file, name, warnings)


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Else every read ends in a seek, which upsets MP3, and FLAC of unknown length."""
        return False


def _read_file(file: IO[bytes], name: str, warnings: list[str]) -> Iterator[Samples]:
    try:
        sound = _Sound(file.fileno(), closefd=False)
    except soundfile.LibsndfileError as error:
        raise SkdeployError(
            f"{name} is not audio in a known format: {error.error_string} {_CONVERT}"
        ) from error
    with sound:
        blocks = _file_blocks(sound, Container(file, name), warnings)
        yield from _converted(blocks, sound.samplerate, name)


def _file_blocks(
    sound: soundfile.SoundFile, container: Container, warnings: list[str]
) -> Iterator[Samples]:
    """Reads to the end of the data: an MP3's or a streamed file's stated length may be wrong."""
    frames, rate = 0, sound.samplerate
    # Asked for more than it has, a FLAC's decoder would take a tag for damage.
    end = sound.frames if sound.format == "FLAC" and container.ends_with_tag else sys.maxsize
    try:
        while len(block := sound.read(min(_BLOCK_FRAMES, end - frames), "float32", always_2d=True)):
            frames += len(block)
            yield block
    except soundfile.LibsndfileError as error:
        raise SkdeployError(
            f"{container.name} is damaged after {frames / rate:.1f} s: {error.error_string} "
            + REPAIR
        ) from error
    warnings += container.check(sound.format, frames / rate, sound.frames / rate)


def _converted(blocks: Iterable[Samples], rate: int, name: str) -> Iterator[Samples]:
    """From [frames, channels] at `rate`."""
    if rate not in _RATES:
        raise SkdeployError(f"{name} claims {rate} samples a second, so its header is damaged.")
    mono = (_in_range(block, name) for block in mixed(blocks))
    if rate == SAMPLE_RATE:
        yield from mono
        return
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
    yield from map(resampler.resample_chunk, mono)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
