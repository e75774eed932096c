"""Which of a growing reply can be shown already. Each piece costs the same, wherever it comes."""

import re
from collections.abc import Sequence

from .call_formats import CLOSERS, REASONING
from .call_values import SPACES
from .tool_calls import any_of, unmarked_heads

_SPACE = re.compile(f"[{SPACES}]*")


def _is_start_of(text: str, at: int, markers: Sequence[str]) -> bool:
    """Whether one of the markers goes on from the text after `at`."""
    return any(len(text) - at < len(x) and x.startswith(text[at:]) for x in markers)


def _partial_length(text: str, markers: Sequence[str]) -> int:
    """Returns the length of the longest end of `text` that a marker goes on from."""
    for start in range(max(0, len(text) - max(map(len, markers), default=0) + 1), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return len(text) - start
    return 0


class StopStrings:
    """Passes text on until a stop string, and never a part of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.has_stopped = False
        self._stops, self._held = stops, ""

    def add(self, piece: str, *, is_last: bool) -> str:
        text = self._held + piece
        # The one that ends first, so that the result does not depend on the pieces.
        if found := [(at + len(x), at) for x in self._stops if (at := text.find(x)) >= 0]:
            self.has_stopped = True
            return text[: min(found)[1]]
        end = len(text) - (0 if is_last else _partial_length(text, self._stops))
        self._held = text[end:]
        return text[:end]


class SettledText:
    """Passes on what is text whatever follows. From a possible call on, it holds everything."""

    def __init__(
        self, names: Sequence[str], awaited: str | None, holds_value: bool = False
    ) -> None:
        """`holds_value` is as for `parse_reply`."""
        self._holds_value, self._is_value = holds_value, False
        self._openers = tuple(CLOSERS if names else ())
        self.awaited = awaited
        """The closer of the reasoning that the text is in."""
        self._markers = (*REASONING, *REASONING.values(), *(CLOSERS if names else ()))
        self._marker, self._heads = re.compile(any_of(self._markers)), unmarked_heads(names)
        self._held, self._spaces = "", list[str]()
        self._has_tools = self._may_be_unmarked = bool(names)
        self._is_holding = False

    def add(self, piece: str) -> str:
        if self._is_holding:
            return ""
        text, at, shown = self._held + piece, 0, list[str]()
        while True:
            if self._holds_value and not self.awaited:
                if self._is_value_ahead(text[at:].lstrip(SPACES)):
                    shown.append(text[at:])
                    at = len(text)
                break
            if self._may_be_unmarked and not self.awaited:
                # The space before an unmarked call is the call's, so it waits too.
                self._spaces.append(next(_SPACE.finditer(text, at))[0])
                at += len(self._spaces[-1])
                if not self._is_text_ahead(text, at):
                    break
                shown += self._spaces
                self._spaces, self._may_be_unmarked = [], False
            end, is_after_tag = self._advance(text, at)
            shown.append(text[at:end])
            at = end
            if not is_after_tag:
                break
            self._may_be_unmarked = self._has_tools
        self._held = text[at:]
        return "".join(shown)

    def _is_value_ahead(self, ahead: str) -> bool:
        if not self._is_value and ahead and not _is_start_of(ahead, 0, self._openers):
            self._is_holding = ahead.startswith(self._openers)
            self._is_value = not self._is_holding
        return self._is_value

    def _is_text_ahead(self, text: str, at: int) -> bool:
        """Whether the answer is known not to begin with an unmarked call."""
        if text.startswith(self._markers, at):
            return True
        if _is_start_of(text, at, self._markers):
            return False
        self._is_holding = text.startswith(self._heads, at)
        return not (self._is_holding or _is_start_of(text, at, self._heads))

    def _advance(self, text: str, at: int) -> tuple[int, bool]:
        """Returns how far the text is settled, and whether a tag of reasoning ends there."""
        marker = re.compile(re.escape(self.awaited)) if self.awaited else self._marker
        if not (found := marker.search(text, at)):
            markers = [self.awaited] if self.awaited else self._markers
            return len(text) - _partial_length(text[at:], markers), False
        if found[0] in CLOSERS:
            self._is_holding = True
            return found.start(), False
        self.awaited = REASONING.get(found[0])
        return found.end(), True
