"""Compiles split patterns into the nodes that boards/runtime/text/tokenizer/split.c follows.

A pattern may have alternatives, greedy repeats of one class of characters, groups that are plain or
optional, and a look-ahead that rules out one class. Every node leads to an earlier one.
"""

import re
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

import numpy as np

from ....export.errors import SkdeployError
from .tokenizer_columns import Columns, unsupported
from .tokenizer_unicode import EVERY_CHARACTER, edges_of, pattern_class, set_of

_UNBOUNDED = 2**32 - 1
_MOST_CLASSES = 32
_MOST_NODES = 256
_MATCHED = 0
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r"}
_REPEATS = {"?": (0, 1), "*": (0, _UNBOUNDED), "+": (1, _UNBOUNDED)}
# Ignoring case, these letters also match the long s and the kelvin sign, and these pairs ligatures.
_FOLDED = {"s": "\u017f", "k": "\u212a"}
_LIGATURES = re.compile("s[st]|f[fil]")


class Repeat(NamedTuple):
    characters: int
    least: int = 1
    most: int = 1


class NotBefore(NamedTuple):
    characters: int


class Group(NamedTuple):
    alternatives: "list[list[Repeat | NotBefore | Group]]"


Item = Repeat | NotBefore | Group


def literal(text: str) -> Item:
    return Group([[Repeat(1 << ord(character)) for character in text]])


def parse_pattern(pattern: str) -> Item:
    parser = _Parser(pattern)
    group = parser.group()
    if parser.rest:
        raise parser.refusal()
    return group


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.rest = pattern

    def refusal(self) -> SkdeployError:
        return unsupported(f"the split pattern syntax at {self.rest[:12]!r}")

    def take(self, syntax: str) -> re.Match[str] | None:
        if found := re.match(syntax, self.rest):
            self.rest = self.rest[found.end() :]
        return found

    def group(self) -> Group:
        alternatives: list[list[Item]] = [[]]
        while self.rest and self.rest[0] != ")":
            if self.take(r"\|"):
                alternatives.append([])
            else:
                alternatives[-1].append(self.item())
        return Group(alternatives)

    def item(self) -> Item:
        if self.take(r"\(\?!"):
            return self.closed(NotBefore(self.characters()))
        if not _LIGATURES.search(self.rest.partition(")")[0].lower()) and (
            caseless := self.take(r"\(\?i:((?:\[[A-Za-z]+\]\|)?[A-Za-z'|]+)\)")
        ):
            words = [re.findall(r"\[\w+\]|.", word) for word in caseless[1].lower().split("|")]
            return self.maybe_optional(Group([list(map(_either_case, word)) for word in words]))
        if self.take(r"\((\?:|(?![?*]))"):
            return self.maybe_optional(self.closed(self.group()))
        characters = self.characters()
        if sign := self.take(r"[?*+]"):
            return Repeat(characters, *_REPEATS[sign[0]])
        if counts := self.take(r"\{([0-9]{1,5})(,([0-9]{0,5}))?\}"):
            least = int(counts[1])
            most = int(counts[3] or _UNBOUNDED) if counts[2] else least
            if most < least:
                raise unsupported(f"the repeat {counts[0]} in a split pattern")
            return Repeat(characters, least, most)
        return Repeat(characters)

    def closed(self, item: Item) -> Item:
        if not self.take(r"\)"):
            raise self.refusal()
        return item

    def maybe_optional(self, item: Item) -> Item:
        return Group([[item], []]) if self.take(r"\?") else item

    def characters(self) -> int:
        opening = self.take(r"\[\^?(?!\])")
        if not opening:
            return self.named_class() or 1 << self.point(r"[^][\\.^$|()?*+{}]")
        characters = 0
        while not self.take(r"\]"):
            characters |= self.named_class() or self.range()
        return characters ^ EVERY_CHARACTER if "^" in opening[0] else characters

    def range(self) -> int:
        plain = r"(?!&&)[^][\\-]"
        first = last = ord("-") if self.take(r"-(?=\])") else self.point(plain)
        if self.take(r"-(?!\])"):
            last = self.point(plain)
        return (2 << last) - (1 << first)

    def named_class(self) -> int:
        found = self.take(r"\\([sSdD]|[pP](?=\{\w+\}))((?<=[pP])\{\w+\})?")
        if not found:
            return 0
        characters = pattern_class("\\" + found[1].lower() + (found[2] or ""))
        return characters ^ EVERY_CHARACTER if found[1].isupper() else characters

    def point(self, plain: str) -> int:
        if found := self.take(r"\\([tnvfr])"):
            return ord(_CONTROLS[found[1]])
        if found := self.take(r"\\u([0-9A-Fa-f]{4})"):
            return int(found[1], 16)
        if found := self.take(r"\\[ -/:-@\[-`{-~]") or self.take(plain):
            return ord(found[0][-1])
        raise self.refusal()


