"""Which of a growing reply can be shown already. Each piece costs the same, wherever it comes."""

import re
from collections.abc import Sequence

from .call_formats import CLOSERS, REASONING
from .tool_calls import any_of, may_be_unmarked_call

_LONGEST_HEAD = 128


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

    def __init__(self, names: Sequence[str], awaited: str | None) -> None:
        self.awaited = awaited
        """The closer of the reasoning that the text is in."""
        self._names, self._held, self._spaces = names, "", list[str]()
        self._is_holding, self._may_be_unmarked = False, bool(names)

    def add(self, piece: str) -> str:
        if self._is_holding:
            return ""
        shown, self._held = "", self._held + piece
        while not self._is_holding and (more := self._take()):
            shown += more
        return shown

    def _take(self) -> str:
        markers = (
            [self.awaited] if self.awaited else [*REASONING, *(CLOSERS if self._names else ())]
        )
        if self._may_be_unmarked and not self.awaited and not self._is_answer_known(markers):
            return ""
        held = self._held
        found = re.search(any_of(markers), held)
        end = found.start() if found else len(held) - _partial_length(held, markers)
        if found and found[0] in CLOSERS:
            self._is_holding = True
        elif found:
            end, self.awaited = found.end(), REASONING.get(found[0])
        self._held, spaces, self._spaces = held[end:], self._spaces, []
        return "".join(spaces) + held[:end]

    def _is_answer_known(self, markers: Sequence[str]) -> bool:
        """The space before an unmarked call is the call's, so it waits too."""
        head = self._held.lstrip()
        self._spaces.append(self._held[: len(self._held) - len(head)])
        self._held = head
        if head.startswith(tuple(REASONING)):
            return True
        if _partial_length(head, markers) == len(head):
            return False
        if may_be_unmarked_call(head, self._names):
            self._is_holding = len(head) > _LONGEST_HEAD
            return False
        self._may_be_unmarked = False
        return True
