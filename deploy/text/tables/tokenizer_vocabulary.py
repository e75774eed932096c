"""Compiles a tokenizer's vocabulary: the merges that encode, and the texts that decode."""

import re
from enum import IntEnum

import numpy as np
from tokenizers import models

from ..tokenizer import Tokenizer
from ..vocabulary import _BYTE_OF
from .tokenizer_columns import Part, Table, optional, unsupported
from .tokenizer_steps import parts_of, replaced_text

_RAW_BYTE = re.compile(r"<0x([0-9A-Fa-f+][0-9A-Fa-f])>")
_LATER_SPACE = b"\xff"
"""It stands for a space that the decoder leaves out of a text's first token."""
_DECODERS = re.compile(r"ByteLevel |Metaspace |(Replace )*(ByteFallback )?(Fuse (Strip )?)?")


class _Kind(IntEnum):
    ABSENT = 0
    HIDDEN = 1
    PLAIN = 2
    RAW_BYTES = 3


def _byte_level_bytes(piece: str) -> bytes | None:
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:
        return None


def add_texts(table: Table, tokenizer: Tokenizer, count: int, decoder: Part | None) -> None:
    """Works out what each token decodes to, and leaves the board only what spans tokens."""
    parts = list(parts_of(decoder, "decoders"))
    names = [part["type"] for part in parts]
    if not names or not _DECODERS.fullmatch(" ".join(names) + " "):
        raise unsupported(f"the decoder {' + '.join(names) or 'that joins tokens with spaces'}")
    replacements = [(replaced_text(x), x["content"]) for x in parts if x["type"] == "Replace"]
    last = parts[-1]
    table.settings.mends_characters = names == ["ByteLevel"]
    if last["type"] == "Strip":
        if last["stop"] or not last["content"].isascii():
            raise unsupported("a Strip decoder that takes more than ASCII off the start")
        table.settings.stripped_byte = ord(last["content"])
        table.settings.stripped_count = last["start"]

    def decoded(token_id: int) -> tuple[_Kind, bytes]:
        piece = tokenizer.piece(token_id)
        if piece is None or tokenizer.is_hidden(token_id):
            return _Kind.ABSENT if piece is None else _Kind.HIDDEN, b""
        if last["type"] == "ByteLevel":
            return _Kind.RAW_BYTES, _byte_level_bytes(piece) or piece.encode()
        if last["type"] == "Metaspace":
            space = b" " if last["prepend_scheme"] == "never" else _LATER_SPACE
            return _Kind.PLAIN, piece.encode().replace(last["replacement"].encode(), space)
        for old, new in replacements:
            piece = piece.replace(old, new)
        if "ByteFallback" in names and (raw := _RAW_BYTE.fullmatch(piece)):
            return _Kind.RAW_BYTES, bytes([int(raw[1], 16)])
        return _Kind.PLAIN, piece.encode()

    tokens = list(map(decoded, range(count)))
    table.columns.token_kinds = [kind for kind, _ in tokens]
    table.texts += [text for _, text in tokens]


def add_alphabet(table: Table, model: Part) -> None:
    """Says which tokens spell a word before anything is merged."""
    vocabulary, byte_ids = model["vocab"], [None] * 256
    if table.settings.is_byte_level:
        for character, byte in _BYTE_OF.items():
            byte_ids[byte] = vocabulary.get(character)
        if model["byte_fallback"] and None in byte_ids:
            raise unsupported("byte fallback in a byte-level vocabulary that lacks some bytes")
    else:
        characters = sorted(piece for piece in vocabulary if len(piece) == 1)
        table.columns.characters = list(map(ord, characters))
        table.columns.character_ids = [vocabulary[character] for character in characters]
        if model["byte_fallback"]:
            byte_ids = [vocabulary.get(f"<0x{byte:02X}>") for byte in range(256)]
    table.columns.byte_ids = list(map(optional, byte_ids))
    unknown = model["unk_token"]
    if unknown is not None and unknown not in vocabulary and None in byte_ids:
        raise unsupported(f"an unknown token, {unknown!r}, that is not in its vocabulary")
    table.settings.unknown_id = optional(vocabulary.get(unknown))
    table.settings.fuses_unknown = model["fuse_unk"]


def add_merges(table: Table, model: Part, count: int) -> None:
    vocabulary, merges = model["vocab"], model["merges"]
    lefts = np.array([vocabulary[left] for left, _ in merges], np.int64)
    rights = np.array([vocabulary[right] for _, right in merges], np.int64)
    ranks = np.lexsort((rights, lefts))
    table.columns.merge_starts = np.searchsorted(lefts[ranks], np.arange(count + 1))
    table.columns.merge_rights = rights[ranks]
    table.columns.merge_ranks = ranks
    table.columns.merge_results = [vocabulary[left + right] for left, right in merges]


def add_whole_words(table: Table, model: Part) -> None:
    """With `ignore_merges`, lists the few tokens that merging their own text would not give."""
    if not model["ignore_merges"]:
        return
    options = {name: model[name] for name in ("unk_token", "fuse_unk", "byte_fallback")}
    merging = models.BPE(
        model["vocab"],
        list(map(tuple, model["merges"])),
        **{name: value for name, value in options.items() if value is not None},
    )
    table.tries[0] = {
        word: optional(token_id) << 4
        for piece, token_id in model["vocab"].items()
        if (word := _byte_level_bytes(piece) if table.settings.is_byte_level else piece.encode())
        and [token.id for token in merging.tokenize(piece)] != [token_id]
    }
