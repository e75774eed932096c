"""Writes vocabulary.trie, with which the runtime holds tokens to a schema.

    "SKDV", version, tokens, nodes      four little-endian words
    starts[tokens + 1]                  where each token's bytes begin in the texts
    (byte | end << 8, token)[nodes]     a trie in depth-first order; token is -1 for none
    texts

The nodes below a node follow it, up to `end`. Tokens with the same bytes are siblings, and the last
of them has the children.
"""

import re
import struct
from collections.abc import Collection, Sequence
from itertools import accumulate

import numpy as np

from .tokenizer import Tokenizer

_VERSION = 1
_LONGEST_TOKEN = 255
_RAW_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE shows these bytes as themselves, and numbers the others from U+0100.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(x): x for x in _PRINTED} | {
    chr(0x100 + n): x for n, x in enumerate(sorted(set(range(256)) - set(_PRINTED)))
}


def token_bytes(tokenizer: Tokenizer, count: int, stop_ids: Collection[int]) -> list[bytes]:
    """Returns what each id adds to a text. A decoder may treat a text's first token differently."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    skipped = len(tokenizer.decode(anchor))

    def bytes_of(token: int) -> bytes:
        piece = tokenizer.piece(token)
        if piece is None or token in stop_ids:
            return b""
        if raw := _RAW_BYTE.fullmatch(piece):
            if (text := tokenizer.decode([token])) != piece:
                return bytes.fromhex(raw[1])
        else:
            text = tokenizer.decode([*anchor, token])[skipped:]
        if "\ufffd" in text and _BYTE_OF.keys() >= set(piece):
            return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()

    return [bytes_of(token) for token in range(count)]


def pack_vocabulary(texts: Sequence[bytes]) -> bytes:
    """Of tokens with the same bytes, the highest id is drafted: fallback bytes come early."""
    nodes, path, previous = [[0, 0, -1]], [0], b""
    for text, token in sorted((x, n) for n, x in enumerate(texts) if 0 < len(x) <= _LONGEST_TOKEN):
        shared = 0
        while shared < min(len(previous), len(text) - 1) and previous[shared] == text[shared]:
            shared += 1
        while len(path) > shared + 1:
            nodes[path.pop()][1] = len(nodes)
        for byte in text[shared:]:
            path.append(len(nodes))
            nodes.append([byte, 0, -1])
        nodes[-1][2], previous = token, text
    for index in path:
        nodes[index][1] = len(nodes)
    table = np.array(nodes, np.int64)
    words = np.stack([table[:, 0] | table[:, 1] << 8, table[:, 2]], axis=1).astype("<u4")
    starts = np.array([0, *accumulate(map(len, texts))], "<u4")
    header = struct.pack("<4s3I", b"SKDV", _VERSION, len(texts), len(nodes))
    return b"".join([header, starts.tobytes(), words.tobytes(), *texts])
