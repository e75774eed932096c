"""Finds the audio that libsndfile leaves out without a word, from a file's own framing."""

import os
import re
import struct
import zlib
from typing import IO

from ...export.errors import SkdeployError
from .pcm import LONGEST_END_TAG, TRUSTED_LENGTHS

REPAIR = "Repair it with `ffmpeg -i INPUT output.wav`."

# Where each kind of header gives sizes, and what to add to them for the whole file's.
_SIZES = {
    b"RIFF": ("<4xI", 8),
    b"RIFX": (">4xI", 8),
    b"FORM": (">4xI", 8),
    b"riff": ("<16xQ", 0),
    b".snd": (">4xII", 0),
}
_UNKNOWN_S = 2**36
"""libsndfile gives a FLAC of unknown length more seconds than this."""
_CAF_CHUNK = struct.Struct(">4sq")
_OGG_PAGE = struct.Struct("<4sxBq4xIIB")
_FIRST_PAGE, _LAST_PAGE = 2, 4
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MP3_COUNT = re.compile(rb"\xff[\xe0-\xff].{11,36}(?:Xing|Info)\0\0\0", re.DOTALL)
"""The first frame of an MP3 that states its length. Any other's is only estimated."""
_MOST_PADDING_FRAMES = 4
_ESTIMATE_ERROR = 0.001
"""Even at a constant rate, an MP3's frames differ by a byte."""
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_FLAC_READ_AHEAD = 1 << 16
_ID3V1_BYTES = 128


class Container:
    """Reads at offsets, so that the decoder keeps its place in the file."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name = file.fileno(), name
        self._size = os.fstat(self._file).st_size
        self._magic = self._read(0, 4)

    @property
    def ends_with_tag(self) -> bool:
        return self._read(max(self._size - _ID3V1_BYTES, 0), 3) == b"TAG"

    def check(self, format: str, heard_s: float, stated_s: float) -> list[str]:
        """Call it once the decoder has finished. Returns a warning if the file was cut short.

        Raises if the file holds sound that was not decoded.
        """
        unread = self._size - os.lseek(self._file, 0, os.SEEK_CUR)
        if format == "OGG":
            is_short, has_more = self._ogg_ends()
        elif format == "MP3":
            is_short = heard_s < stated_s and self._is_counted_mp3()
            tail = self._read(self._size - unread, LONGEST_END_TAG + 1)
            # Decoding stops at the estimate, and a tail as short as a tag can hold seconds.
            frames = tail.count(tail[:2]) if tail.startswith(b"\xff") else 0
            is_joined = len(tail) > LONGEST_END_TAG or bool(_MP3_COUNT.search(tail))
            is_misjudged = frames > _MOST_PADDING_FRAMES and unread > _ESTIMATE_ERROR * self._size
            has_more = is_joined or is_misjudged
        elif format == "FLAC":
            is_short = heard_s < stated_s < _UNKNOWN_S
            start = max(self._size - _FLAC_READ_AHEAD, self._after_id3(0) + 1)
            is_joined = bool(_FLAC_START.search(self._read(start, _FLAC_READ_AHEAD)))
            has_more = is_joined or unread > LONGEST_END_TAG
        elif end := self._stated_size():
            is_short = end > self._size + 1
            has_more = self._holds_sound_after(end)
        else:
            is_short, has_more = False, not heard_s and unread > LONGEST_END_TAG
        if has_more:
            raise SkdeployError(
                f"{self.name} goes on past the {heard_s:.1f} s that its header gives: it is "
                f"several files joined, or was written to a pipe. {REPAIR}"
            )
        if not is_short:
            return []
        return [f"The audio ends after {heard_s:.1f} s, and its file seems to be cut short."]

    def _read(self, offset: int, count: int) -> bytes:
        return os.pread(self._file, count, offset) if offset < self._size else b""

    def _holds_sound_after(self, end: int) -> bool:
        tail = self._read(self._after_id3(end), LONGEST_END_TAG + 1)
        return len(tail) > LONGEST_END_TAG or self._magic in tail[: _ID3V1_BYTES + 5]

    def _after_id3(self, offset: int) -> int:
        """Returns where the tag at `offset` ends, which may hold a picture; or else `offset`."""
        if not (tag := self._read(offset, 10)).startswith(b"ID3"):
            return offset
        return offset + 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1]))

    def _stated_size(self) -> int | None:
        if self._magic == b"caff":
            return self._caf_size()
        if self._magic not in _SIZES:
            return None
        layout, extra = _SIZES[self._magic]
        sizes = struct.unpack_from(layout, self._read(0, 24).ljust(24, b"\0"))
        return sum(sizes) + extra if sizes[-1] in TRUSTED_LENGTHS else None

    def _caf_size(self) -> int | None:
        end = 8
        while len(header := self._read(end, _CAF_CHUNK.size)) == _CAF_CHUNK.size:
            kind, size = _CAF_CHUNK.unpack(header)
            if kind.startswith((*_SIZES, self._magic, b"TAG", b"ID3")) or not kind[:1].isalpha():
                break
            if size < 0:
                return None
            end += _CAF_CHUNK.size + size
        return end

    def _is_counted_mp3(self) -> bool:
        return bool(_MP3_COUNT.search(self._read(self._after_id3(0), 64)))

    def _ogg_ends(self) -> tuple[bool, bool]:
        """Returns whether the last page is missing, and whether another stream follows."""
        offset, expected = 0, None
        while len(header := self._read(offset, _OGG_PAGE.size)) == _OGG_PAGE.size:
            magic, flags, position, number, checksum, count = _OGG_PAGE.unpack(header)
            sizes = self._read(offset + len(header), count)
            size = len(header) + count + sum(sizes)
            if magic.startswith(b"TAG") or (magic == self._magic and offset + size > self._size):
                break
            if offset and magic == self._magic and flags & _FIRST_PAGE:
                return False, True
            is_next = magic == self._magic and expected in (None, number)
            if not is_next or _ogg_checksum(self._read(offset, size)) != checksum:
                raise SkdeployError(f"{self.name} is damaged at byte {offset}. {REPAIR}")
            # A recording of a broadcast skips from its headers to a later page.
            offset, expected = offset + size, number + 1 if position > 0 else None
            if flags & _LAST_PAGE:
                return False, self._holds_sound_after(offset)
        return True, False


def _ogg_checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order, over a page that lacks it."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    return int(f"{zlib.crc32(mirrored, 0xFFFF_FFFF) ^ 0xFFFF_FFFF:032b}"[::-1], 2)
