"""What `skdeploy run --audio` prints."""

import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from rich.cells import cell_len

from ...export.errors import SkdeployError
from ..device.deployment import Deployment
from ..device.failures import RunnerError
from ..speech.subtitles import SubtitleFormat, Subtitles
from ..speech.transcript import Partial, Segment, Transcript
from ..speech.transcription import Event, Transcription
from ..text.detokenizer import Token
from ..transport import LinkError
from .common import for_stdout, note, print_json

_CLEAR_LINE, _DIM, _PLAIN = "\x1b[K", "\x1b[2m", "\x1b[0m"


def run_audio(
    deployment: Deployment,
    recordings: Sequence[str],
    *,
    subtitles: SubtitleFormat | None,
    stream: bool,
    as_json: bool,
    **options: Any,
) -> bool:
    """Transcribes each path, or stdin for `-`. Returns False if one of several could not be.

    The options are those of `Transcription`.
    """
    options |= {"partials": stream, "timestamps": subtitles is not None}
    if not recordings[1:]:
        _run_one(deployment, recordings[0], options, subtitles, stream, as_json)
        return True
    Transcription(deployment, np.zeros(0), **options).close()  # A wrong option is told only once.
    is_well = True
    for index, audio in enumerate(recordings):
        if not as_json:
            print(for_stdout("\n" * bool(index) + f"==> {audio} <=="), flush=True)
        try:
            _run_one(deployment, audio, options, subtitles, stream, as_json)
        except (LinkError, RunnerError):
            raise
        except SkdeployError as error:
            is_well = False
            note(f"error: {error}")
            if as_json:
                print_json({"error": str(error), "audio": audio})
    return is_well


def _run_one(
    deployment: Deployment,
    audio: str,
    options: Mapping[str, Any],
    subtitles: SubtitleFormat | None,
    stream: bool,
    as_json: bool,
) -> None:
    if audio == "-" and sys.__stdin__ is None:
        raise SkdeployError("stdin is closed, so `--audio -` has nothing to read.")
    source = sys.stdin.buffer if audio == "-" else audio
    with Transcription(deployment, source, **options) as transcription:
        show = _choose_display(subtitles, stream, as_json)
        try:
            for event in transcription:
                show(event)
                if isinstance(event, Segment):
                    _note_if_cut_off(event, options["max_tokens"])
        except KeyboardInterrupt:
            transcription.close()
            if as_json:
                print_json(_as_json(transcription.result()) | {"audio": audio})
            raise
        transcript = transcription.result()
    for warning in transcript.warnings:
        note(f"warning: {warning}")
    if as_json:
        print_json(_as_json(transcript) | {"audio": audio})
    elif not transcript.segments:
        note(f"No speech was heard in {transcript.audio_s:.1f} s of audio.")
    else:
        speed = transcript.real_time_factor
        note(f"{transcript.audio_s:.1f} s of audio, real-time factor {speed:.3f}")


def _choose_display(
    subtitles: SubtitleFormat | None, stream: bool, as_json: bool
) -> Callable[[Event], None]:
    if as_json:
        return _show_json if stream else lambda event: None
    if subtitles:
        writer = Subtitles(subtitles)
        print(writer.header, end="", flush=True)
        return partial(_show_cue, writer)
    return _TextDisplay().show if stream else _show_line


def _show_cue(writer: Subtitles, event: Event) -> None:
    if isinstance(event, Segment):
        print(for_stdout(writer.cue(event.start_s, event.end_s, event.text)), end="", flush=True)


def _show_line(event: Event) -> None:
    """Whole lines need not wait: live audio ends only with Ctrl-C."""
    if isinstance(event, Segment) and event.text:
        print(for_stdout(event.text), flush=True)


def _note_if_cut_off(segment: Segment, max_tokens: int | None) -> None:
    if segment.finish_reason == "length":
        cause = "" if max_tokens else ": it is longer than speech can be, and may repeat"
        note(
            f"The text for {segment.start_s:.1f} to {segment.end_s:.1f} s was cut off{cause}. "
            "--max-tokens sets the limit."
        )


def _as_json(transcript: Transcript) -> dict[str, Any]:
    first = transcript.segments[0] if transcript.segments else None
    return {
        "prompt_ids": first.prompt_ids if first else [],
        "token_ids": transcript.token_ids,
        "text": transcript.text,
        "finish_reason": transcript.finish_reason,
        "language": first.language if first else None,
        "prefill_tokens_per_s": None,
        **asdict(transcript),
    }


def _show_json(event: Event) -> None:
    if isinstance(event, Token):
        print_json({"token_id": event.id, "text": event.text})
    elif isinstance(event, Partial):
        print_json({"partial": event.text})
    else:
        print_json({"segment": asdict(event)})


class _TextDisplay:
    """Tokens go to stdout, a line for each segment. Guesses go to stderr, since they change."""

    def __init__(self) -> None:
        self._in_place = sys.stderr.isatty()
        self._guess = ""

    def show(self, event: Event) -> None:
        if isinstance(event, Partial):
            self._show_guess(event.text)
            return
        self._show_guess("")
        if isinstance(event, Token):
            print(for_stdout(event.text), end="", flush=True)
        elif event.text:
            print(flush=True)

    def _show_guess(self, text: str) -> None:
        text = "".join(filter(str.isprintable, text))
        if text == self._guess:
            return
        self._guess = text
        if self._in_place:
            # A line that wrapped could not be erased, so only its end is shown.
            while cell_len(text) >= shutil.get_terminal_size().columns:
                text = text[1:]
            print(f"\r{_CLEAR_LINE}{_DIM}{text}{_PLAIN}", end="", file=sys.stderr, flush=True)
        elif text:
            note(f"... {text}")