def _either_case(letter_or_class: str) -> Item:
    letters = letter_or_class.strip("[]")
    return Repeat(set_of("".join(x + x.upper() + _FOLDED.get(x, "") for x in letters)))


def _can_be_empty(item: Item) -> bool:
    if isinstance(item, Group):
        return any(all(map(_can_be_empty, items)) for items in item.alternatives)
    return isinstance(item, NotBefore) or item.least == 0


class _Kind(IntEnum):
    REPEAT = 0
    EITHER = 1
    NOT_BEFORE = 2


class _Node(NamedTuple):
    kind: int = 0
    next: int = 0
    operand: int = 0
    """A class's bit, or for EITHER the node that is tried before `next`."""
    least: int = 0
    most: int = 0


class Patterns:
    """All of a tokenizer's patterns, and the classes of characters that it tells apart."""

    def __init__(self) -> None:
        self._nodes = [_Node()]  # The first stands for a finished match.
        self._classes: list[int] = []

    def class_bit(self, characters: int) -> int:
        if characters not in self._classes:
            self._classes.append(characters)
        if len(self._classes) > _MOST_CLASSES:
            raise unsupported(f"more than {_MOST_CLASSES} classes of characters in split patterns")
        return 1 << self._classes.index(characters)

    def add(self, pattern: Item) -> int:
        """Returns the pattern's first node."""
        if _can_be_empty(pattern):
            raise unsupported("a split pattern that can match an empty text")
        return self._compile(pattern, _MATCHED)

    def _add_node(self, node: _Node) -> int:
        self._nodes.append(node)
        if len(self._nodes) > _MOST_NODES:
            raise unsupported(f"split patterns of more than {_MOST_NODES} parts")
        return len(self._nodes) - 1

    def _compile(self, item: Item, after: int) -> int:
        if isinstance(item, NotBefore):
            return self._add_node(_Node(_Kind.NOT_BEFORE, after, self.class_bit(item.characters)))
        if isinstance(item, Repeat):
            bit = self.class_bit(item.characters)
            return self._add_node(_Node(_Kind.REPEAT, after, bit, item.least, item.most))
        firsts = []
        for items in item.alternatives:
            firsts.append(after)
            for part in reversed(items):
                firsts[-1] = self._compile(part, firsts[-1])
        node = firsts.pop()
        for first in reversed(firsts):
            node = self._add_node(_Node(_Kind.EITHER, node, first))
        return node

    def write(self, columns: Columns) -> None:
        edges = list(map(edges_of, self._classes))
        # The board finds the range of an ASCII character without a search.
        starts = np.array(sorted({*range(129), *chain(*edges)}), np.int64)
        columns.range_starts = starts
        columns.range_classes = sum(
            (np.searchsorted(x, starts, "right") % 2 << bit for bit, x in enumerate(edges)),
            np.zeros_like(starts),
        )
        columns.pattern_nodes = list(chain(*self._nodes))
