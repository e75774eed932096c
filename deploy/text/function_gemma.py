"""FunctionGemma's call syntax: `call:name{key:<escape>text<escape>,other:[1,true]}`."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from .call_formats import ESCAPE

_Item = TypeVar("_Item")
_STRING = re.compile(rf"\s*{ESCAPE}(.*?){ESCAPE}", re.DOTALL)
_NAME = re.compile(r"\s*call[:\s]\s*([^\s{}<]+)")
_KEY = re.compile(r"\s*([^\s:,{}\[\]<][^:,{}\[\]<]*)")
_NUMBER = re.compile(r"\s*(-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")
# The chat template writes a null as Python does.
_WORDS = {"true": True, "false": False, "null": None, "None": None}


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """The name and arguments of a call. Raises ValueError if the text is anything else."""
    reader = _Reader(text)
    name = reader.match(_NAME)
    if name is None:
        raise ValueError("expected `call:` and a name")
    reader.expect("{")
    arguments = dict(reader.items(reader.pair, "}"))
    if reader.rest.strip():
        raise ValueError("text follows the arguments")
    return name, arguments


class _Reader:
    def __init__(self, text: str) -> None:
        self.rest = text

    def match(self, pattern: re.Pattern[str]) -> str | None:
        found = pattern.match(self.rest)
        if found is None:
            return None
        self.rest = self.rest[found.end() :]
        return found[1]

    def take(self, literal: str) -> bool:
        found = self.rest.lstrip().startswith(literal)
        if found:
            self.rest = self.rest.lstrip()[len(literal) :]
        return found

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise ValueError(f"expected `{literal}` before {self.rest[:20]!r}")

    def items(self, item: Callable[[], _Item], closer: str) -> list[_Item]:
        items: list[_Item] = []
        while not self.take(closer):
            if items:
                self.expect(",")
            items.append(item())
        return items

    def pair(self) -> tuple[str, Any]:
        key = self.match(_STRING)
        if key is None:
            key = (self.match(_KEY) or "").rstrip()
            if not key:
                raise ValueError(f"expected a key before {self.rest[:20]!r}")
        self.expect(":")
        return key, self.value()

    def value(self) -> Any:
        if (string := self.match(_STRING)) is not None:
            return string
        if (number := self.match(_NUMBER)) is not None:
            return json.loads(number)
        if self.take("{"):
            return dict(self.items(self.pair, "}"))
        if self.take("["):
            return self.items(self.value, "]")
        for word, value in _WORDS.items():
            if self.take(word):
                return value
        raise ValueError(f"expected a value before {self.rest[:20]!r}")
