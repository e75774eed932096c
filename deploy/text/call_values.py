"""Reading the values in a call: JSON, Python's literals and FunctionGemma's syntax, in any mix.

Nothing that a model wrote is ever run. The board's text/calls/values.c follows the same rules.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from .call_formats import FORMATS

SPACES = " \t\r\n"
DEEPEST = 60
"""With a call around it, a value still fits the 64 levels of the board's JSON."""

_SYNTAXES = [row.values for row in FORMATS]
RAW_QUOTES = tuple(dict.fromkeys(x.string_end for x in _SYNTAXES if x.string_end))
"""What stands on both sides of a string that has no escapes."""
WORDS: dict[str, bool | None] = {
    word: value
    for x in _SYNTAXES
    for word, value in [(x.null, None), (x.false, False), (x.true, True)]
}

_SPACE = re.compile(f"[{SPACES}]*")
_BARE_KEY = re.compile(r"""[^:=,{}\[\]()<"'\n]*""")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LONGEST_NUMBER = 400
_STRINGS = {
    quote: re.compile(rf"(?:(?!{quote})[^\\]|\\.)*{quote}", re.DOTALL)
    for quote in ('"""', "'''", '"', "'")
}
_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(
    rf"\\(u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|u{_HEX}{{4}}|x{_HEX}{{2}}|U{_HEX}{{8}}|.)",
    re.DOTALL,
)
_MEANINGS = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    if len(code) == len("ud83d\\ude42"):
        return bytes.fromhex(code[1:5] + code[7:]).decode("utf-16-be")
    if len(code) > 1:
        return int(code[1:], 16).to_bytes(4).decode("utf-32-be")
    if code in "01234567avNxuU\r\n":  # JSON has none of these, and Python's are rarely meant.
        raise ValueError(f"a string has the bad escape {found[0]!r}")
    return _MEANINGS.get(code, found[0])


class Reader:
    """A place in a text. Its methods skip spaces first, and raise ValueError with a reason."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found[0] if found else ""

    def sees(self, literal: str) -> bool:
        self.match(_SPACE)
        return self.text.startswith(literal, self.at)

    def take(self, literal: str) -> bool:
        if is_there := self.sees(literal):
            self.at += len(literal)
        return is_there

    def is_at_end(self) -> bool:
        self.match(_SPACE)
        return self.at == len(self.text)

    def missing(self, what: str) -> ValueError:
        return ValueError(f"expected {what} before {self.text[self.at : self.at + 20]!r}")

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise self.missing(f"`{literal}`")

    def until(self, closer: str) -> str:
        """Returns all that comes before `closer`, spaces too, and moves past that."""
        start, end = self.at, self.text.find(closer, self.at)
        if end < 0:
            raise ValueError(f"a value does not end with {closer}")
        self.at = end + len(closer)
        return self.text[start:end]

    def value(self, depth: int = 0) -> Any:
        if depth > DEEPEST:
            raise ValueError(f"a value nests deeper than the limit of {DEEPEST}")
        if (string := self._string()) is not None:
            return string
        if self.take("{"):
            if not self.sees("{"):
                return self.members(":", "}", depth)
            inner = self.value(depth + 1)  # Qwen 2.5's template once showed doubled braces.
            if not self.is_at_end():
                self.expect("}")
            return inner
        if self.take("["):
            return [self.value(depth + 1) for _ in self._items("]")]
        if self.take("("):
            first = [] if self.sees(")") else [self.value(depth + 1)]
            if self.take(")"):
                return first[0] if first else []
            self.expect(",")
            return first + [self.value(depth + 1) for _ in self._items(")")]
        for word, value in WORDS.items():
            if self.take(word):
                return value
        return self._number()

    def members(self, sign: str, closer: str, depth: int = 0) -> dict[str, Any]:
        """Reads keys and values with `sign` between them, from just inside their bracket."""
        members = {}
        for _ in self._items(closer):
            key = self._string()
            if key is None and not (key := self.match(_BARE_KEY).rstrip(SPACES)):
                raise self.missing("a key")
            self.expect(sign)
            members[key] = self.value(depth + 1)
        return members

    def _items(self, closer: str) -> Iterator[None]:
        while not self.take(closer):
            yield
            if not self.sees(closer):
                self.expect(",")

    def _string(self) -> str | None:
        for quote in RAW_QUOTES:
            if self.take(quote):
                return self.until(quote)
        for quote, rest in _STRINGS.items():
            if self.take(quote):
                if not (written := self.match(rest)):
                    raise ValueError("a string does not end")
                return _ESCAPE.sub(_unescape, written.removesuffix(quote))
        return None

    def _number(self) -> int | float:
        if not (written := self.match(_NUMBER)):
            raise self.missing("a value")
        if len(written) > _LONGEST_NUMBER or not math.isfinite(float(written)):
            raise ValueError("a number is too large")
        return int(written) if written.lstrip("-").isdigit() else float(written)
