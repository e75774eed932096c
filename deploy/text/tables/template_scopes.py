"""Gives a template's variables their slots. Jinja's own analysis decides which name means what."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from jinja2 import idtracking, nodes

from .template_nodes import LAMBDA_SLOTS, Node, Op, UnsupportedError, constant, node

_FUNCTIONS = ("dict", "namespace", "raise_exception", "range", "strftime_now")
_UNSUPPORTED_NAMES = ("caller", "cycler", "joiner", "kwargs", "lipsum", "self", "varargs")


def undefined(name: str) -> Node:
    return node(Op.UNDEFINED, name.encode())


class Scope:
    """The whole template, or a part of it whose assignments end with it."""

    def __init__(self, owner: nodes.Node, parent: "Scope | None" = None, **branch: Any) -> None:
        self.parent = parent
        self._numbers: Iterator[int] = parent._numbers if parent else count(LAMBDA_SLOTS)
        self._symbols: idtracking.Symbols = idtracking.Symbols(parent._symbols if parent else None)
        self._symbols.analyze_node(owner, **branch)
        self.loop: nodes.For | None = parent.loop if parent else None
        """What `loop` refers to here."""
        if branch.get("for_branch") == "body" and isinstance(owner, nodes.For):
            self.loop = owner
        self.first_slot = self.new_slot() + 1
        # A macro's parameters come first, because Jinja meets them first.
        self._slots = {name: self.new_slot() for name in self._symbols.refs}

    def new_slot(self) -> int:
        return next(self._numbers)

    def slot(self, name: str) -> int:
        if name == "loop":
            raise UnsupportedError("`loop` other than for a field like loop.index")
        if name in self._slots or self.parent is None:
            return self._slots[name]
        return self.parent.slot(name)

    def load(self, name: str) -> Node:
        return node(Op.LOAD, self.slot(name), undefined(name))

    def entry(self) -> list[Node]:
        """Returns the statements that give the variables their values on entering the scope."""
        starts = {name: self._start(name) for name in self._slots if name != "loop"}
        return [node(Op.STORE, self._slots[name], x) for name, x in starts.items() if x is not None]

    def _start(self, name: str) -> Node | None:
        action, _ = self._symbols.loads[self._symbols.refs[name]]
        if action == idtracking.VAR_LOAD_PARAMETER:
            return None
        if name in _UNSUPPORTED_NAMES and action != idtracking.VAR_LOAD_UNDEFINED:
            raise UnsupportedError(f"`{name}`")
        if action == idtracking.VAR_LOAD_ALIAS and self.parent:
            return self.parent.load(name)
        if action == idtracking.VAR_LOAD_RESOLVE:
            absent = node(Op.FUNCTION, name) if name in _FUNCTIONS else undefined(name)
            return node(Op.GLOBAL, constant(name), absent)
        return undefined(name)
