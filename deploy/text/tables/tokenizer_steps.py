"""Compiles a tokenizer's added tokens, normalizer and pre-tokenizer into one list of steps."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from . import tokenizer_unicode as unicode
from .tokenizer_columns import Part, Table, optional, unsupported
from .tokenizer_patterns import Item, Patterns, Repeat, literal, parse_pattern

_MOST_STEPS = 16
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UNLESS_PRESENT, _ONLY_FIRST = 1, 2
# Which neighbouring parts stay together, by whether each of the two matched.
_JOINED = {
    "Isolated": [],
    "Removed": [],
    "Contiguous": [(False, False), (True, True)],
    "MergedWithPrevious": [(False, True)],
    "MergedWithNext": [(True, False)],
}
_FIRST_DROPPING_BIT = 4


class _Kind(IntEnum):
    ADDED_TOKENS = 0
    SPLIT = 1
    NFC = 2
    REPLACE = 3
    PREPEND = 4


def parts_of(part: Part | None, key: str) -> Iterator[Part]:
    """Flattens nested sequences, which list their parts under `key`."""
    if part and part["type"] == "Sequence":
        for inner in part[key]:
            yield from parts_of(inner, key)
    elif part:
        yield part


def replaced_text(part: Part) -> str:
    if not part["pattern"].get("String"):
        raise unsupported("Replace with a regular expression or an empty text")
    return str(part["pattern"]["String"])


def add_steps(table: Table, backend: Any, description: Part) -> None:
    steps = _Steps(table)
    normalizers = list(parts_of(description["normalizer"], "normalizers"))
    steps.add_tokens(backend, normalized=False)
    for part in normalizers:
        steps.add_normalizer(part)
    steps.add_tokens(backend, normalized=True)
    for index, part in enumerate(parts_of(description["pre_tokenizer"], "pretokenizers")):
        if table.settings.is_byte_level:
            raise unsupported(f"the pre-tokenizer {part['type']} after ByteLevel")
        # `tokenizers` asks where a piece was in the original text, which the board does not track.
        if part.get("prepend_scheme") == "first" and (normalizers or index):
            raise unsupported("Metaspace's scheme `first` after another step")
        steps.add_pre_tokenizer(part)
    if len(steps.rows) > _MOST_STEPS:
        raise unsupported(f"more than {_MOST_STEPS} steps")
    table.columns.steps = [number for row in steps.rows for number in row]
    steps.patterns.write(table.columns)


class _Steps:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.patterns = Patterns()
        self.rows: list[tuple[_Kind, int, int]] = []

    def add_tokens(self, backend: Any, *, normalized: bool) -> None:
        """Adds the added tokens that are looked for before the normalizer, or those after it."""
        added = sorted(backend.get_added_tokens_decoder().items())
        tokens = {token_id: token for token_id, token in added if token.normalized == normalized}
        words: dict[bytes, int] = {}
        for token_id, token in tokens.items():
            text = token.content
            if normalized and backend.normalizer:
                text = backend.normalizer.normalize_str(text)
            if text.encode() in words:
                raise unsupported(f"two added tokens that are both {text!r} once normalised")
            stays_text = token.special and backend.encode_special_tokens
            flags = token.lstrip | token.rstrip << 1 | token.single_word << 2 | stays_text << 3
            words[text.encode()] = optional(token_id) << 4 | flags
        if any(token.lstrip or token.rstrip for token in tokens.values()):
            self._table.settings.space_class = self.patterns.class_bit(unicode.white_space())
        if any(token.single_word for token in tokens.values()):
            self._table.settings.word_class = self.patterns.class_bit(unicode.word_characters())
        if words:
            self.rows.append((_Kind.ADDED_TOKENS, self._table.add_trie(words), 0))

    def add_normalizer(self, part: Part) -> None:
        match part["type"]:
            case "NFC":
                unicode.add_nfc(self._table.columns)
                self.rows.append((_Kind.NFC, 0, 0))
            case "Prepend":
                self._prepend(part["prepend"], 0)
            case "Replace":
                self._replace(replaced_text(part), part["content"])
            case other:
                raise unsupported(f"the normalizer {other}")

    def add_pre_tokenizer(self, part: Part) -> None:
        match part["type"]:
            case "ByteLevel":
                self._table.settings.is_byte_level = True
                if part["add_prefix_space"]:
                    self._prepend(" ", _UNLESS_PRESENT)
                if part["use_regex"]:
                    self._split(parse_pattern(_GPT2_WORDS), "Isolated")
            case "Metaspace":
                self._metaspace(part["replacement"], part["prepend_scheme"], part["split"])
            case "Split":
                ((form, text),) = part["pattern"].items()
                pattern = parse_pattern(text) if form == "Regex" else literal(text)
                self._split(pattern, part["behavior"], inverts=part["invert"])
            case "Digits":
                behaviour = "Isolated" if part["individual_digits"] else "Contiguous"
                self._split(Repeat(unicode.digits()), behaviour)
            case "Punctuation":
                self._split(Repeat(unicode.punctuation()), part["behavior"])
            case other:
                raise unsupported(f"the pre-tokenizer {other}")

    def _metaspace(self, space: str, scheme: str, splits: bool) -> None:
        self._replace(" ", space)
        if scheme != "never":
            self._prepend(space, _UNLESS_PRESENT | (_ONLY_FIRST if scheme == "first" else 0))
        if splits:
            self._split(literal(space), "MergedWithNext")

    def _prepend(self, text: str, when: int) -> None:
        self.rows.append((_Kind.PREPEND, self._table.add_text(text), when))

    def _replace(self, old: str, new: str) -> None:
        if not new:
            raise unsupported("a Replace normalizer that deletes text")
        self.rows.append((_Kind.REPLACE, self._table.add_text(old), self._table.add_text(new)))

    def _split(self, pattern: Item, behaviour: str, *, inverts: bool = False) -> None:
        bits = sum(1 << 2 * (a != inverts) + (b != inverts) for a, b in _JOINED[behaviour])
        if behaviour == "Removed":
            bits |= 1 << _FIRST_DROPPING_BIT + (not inverts)
        self.rows.append((_Kind.SPLIT, self.patterns.add(pattern), bits))
