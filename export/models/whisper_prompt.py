"""Whisper's prompt, and the tokens that may follow at each position."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from ..checkpoint import Checkpoint
from ..errors import SkdeployError
from ..shapes import Array
from ..speech_languages import language_id
from ..speech_usage import Steering
from .settings import Settings
from .speech_layers import GENERATION, Greedy, generation_settings

# Finite, because an infinite logit is taken for a fault.
_RULED_OUT = -1e30


class Generation(Greedy, frozen=True):
    decoder_start_token_id: int
    no_timestamps_token_id: int | None = None
    prev_sot_token_id: int | None = None
    max_initial_timestamp_index: int | None = Field(default=None, ge=0)
    is_multilingual: bool = True
    lang_to_id: dict[str, int] = Field(default_factory=dict)
    task_to_id: dict[str, int] = Field(default_factory=dict)
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    forced_decoder_ids: tuple[tuple[int, int | None], ...] | None = None
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()


class Prompt:
    """Start, language, task, no timestamps. An English-only model has the first and the last."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._settings = settings = generation_settings(checkpoint, Generation)
        self._vocab_size = vocab_size
        named = settings.lang_to_id if settings.is_multilingual else {}
        self.languages = {name.strip("<|>"): token for name, token in named.items()}
        self.ids = (settings.decoder_start_token_id, *self._after_start(checkpoint))
        last_marker = settings.no_timestamps_token_id
        self.first_timestamp = None if last_marker is None else last_marker + 1
        for token in (*self.ids, *self.languages.values()):
            if token is not None and not 0 <= token < vocab_size:
                raise SkdeployError(
                    f"{checkpoint.file(GENERATION)} names the token {token}, but the model has "
                    f"only {vocab_size}. Check that both come from the same model."
                )

    def steering(self) -> Steering | None:
        settings, known = self._settings, range(self._vocab_size)
        if settings.no_timestamps_token_id is None:
            return None
        return Steering(
            # Older checkpoints do not name it, but every Whisper has it in the same place.
            previous=settings.prev_sot_token_id or settings.no_timestamps_token_id - 2,
            suppressed=tuple(x for x in settings.suppress_tokens if x in known),
            first_suppressed=tuple(x for x in settings.begin_suppress_tokens if x in known),
            latest_start=settings.max_initial_timestamp_index,
        )

    def penalties(self) -> Array:
        """[positions, vocabulary], to add to the logits. The last row serves all later positions.

        Within the prompt only its next token is allowed, or any language. So a decoder that is
        given just the start token detects the language and then completes the prompt itself.
        """
        allowed = [
            self._among(list(self.languages.values()) if token is None else [token])
            for token in self.ids[1:]
        ]
        text = ~self._among(self._settings.suppress_tokens)
        allowed += [text & ~self._among(self._settings.begin_suppress_tokens), text]
        return np.where(allowed, 0, _RULED_OUT).astype(np.float32)

    def _among(self, tokens: Sequence[int]) -> Array:
        return np.isin(np.arange(self._vocab_size), tokens)

    def _after_start(self, checkpoint: Checkpoint) -> list[int | None]:
        settings = self._settings
        ids = self._forced(checkpoint)
        if self.languages:
            # The newer `language` and `task` replace the forced ids altogether.
            given = [] if settings.language or settings.task else ids
            language, task, *_ = *given, None, None
            if settings.language:
                language = language_id(settings.language, self.languages)
            ids = [language, task or settings.task_to_id.get(settings.task or "transcribe")]
        if settings.no_timestamps_token_id not in (None, *ids):
            ids.append(settings.no_timestamps_token_id)
        if not ids or None in ids[1 if self.languages else 0 :]:
            raise SkdeployError(
                f"{checkpoint.file(GENERATION)} does not say how to prompt the model: it needs "
                "lang_to_id, task_to_id and no_timestamps_token_id. Copy that file from the "
                "Whisper model that this one was fine-tuned from."
            )
        return ids

    def _forced(self, checkpoint: Checkpoint) -> list[int | None]:
        forced = self._settings.forced_decoder_ids
        if forced is None:
            forced = checkpoint.settings(_Forced).forced_decoder_ids
        if [position for position, _ in forced] != list(range(1, len(forced) + 1)):
            raise SkdeployError(
                f"forced_decoder_ids in {checkpoint.folder} must give positions 1, 2, ... in turn."
            )
        return [token for _, token in forced]


class _Forced(Settings, frozen=True):
    forced_decoder_ids: tuple[tuple[int, int | None], ...] = ()
