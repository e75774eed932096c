"""The nodes of a compiled chat template, which boards/runtime/text/template/nodes.h describes."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Union


class UnsupportedError(Exception):
    """A template uses something that the board lacks. The argument names it."""

    line: int | None = None


class Op(IntEnum):
    NONE = 0
    BOOLEAN = 1
    INTEGER = 2
    REAL = 3
    STRING = 4
    UNDEFINED = 5
    FUNCTION = 6
    LIST = 7
    TUPLE = 8
    DICT = 9
    GLOBAL = 10
    LOAD = 11
    STORE = 12
    AND = 13
    OR = 14
    IF = 15
    BUILTIN = 16
    LAMBDA = 17
    MACRO = 18
    CALL = 19
    BLOCK = 20
    WRITE = 21
    CAPTURE = 22
    FOR = 23
    LOOP = 24
    BREAK = 25
    CONTINUE = 26


class LoopField(IntEnum):
    INDEX0 = 0
    LENGTH = 1
    LAST = 2
    PREVIOUS = 3
    NEXT = 4


Operand = Union["Node", int, bytes, str]
"""A node, a word, a text, or a builtin's name."""


@dataclass(frozen=True)
class Node:
    op: Op
    operands: tuple[Operand, ...]


def node(op: Op, *operands: Operand) -> Node:
    return Node(op, operands)


NONE = node(Op.NONE)
LAMBDA_SLOTS = 2
ARGUMENT, CAPTURED = (node(Op.LOAD, slot, NONE) for slot in range(LAMBDA_SLOTS))


def constant(value: object) -> Node:
    """Returns the node for a literal. A node is returned as it is."""
    match value:
        case Node():
            return value
        case None:
            return NONE
        case bool():
            return node(Op.BOOLEAN, int(value))
        case int() if -(2**63) <= value < 2**63:
            return node(Op.INTEGER, *struct.unpack("<2I", struct.pack("<q", value)))
        case float():
            return node(Op.REAL, *struct.unpack("<2I", struct.pack("<d", value)))
        case str() if not any("\ud800" <= character <= "\udfff" for character in value):
            return node(Op.STRING, value.encode())
    raise UnsupportedError(f"the constant {value!r:.40}")


def literal(given: object, what: str) -> str | int | None:
    """Returns the value of an argument that must be known when the template is compiled."""
    match constant(given):
        case Node(Op.NONE):
            return None
        case Node(Op.STRING, (bytes(text),)):
            return text.decode()
        case Node(Op.INTEGER, (int(low), 0)):
            return low
    raise UnsupportedError(f"{what} that is not a literal")


def builtin(name: str, *arguments: object) -> Node:
    return node(Op.BUILTIN, name, *map(constant, arguments))


def failure(message: str) -> Node:
    """Stands for what fails on the host too, but only if the template gets there."""
    return builtin("raise_exception", node(Op.TUPLE, constant(message)), node(Op.DICT))


class NodePacker:
    """Turns trees into the table's words and texts. Equal nodes are stored once."""

    def __init__(self) -> None:
        self.words = [int(Op.NONE)]  # An index of 0 also says that a loop has no condition.
        self.texts = bytearray()
        self.builtins: dict[str, int] = {}
        self._indices: dict[tuple[int, ...], int] = {(Op.NONE,): 0}
        self._offsets: dict[bytes, int] = {}

    def add(self, tree: Node) -> int:
        """Returns the index of the tree's root."""
        operands = [word for operand in tree.operands for word in self._words_of(operand)]
        words = (tree.op | len(operands) << 8, *operands)
        if words not in self._indices:
            self._indices[words] = len(self.words)
            self.words += words
        return self._indices[words]

    def _words_of(self, operand: Operand) -> list[int]:
        if isinstance(operand, Node):
            return [self.add(operand)]
        if isinstance(operand, str):
            return [self.builtins.setdefault(operand, len(self.builtins))]
        if isinstance(operand, int):
            return [operand]
        if operand not in self._offsets:
            self._offsets[operand] = len(self.texts)
            self.texts += operand
        return [self._offsets[operand], len(operand)]
