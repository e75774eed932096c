"""What a transcription gives, as it goes and at the end."""

from dataclasses import dataclass, field
from typing import Literal

from .subtitles import SubtitleFormat, Subtitles

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Partial:
    """A guess at the piece that is being spoken. The next guess, or its tokens, replace it."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One piece of the audio, from one pause to another, or between two of Whisper's timestamps."""

    start_s: float
    end_s: float
    text: str
    language: str | None
    """The code that was given or detected; None for a model of one language."""
    prompt_ids: list[int]
    token_ids: list[int]
    """Ends with the stop token, if one was made. A timed segment has timestamps instead."""
    finish_reason: FinishReason


@dataclass(frozen=True, kw_only=True)
class Transcript:
    segments: list[Segment]
    audio_s: float
    first_token_s: float | None
    """From having the first piece of audio to its first token."""
    decode_tokens_per_s: float | None
    real_time_factor: float | None
    """The time spent on the device over the audio's length."""
    warnings: list[str] = field(default_factory=list)
    """What was wrong with the audio, such as a file that was cut short."""

    @property
    def text(self) -> str:
        """A line for each segment that has words."""
        return "\n".join(segment.text for segment in self.segments if segment.text)

    @property
    def token_ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.token_ids]

    @property
    def finish_reason(self) -> FinishReason:
        return "length" if any(x.finish_reason == "length" for x in self.segments) else "stop"

    def subtitles(self, format: SubtitleFormat = "srt") -> str:
        """Returns a subtitle file with a cue for each segment. Transcribe with `timestamps`."""
        writer = Subtitles(format)
        return writer.header + "".join(
            writer.cue(x.start_s, x.end_s, x.text) for x in self.segments
        )
