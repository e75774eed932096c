"""Tokenising a conversation again for each turn, at the cost of only its new text."""

from bisect import bisect

from .tokenizer import MAX_CHARACTERS, Seam, Tokenizer


class GrowingText:
    """Gives the ids that `Tokenizer.encode` does, reusing those of the text that it had last."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._text = ""
        self._ids: list[int] = []
        self._seams: list[Seam] = []

    def encode(self, text: str) -> list[int]:
        def has_changed(seam: Seam) -> bool:
            end = seam.character + self._tokenizer.longest_added + 1
            return text[:end] != self._text[:end]

        count = bisect(self._seams, False, key=has_changed) if len(text) <= MAX_CHARACTERS else 0
        last = self._seams[count - 1] if count else Seam(0, 0)
        ids, seams = self._tokenizer.encode_with_seams(text[last.character :])
        self._seams[max(count - 1, 0) :] = [
            Seam(last.character + seam.character, last.position + seam.position) for seam in seams
        ]
        self._text, self._ids = text, self._ids[: last.position] + ids
        return list(self._ids)
