"""SubRip and WebVTT subtitles. boards/runtime/program/subtitles.c writes the same on a board."""

import html
import re
from typing import Literal

from ...export.errors import SkdeployError

SubtitleFormat = Literal["srt", "vtt"]


class Subtitles:
    """Numbers the cues of one file."""

    def __init__(self, format: SubtitleFormat) -> None:
        if format not in ("srt", "vtt"):
            raise SkdeployError(f"Subtitles are 'srt' or 'vtt', not {format!r}.")
        self._is_srt, self._count = format == "srt", 0
        self.header = "" if self._is_srt else "WEBVTT\n\n"

    def cue(self, start_s: float, end_s: float, text: str) -> str:
        """Returns nothing for no text."""
        if not text:
            return ""
        self._count += 1
        times = f"{self._time(start_s)} --> {self._time(end_s)}"
        line = re.sub(r"[\x00-\x1f]", " ", text)  # A blank line would end the cue.
        if self._is_srt:
            return f"{self._count}\n{times}\n{line}\n\n"
        return f"{times}\n{html.escape(line, quote=False)}\n\n"

    def _time(self, seconds: float) -> str:
        whole, ms = divmod(int(seconds * 1000 + 0.5), 1000)
        point = "," if self._is_srt else "."
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{ms:03}"
