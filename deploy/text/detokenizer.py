"""Text from a stream of ids, in whole characters."""

from collections.abc import Sequence
from dataclasses import dataclass

from .tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


@dataclass(frozen=True)
class Alternative:
    id: int
    text: str
    logprob: float


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    """What this token adds to the reply's text: nothing for half a character or a tool call."""
    is_reasoning: bool = False
    logprob: float | None = None
    """With `logprobs`: the model's own, before any penalty, temperature or schema."""
    alternatives: tuple[Alternative, ...] = ()
    """The likeliest tokens at this place, likeliest first."""


class Detokenizer:
    """A token's text can depend on its neighbour (a leading space) or be part of a character.

    So each token is decoded after the last ones shown, and unfinished characters are held back.
    """

    def __init__(self, tokenizer: Tokenizer, shown: Sequence[int] = ()) -> None:
        """`shown` is the last ids of a text that this goes on from."""
        self._tokenizer = tokenizer
        self._shown = list(shown)
        self._held: list[int] = []

    def add(self, token_id: int) -> str:
        """The text that this token completes; it may be empty."""
        if self._tokenizer.is_hidden(token_id):
            return ""
        self._held.append(token_id)
        text = self._text_of(self._held)
        if text and not text.endswith(_REPLACEMENT):
            self._shown, self._held = self._held, []
            return text
        # Earlier tokens can no longer join an unfinished character, and need not wait for it.
        early, late = self._held[: 1 - _LONGEST_CHARACTER], self._held[1 - _LONGEST_CHARACTER :]
        if not early or not text.startswith(settled := self._text_of(early)):
            return ""
        self._shown, self._held = early, late
        return settled

    def finish(self) -> str:
        """What is still held back; bytes that make no character come out as U+FFFD."""
        text, self._held = self._text_of(self._held), []
        return text

    def _text_of(self, ids: list[int]) -> str:
        before = self._tokenizer.decode(self._shown)
        after = self._tokenizer.decode(self._shown + ids)
        if after.startswith(before):
            return after[len(before) :]
        # A byte-fallback decoder spoils a whole run of bytes for one that is out of place.
        return self._tokenizer.decode(ids)
