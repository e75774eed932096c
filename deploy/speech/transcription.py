"""Speech to text: audio is cut into pieces, and the device decodes each."""

import math
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from ...boards.protocol import Request
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.speech_languages import language_id
from ...export.speech_usage import SAMPLE_RATE, Usage
from ..bundles.bundle import refuse_if_rebuilt
from ..bundles.speech_details import Details
from ..device.deployment import Deployment
from ..device.listener import Listener
from ..device.runtime import GREEDY
from ..text.detokenizer import Detokenizer, Token
from ..text.tokenizer import Tokenizer
from ..transport.base import Closing
from .audio import Audio, Source
from .pieces import Cutter, Piece
from .steering import plan_steering
from .timestamps import split_spans
from .transcript import Partial, Segment, Transcript

PARTIAL_SAMPLES = 3 * SAMPLE_RATE // 10
"""The least new audio between two partial results."""
_SPARE_TOKENS = 8

Event = Partial | Token | Segment


@checked
def transcribe(
    deployment: Deployment,
    audio: Audio,
    *,
    language: str | None = None,
    max_tokens: int | None = None,
    threads: int | None = None,
    prompt: str | None = None,
    timestamps: bool = False,
) -> Transcript:
    """The text of a recording. The options are those of `Transcription`."""
    with Transcription(
        deployment,
        audio,
        language=language,
        max_tokens=max_tokens,
        partials=False,
        threads=threads,
        prompt=prompt,
        timestamps=timestamps,
    ) as transcription:
        return transcription.result()


def prompt_for(usage: Usage, language: str | None) -> list[int]:
    """The prompt as far as it is known. A model that must detect the language adds the rest."""
    prompt = list(usage.prompt)
    if language is not None and usage.languages:
        prompt[1] = language_id(language, usage.languages)
    elif language is not None and not _is_english(language):
        raise SkdeployError(
            f"This model has one language, so {language!r} cannot be chosen. Leave out "
            "--language, or build a multilingual model such as openai/whisper-tiny."
        )
    return [token for token in takewhile(lambda x: x is not None, prompt) if token is not None]


def _is_english(language: str) -> bool:
    try:
        return bool(language_id(language, {"en": 1}))
    except SkdeployError:
        return False


@lru_cache(maxsize=2)
def _load_tokenizer(folder: Path, bundle_id: str) -> Tokenizer:
    """The id tells a bundle from one that was built later in the same folder."""
    tokenizer = Tokenizer(folder)
    refuse_if_rebuilt(folder, bundle_id)
    return tokenizer


