"""The layout of tokenizer.table, which boards/runtime/text/tokenizer/table.c reads.

    "SKDT", version, size of the texts      three little-endian words
    (count, size of the bits)[columns]      in the order of the fields of `Columns`
    (blocks, bits)[columns]
    texts

A column is cut into blocks of 64 numbers. Each block has two words, its least number and
`offset << 6 | width`, and holds each number's excess over the least in `width` bits, from
`8 * offset` bytes into the column's bits. Most columns rise slowly, so this halves the table.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, fields
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....export.errors import SkdeployError

Numbers = Sequence[int] | NDArray[np.int64]
Part = Mapping[str, Any]
"""A part of a tokenizer, as tokenizer.json would describe it."""

_VERSION = 1
_BLOCK_LENGTH = 64
_LONGEST_WORD = 1024


def unsupported(what: str) -> SkdeployError:
    return SkdeployError(f"The tokenizer uses {what}, which the board's tokenizer lacks.")


def optional(token_id: int | None) -> int:
    """Returns the table's form of an id that may be missing."""
    return 0 if token_id is None else token_id + 1


def row_starts(rows: Iterable[Sequence[object]]) -> list[int]:
    return [0, *accumulate(map(len, rows))]


@dataclass
class Settings:
    is_byte_level: int = 0
    unknown_id: int = 0
    """It is optional, like `bos_id`."""
    fuses_unknown: int = 0
    bos_id: int = 0
    bos_text: int = 0
    space_class: int = 0
    """The white space that an added token can take from its sides."""
    word_class: int = 0
    """What may not touch an added token that is a single word."""
    mends_characters: int = 0
    """Whether a broken character decodes to one U+FFFD. Otherwise each byte of its run does."""
    stripped_byte: int = 0
    stripped_count: int = 0
    """How many of `stripped_byte` are taken off the start of a decoded text."""


@dataclass
class Columns:
    """A column named `…_starts` says where each row begins in the columns after it."""

    settings: Numbers = ()
    steps: Numbers = ()
    """A kind and two operands for each step that a text goes through before it is merged."""
    first_ids: Numbers = ()
    last_ids: Numbers = ()
    """What the post-processor puts around a text's ids."""
    range_starts: Numbers = ()
    range_classes: Numbers = ()
    """For each range of code points, a bit for each class that it belongs to."""
    pattern_nodes: Numbers = ()
    trie_starts: Numbers = ()
    trie_bytes: Numbers = ()
    trie_tokens: Numbers = ()
    """Each node's children, byte and `optional(id) << 4 | flags`. The roots come first."""
    nfc_points: Numbers = ()
    """The code points that NFC can move, take apart or attach. Each has a row in the next six."""
    nfc_orders: Numbers = ()
    decomposition_starts: Numbers = ()
    decompositions: Numbers = ()
    composition_starts: Numbers = ()
    composition_firsts: Numbers = ()
    compositions: Numbers = ()
    byte_ids: Numbers = ()
    """The optional id of each byte."""
    characters: Numbers = ()
    character_ids: Numbers = ()
    merge_starts: Numbers = ()
    """There is a row for each left token."""
    merge_rights: Numbers = ()
    merge_ranks: Numbers = ()
    merge_results: Numbers = ()
    """By rank."""
    token_kinds: Numbers = ()
    text_starts: Numbers = ()


@dataclass
class Table:
    settings: Settings = field(default_factory=Settings)
    columns: Columns = field(default_factory=Columns)
    texts: list[bytes] = field(default_factory=list)
    """Each token's decoded text, by id, and then the texts that steps and settings name."""
    tries: list[Mapping[bytes, int]] = field(default_factory=lambda: [{}])
    """The first is for whole words, and the others for added tokens."""

    def add_text(self, text: str) -> int:
        self.texts.append(text.encode())
        return len(self.texts) - 1

    def add_trie(self, words: Mapping[bytes, int]) -> int:
        """Takes each word's entry in `trie_tokens`, and returns the trie's root."""
        self.tries.append(words)
        return len(self.tries) - 1

    def to_bytes(self) -> bytes:
        self._lay_out_tries()
        self.columns.settings = astuple(self.settings)
        self.columns.text_starts = row_starts(self.texts)
        header = [struct.pack("<4s2I", b"SKDT", _VERSION, self.columns.text_starts[-1])]
        body: list[bytes] = []
        for column in fields(self.columns):
            numbers = getattr(self.columns, column.name)
            blocks, bits = _pack(np.asarray(numbers, np.int64))
            header.append(struct.pack("<2I", len(numbers), len(bits)))
            body += blocks, bits
        return b"".join(header + body + self.texts)

    def _lay_out_tries(self) -> None:
        """Numbers the nodes breadth first, so that a node's children are neighbours."""
        prefixes = {(root, b"") for root in range(len(self.tries))}
        for root, words in enumerate(self.tries):
            if max(map(len, words), default=0) > _LONGEST_WORD:
                raise unsupported(f"a token of more than {_LONGEST_WORD:,} bytes")
            prefixes |= {(root, word[: end + 1]) for word in words for end in range(len(word))}
        nodes = sorted(prefixes, key=lambda node: (len(node[1]), node))
        children = dict.fromkeys(nodes, 0)
        for root, prefix in nodes[len(self.tries) :]:
            children[root, prefix[:-1]] += 1
        self.columns.trie_starts = list(accumulate(children.values(), initial=len(self.tries)))
        self.columns.trie_bytes = [prefix[-1] if prefix else 0 for _, prefix in nodes]
        self.columns.trie_tokens = [self.tries[root].get(prefix, 0) for root, prefix in nodes]


def _pack(numbers: NDArray[np.int64]) -> tuple[bytes, bytes]:
    if not len(numbers):
        return b"", b""
    blocks = np.pad(numbers, (0, -len(numbers) % _BLOCK_LENGTH), "edge").reshape(-1, _BLOCK_LENGTH)
    least = blocks.min(axis=1)
    excess = (blocks - least[:, None]).astype("<u4")
    widths = np.frexp(excess.max(axis=1).astype(np.float64))[1]
    offsets = np.cumsum(widths) - widths
    # The reader loads eight bytes at a time, hence the spare word.
    words = np.zeros(widths.sum() + 1, "<u8")
    for width in np.unique(widths[widths > 0]):
        chosen = widths == width
        bits = np.unpackbits(excess[chosen, :, None].view(np.uint8), axis=2, bitorder="little")
        packed = np.packbits(bits[:, :, :width], bitorder="little").view("<u8")
        words[(offsets[chosen, None] + np.arange(width)).ravel()] = packed
    headers = np.stack([least, offsets << 6 | widths], axis=1).astype("<u4")
    return headers.tobytes(), words.tobytes()
