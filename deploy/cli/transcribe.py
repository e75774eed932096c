"""What `skdeploy run --audio` prints."""

import shutil
import sys
from dataclasses import asdict
from typing import Any

from rich.cells import cell_len

from ...export.errors import SkdeployError
from ..device.deployment import Deployment
from ..speech.transcript import Partial, Segment, Transcript
from ..speech.transcription import Event, Transcription
from ..text.detokenizer import Token
from .common import for_stdout, note, print_json

_CLEAR_LINE, _DIM, _PLAIN = "\x1b[K", "\x1b[2m", "\x1b[0m"


def run_audio(
    deployment: Deployment,
    audio: str,
    *,
    language: str | None,
    stream: bool,
    as_json: bool,
    max_tokens: int | None,
    threads: int | None,
) -> None:
    """`audio` is a path, or `-` for stdin."""
    if audio == "-" and sys.stdin is None:
        raise SkdeployError("stdin is closed, so `--audio -` has nothing to read.")
    show = _show_json if as_json else _TextDisplay().show
    with Transcription(
        deployment,
        sys.stdin.buffer if audio == "-" else audio,
        language=language,
        max_tokens=max_tokens,
        partials=stream,
        threads=threads,
    ) as transcription:
        try:
            for event in transcription:
                if stream:
                    show(event)
                elif isinstance(event, Segment) and event.text and not as_json:
                    # Whole lines need not wait: live audio ends only with Ctrl-C.
                    print(for_stdout(event.text), flush=True)
                if isinstance(event, Segment) and not max_tokens:
                    _note_if_cut_off(event)
        except KeyboardInterrupt:
            transcription.close()
            if as_json:
                print_json(_as_json(transcription.result()))
            raise
        transcript = transcription.result()
    if as_json:
        print_json(_as_json(transcript))
    elif not transcript.segments:
        note(f"No speech was heard in {transcript.audio_s:.1f} s of audio.")
    else:
        speed = transcript.real_time_factor
        note(f"{transcript.audio_s:.1f} s of audio, real-time factor {speed:.3f}")


def _note_if_cut_off(segment: Segment) -> None:
    if segment.finish_reason == "length":
        note(
            f"The text for {segment.start_s:.1f} to {segment.end_s:.1f} s was cut off: it is "
            "longer than speech can be, and may repeat. --max-tokens sets the limit."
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