class Transcription(Closing):
    """Iterate over it for each piece's `Token`s and then its `Segment`. Closing stops the device.

    With `partials`, a streaming model gives `Partial`s too while live audio arrives.
    `max_tokens` bounds each piece; by default the piece's length does.
    Whisper reads `prompt` before each piece, and then prefers its words and spellings.

    With `timestamps`, segments are short enough for subtitles. Whisper times them itself, and gives
    no `Token`s, since it may take some back. Any other model's audio is cut at every pause.
    """

    @checked
    def __init__(
        self,
        deployment: Deployment,
        audio: Audio,
        *,
        language: str | None = None,
        max_tokens: int | None = None,
        partials: bool = True,
        threads: int | None = None,
        prompt: str | None = None,
        timestamps: bool = False,
    ) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise SkdeployError(f"max_tokens must be at least 1, not {max_tokens}.")
        bundle = deployment.bundle
        self._manifest, self._usage = bundle.manifest, Details.of(bundle).usage
        self._prompt = prompt_for(self._usage, language)
        self._max_tokens = max_tokens
        self._tokenizer = _load_tokenizer(bundle.folder, bundle.id)
        self._stamps = self._usage.timestamp_ids(self._manifest.vocab_size)
        self._timestamps = timestamps
        self._steer = plan_steering(
            deployment, self._usage, self._tokenizer, prompt or "", timestamps
        )
        self._listener = Listener(deployment, threads=threads)
        self._source = Source(audio)
        self._partials = partials and self._source.live and self._usage.reach is not None
        self._segments: list[Segment] = []
        self._samples = 0
        self._guessed_start: int | None = None
        self._busy_s = self._decoding_s = 0.0
        self._decode_steps = 0
        self._first_token_s: float | None = None
        self._failed = False
        self._events = self._run()

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def close(self) -> None:
        self._events.close()
        self._source.close()

    def result(self) -> Transcript:
        """Wait for the rest of the audio. After `close`, the segments that were finished."""
        for _ in self._events:
            pass
        if self._failed:
            raise SkdeployError("This transcription ended in an error, so it has no result.")
        seconds, decoding = self._samples / SAMPLE_RATE, self._decoding_s
        return Transcript(
            segments=self._segments,
            audio_s=seconds,
            first_token_s=self._first_token_s,
            decode_tokens_per_s=self._decode_steps / decoding if self._decode_steps else None,
            real_time_factor=self._busy_s / seconds if seconds else None,
            warnings=self._source.warnings,
        )

    def _run(self) -> Generator[Event, None, None]:
        try:
            with self._source, self._listener:
                yield from self._listen()
        except Exception:
            self._failed = True
            raise

    def _listen(self) -> Iterator[Event]:
        detects = len(self._prompt) < len(self._usage.prompt)
        cutter = Cutter(
            self._usage.max_samples,
            live=self._source.live or (self._timestamps and not self._stamps),
            at_long_pauses=detects,
            trims=self._timestamps,
        )
        guessed_at = 0
        for block in self._source:
            self._samples += len(block)
            for finished in cutter.add(block):
                yield from self._decode(finished)
            if not self._partials or self._source.behind:
                continue
            if self._samples - guessed_at >= PARTIAL_SAMPLES and (piece := cutter.unfinished()):
                guessed_at = self._samples
                yield self._guess(piece)
        for finished in cutter.finish():
            yield from self._decode(finished)

    def _whole_length(self, prompt: list[int]) -> int:
        """Returns the prompt's length once the model has added what it detects."""
        return len(prompt if self._steer else self._usage.prompt)

    def _request(self, piece: Piece, prompt: list[int]) -> Request:
        seconds = len(piece.samples) / SAMPLE_RATE
        tokens = self._max_tokens or _SPARE_TOKENS + math.ceil(
            seconds * self._usage.tokens_per_second
        )
        positions = min(self._whole_length(prompt) + tokens, self._manifest.max_positions)
        return Request(prompt, positions - len(prompt))

    def _is_text(self, token: int) -> bool:
        return token not in self._stamps and token not in self._manifest.stop_ids

    def _text_of(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(filter(self._is_text, ids)).strip()

    def _forget_other_piece(self, piece: Piece) -> None:
        """What the device heard for a guess may have turned out to be no speech."""
        if self._guessed_start not in (None, piece.start):
            self._listener.close()
        self._guessed_start = None

    def _guess(self, piece: Piece) -> Partial:
        self._forget_other_piece(piece)
        self._guessed_start = piece.start
        start = time.perf_counter()
        ids = self._listener.decode_so_far(piece.samples, self._request(piece, self._prompt))
        self._busy_s += time.perf_counter() - start
        return Partial(self._text_of(ids))

    def _decode(self, piece: Piece) -> Iterator[Event]:
        self._forget_other_piece(piece)
        start, prompt = time.perf_counter(), self._prompt
        if self._steer:
            prompt = self._steer.prompt(self._own_prompt(piece))
        if self._timestamps and self._stamps:
            return self._decode_timed(piece, prompt, start)
        return self._decode_plain(piece, prompt, start)

    def _own_prompt(self, piece: Piece) -> list[int]:
        """The language is detected first, because a vocabulary prompt must not sway it."""
        if len(self._prompt) == len(self._usage.prompt):
            return self._prompt
        language = self._listener.first_id(piece.samples, self._prompt)
        return [language if token is None else token for token in self._usage.prompt]

    def _tokens(self, piece: Piece, request: Request, start: float) -> Generator[int, None, None]:
        """Yields the ids that follow the request's prompt, and times those of the text."""
        skipped = self._whole_length(list(request.prompt)) - len(request.prompt)
        rules = self._steer.rules if self._steer else GREEDY
        times: list[float] = []
        with closing(self._listener.decode(piece.samples, request, rules)) as tokens:
            for index, token in enumerate(tokens):
                if index >= skipped:
                    times.append(time.perf_counter() - start)
                yield token
        if not times:
            raise SkdeployError("The model stopped before its first token of text.")
        self._first_token_s = self._first_token_s or times[0]
        self._busy_s += times[-1]
        self._decoding_s += times[-1] - times[0]
        self._decode_steps += len(times) - 1

    def _decode_plain(self, piece: Piece, prompt: list[int], start: float) -> Iterator[Event]:
        request, detokenizer = self._request(piece, prompt), Detokenizer(self._tokenizer)
        ids, given = list(prompt), self._whole_length(prompt)
        text, shown = "", 0
        with closing(self._tokens(piece, request, start)) as tokens:
            for token in tokens:
                ids.append(token)
                if len(ids) <= given:
                    continue
                text += detokenizer.add(token) if self._is_text(token) else ""
                is_last = len(ids) == len(prompt) + request.max_tokens
                if is_last or token in self._manifest.stop_ids:
                    text += detokenizer.finish()
                # Spaces are held back, so that the tokens' texts add up to the segment's.
                yield Token(token, text.strip()[shown:])
                shown = len(text.strip())
        is_cut = ids[-1] not in self._manifest.stop_ids
        ends = piece.start, piece.start + len(piece.samples)
        yield self._add_segment(ends, ids[:given], ids[given:], text.strip(), is_cut)

    def _decode_timed(self, first: Piece, prompt: list[int], start: float) -> Iterator[Event]:
        piece: Piece | None = first
        while piece:
            ids = list(self._tokens(piece, self._request(piece, prompt), start))
            has_stopped = ids[-1] in self._manifest.stop_ids
            spans, resume = split_spans(ids[:-1] if has_stopped else ids, self._stamps)
            # Whisper's times may pass the end of what it heard, but must not reach the next piece.
            limit = self._usage.max_samples if piece.is_last else len(piece.samples)
            for span in spans:
                end = span.end or len(piece.samples)
                ends = piece.start + min(span.start, limit), piece.start + min(end, limit)
                is_cut = span is spans[-1] and not has_stopped and resume is None
                yield self._add_segment(ends, prompt, span.ids, self._text_of(span.ids), is_cut)
            piece, start = piece.rest(resume) if resume else None, time.perf_counter()

    def _add_segment(
        self, ends: tuple[int, int], prompt: list[int], ids: Sequence[int], text: str, is_cut: bool
    ) -> Segment:
        languages = (code for code, token in self._usage.languages.items() if token in prompt)
        segment = Segment(
            start_s=ends[0] / SAMPLE_RATE,
            end_s=ends[1] / SAMPLE_RATE,
            text=text,
            language=next(languages, None),
            prompt_ids=prompt,
            token_ids=list(ids),
            finish_reason="length" if is_cut else "stop",
        )
        self._segments.append(segment)
        return segment
