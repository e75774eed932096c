"""Text from a stream of ids, in whole characters."""

from dataclasses import dataclass

from .tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    """What this token adds to the reply's text: nothing for half a character or a tool call."""


class Detokenizer:
    """A token's text can depend on its neighbour (a leading space) or be part of a character.

    So each token is decoded after the last ones shown, and unfinished characters are held back.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._shown: list[int] = []
        self._held: list[int] = []

    def add(self, token_id: int) -> str:
        """The text that this token completes; it may be empty."""
        if self._tokenizer.is_hidden(token_id):
            return ""
        self._held.append(token_id)
        text = self._held_text()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._shown, self._held = self._held, []
        return text

    def finish(self) -> str:
        """What is still held back; bytes that make no character come out as U+FFFD."""
        text, self._held = self._held_text(), []
        return text

    def _held_text(self) -> str:
        before = self._tokenizer.decode(self._shown)
        after = self._tokenizer.decode(self._shown + self._held)
        if after.startswith(before):
            return after[len(before) :]
        # A byte-fallback decoder spoils a whole run of bytes for one that is out of place.
        return self._tokenizer.decode(self._held)
